"""`ringlet demo`: several nodes find each other and train one small model."""

import json

import click
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ringlet._cli import demo_finetune, digits
from ringlet._cli.local_nodes import Event, LocalNodes
from ringlet._cli.options import Keywords, join_options, json_option, with_own_name
from ringlet._errors import RingletError
from ringlet._text import printable

_KILL_STEP = digits.STEPS // 4
_RESTART_STEP = digits.STEPS * 2 // 5


@click.command()
@click.option("--lan", is_flag=True, help="Run one node here. Run the same on each machine.")
@click.option("--chaos", is_flag=True, help="Kill a node while it trains, then start it again.")
@click.option("--finetune", is_flag=True, help="Fine-tune a small language model, split over two processes.")
@join_options("name", "size", "primary", "peers", "interface", "open", "encrypt", "timeout")
@json_option
def demo(lan: bool, chaos: bool, finetune: bool, settings: Keywords, as_json: bool) -> None:
    """Train a small network on handwritten digits, or with --finetune a language model.

    Without --lan, three processes (or --size) find each other on this machine's loopback interface.
    """
    if chaos and lan:
        raise click.UsageError("--chaos kills and restarts local processes, so it cannot be used with --lan.")
    if chaos and settings.get("size") == 1:
        raise click.UsageError("--chaos needs a node that survives: use --size 2 or more.")
    if finetune and lan:
        raise click.UsageError("--finetune stays on this machine. For several, run `ringlet finetune`.")
    settings = with_own_name(settings, "demo")
    if finetune:
        return demo_finetune.run({"size": 2} | settings, chaos, as_json)

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        reporter = _Reporter(progress)
        if lan:
            reporter.say("Looking for the other machines...")
            digits.train(settings | {"elastic": False}, reporter.on_event)
        else:
            _train_locally({"size": 3, "elastic": chaos} | settings, reporter, chaos)

    report = reporter.report
    click.echo(json.dumps(report, indent=2) if as_json else _describe(report))
    if not report["identical"]:
        raise RingletError("The members ended with different weights.")


class _Reporter:
    """Turns the events of all nodes into one progress bar, a few remarks and the final report."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=digits.STEPS, visible=False)
        self._sizes: list[Event] = []
        self._step = -1
        self.report: Event = {}

    def say(self, text: str) -> None:
        self._progress.console.print(text, markup=False, highlight=False, soft_wrap=True)

    def on_event(self, event: Event) -> None:
        if "members" in event:
            identical = len({member["digest"] for member in event["members"]}) == 1
            self.report |= event | {"identical": identical, "steps": self._step + 1, "sizes": self._sizes}
        elif event["step"] > self._step:
            self._step, size, loss = event["step"], event["size"], event["loss"]
            self.report["loss"] = loss
            self._note_size(size)
            description = f"{_members(size)}, loss {loss:.3f}"
            self._progress.update(self._task, completed=self._step + 1, description=description, visible=True)

    def _note_size(self, size: int) -> None:
        if not self._sizes:
            self.say(f"Training with {_members(size)}.")
        elif size != self._sizes[-1]["size"]:
            change = "grew" if size > self._sizes[-1]["size"] else "shrank"
            self.say(f"Step {self._step}: the group {change} to {_members(size)}.")
        else:
            return
        self._sizes.append({"step": self._step, "size": size})


def _train_locally(settings: Keywords, reporter: _Reporter, chaos: bool) -> None:
    with LocalNodes(settings) as nodes:
        # The nodes start seconds sooner if they need not import scikit-learn.
        data_file = str(nodes.directory / "digits.npz")
        np.savez(data_file, **digits.load())  # type: ignore[arg-type]
        reporter.say(f"Starting {settings['size']} processes, which find each other by mDNS on loopback...")
        for _ in range(settings["size"]):
            nodes.start(digits.train, data_file=data_file, slowly=chaos)

        to_kill, to_restart = chaos, False
        for number, event in nodes.events():
            reporter.on_event(event)
            step = event.get("step", -1)
            if to_kill and step >= _KILL_STEP and event["rank"] == 0:
                reporter.say(f"Step {step}: killing rank 0 with SIGKILL.")
                nodes.kill(number)
                to_kill, to_restart = False, True
            elif to_restart and step >= _RESTART_STEP and event["size"] < settings["size"]:
                reporter.say(f"Step {step}: starting it again. It will get the weights from the others.")
                nodes.start(digits.train, data_file=data_file, slowly=chaos)
                to_restart = False


def _members(count: int) -> str:
    return "1 member" if count == 1 else f"{count} members"


def _describe(report: Event) -> str:
    names = [printable(member["name"]) for member in report["members"]]
    lines = [f"Held-out accuracy: {report['accuracy']:.1%}"]
    for member, name in zip(report["members"], names, strict=True):
        lines.append(f"  rank {member['rank']}  {name:{max(map(len, names))}}  weights {member['digest']}")
    if report["identical"]:
        lines.append("Every member has the same weights, bit for bit.")
    return "\n".join(lines)
