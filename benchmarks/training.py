"""Trains a GPT of 3.3M parameters on two hosts by each method, beside one host and stock DDP.

Each command writes its part of benchmarks/results/, redraws the plot, and prints the tables of training.md.
"""

import importlib.metadata
import json
import math
from pathlib import Path

import click

from benchmarks import harness
from benchmarks.harness import list_option, one_of, parse_rate
from benchmarks.training_methods import (
    AUTO,
    BATCH,
    BEST,
    DDP,
    DEFAULT,
    EXACT,
    METHODS,
    ONE_HOST,
    STREAMED,
    TUNING_SEED,
    tuned,
)
from lab.host import bits_per_second

ROOT = Path(__file__).resolve().parent.parent


class Results:
    def __init__(self, directory, plot):
        self.directory, self.plot = directory, plot

    def read(self, part):
        path = self.directory / f"training-{part}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def at_each_rate(self, part):
        """The records of a part that is kept for each link speed, the slowest first."""
        records = [json.loads(path.read_text()) for path in self.directory.glob(f"training-{part}-*.json")]
        return sorted(
            records, key=lambda record: bits_per_second(record["rate"]) if record["rate"] else math.inf
        )

    def write(self, part, record):
        self.directory.mkdir(parents=True, exist_ok=True)
        record = {"machine": harness.machine(), "torch": importlib.metadata.version("torch")} | record
        # One run or entry on a line keeps the file short and its changes readable.
        text = json.dumps(record).replace('{"method"', '\n{"method"').replace("]], ", "]],\n")
        scratch = self.directory / f"training-{part}.partial"
        scratch.write_text(text + "\n")
        scratch.replace(scratch.with_suffix(".json"))

    def settings(self, name):
        curves = self.read("curves")
        return (curves and tuned(curves["runs"], name)) or METHODS[name].trials[0]

    def show(self):
        from benchmarks import training_report

        training_report.show(self)


def methods_option(default):
    return list_option("--methods", ",".join(default), one_of(METHODS), "Who runs.")


def rate_option(default):
    return click.option("--rate", type=parse_rate, default=default, show_default=True, help="Link speed.")


text_option = click.option(
    "--text", type=click.Path(exists=True, dir_okay=False, resolve_path=True), help="Default: the Bible."
)
device_option = click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
rounds_option = click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True)


@click.group(help=__doc__)
@click.option("--results", type=click.Path(file_okay=False, path_type=Path), help="Another directory.")
@click.pass_context
def main(context, results):
    if results:
        context.obj = Results(results, results / "training.png")
    else:
        context.obj = Results(ROOT / "benchmarks/results", ROOT / "benchmarks/training.png")


@main.command()
@methods_option([name for name in METHODS if name not in (EXACT, AUTO)])
@list_option("--seeds", "1,2", int, "Seeds for each method's best settings. Tuning uses 0.")
@click.option("--steps", type=click.IntRange(min=1), default=1500, show_default=True, help="Of two hosts.")
@device_option
@click.option("--jobs", type=click.IntRange(min=1), default=1, show_default=True, help="Runs at a time.")
@text_option
@click.pass_obj
def curves(results, methods, seeds, steps, device, jobs, text):
    """Validation loss against tokens, on loopback. Only the runs that the results lack are made.

    The first --steps is the length at which methods are tuned and compared. A larger one later adds longer
    runs, for the time to one host's final loss.
    """
    from benchmarks.training_curves import fill_in

    if TUNING_SEED in seeds:
        raise click.BadParameter(f"{TUNING_SEED} is kept for tuning.", param_hint="--seeds")
    record = results.read("curves") or {"steps": steps, "runs": []}
    options = {"names": methods, "seeds": seeds, "steps": steps, "text": text, "device": device, "jobs": jobs}
    fill_in(record, lambda: results.write("curves", record), **options)
    results.show()


@main.command()
@list_option(
    "--methods",
    f"{EXACT},{DEFAULT}",
    one_of(
        [name for name, method in METHODS.items() if method.kind in ("averager", "diloco") and name != AUTO]
    ),
    "Who runs.",
)
@click.option("--hosts", type=click.IntRange(min=2), default=2, show_default=True)
@click.option("--model", help="Fine-tune this model of the Hugging Face hub with LoRA. Default: the GPT.")
@click.option("--steps", type=click.IntRange(min=1), required=True, help="Of each host.")
@click.option("--batch", type=click.IntRange(min=1), default=BATCH, show_default=True, help="Windows a step.")
@click.option(
    "--set",
    "changes",
    type=(click.Choice(["lr", "beta1", "outer_lr"]), click.FloatRange(0, min_open=True)),
    multiple=True,
    help="Change a setting from each method's best for two hosts. beta1 is AdamW's.",
)
@click.option("--points", type=click.IntRange(min=1), default=3, show_default=True, help="Validations.")
@click.option("--seed", type=int, default=1, show_default=True)
@device_option
@text_option
@click.pass_obj
def compare(results, methods, changes, points, device, text, **task):
    """The loss beside that of exact averaging, with more hosts or on a fine-tune. Only new runs are made."""
    from benchmarks.training_curves import one_curve

    runs = (results.read("compare") or {"runs": []})["runs"]
    for name in methods:
        run = {"method": name, "settings": results.settings(name) | dict(changes)} | task
        if not any(run.items() <= done.items() for done in runs):
            runs.append(run | {"curve": one_curve(run, points=points, text=text, device=device)})
            results.write("compare", {"runs": runs})
    results.show()


@main.command()
@methods_option([name for name in METHODS if name != EXACT])
@rate_option("100mbit")
@rounds_option
@text_option
@click.pass_obj
def speed(results, methods, rate, rounds, text):
    """Tokens a second of each method, taking turns on the same two hosts."""
    harness.enter_private_network()
    from benchmarks.training_links import take_turns

    alone = results.settings(ONE_HOST)
    entries = {ONE_HOST: (ONE_HOST, alone, [0]), "no-exchange": (ONE_HOST, alone, [0, 1])}
    entries |= {name: (name, results.settings(name), [0, 1]) for name in methods if name != ONE_HOST}
    samples = take_turns(entries, rate=rate, rounds=rounds, text=text)
    results.write(f"speed-{rate or 'unshaped'}", {"rate": rate, "entries": entries, "samples": samples})
    results.show()


@main.command()
@methods_option([STREAMED, "diloco-streamed-10"])
@rate_option("100mbit")
@rounds_option
@text_option
@click.pass_obj
def balance(results, methods, rate, rounds, text):
    """The same with and without the balancer, while a busy process takes half of one host's core."""
    harness.enter_private_network()
    from benchmarks.training_links import take_turns

    alone = results.settings(ONE_HOST)
    entries = {"Fast host alone": (ONE_HOST, alone, [0]), "Slow host alone": (ONE_HOST, alone, [1])}
    for name in methods:
        if METHODS[name].kind in ("alone", "ddp"):
            raise click.ClickException(f"The balancer does not apply to {name}.")
        label, settings = METHODS[name].label, results.settings(name)
        entries[label] = (name, settings, [0, 1])
        entries[f"{label}, balanced"] = (name, settings | {"balanced": True}, [0, 1])
    samples = take_turns(entries, rate=rate, rounds=rounds, text=text, slow_host=True)
    results.write("balance", {"rate": rate, "entries": entries, "samples": samples})
    results.show()


@main.command()
@rate_option("1gbit")
@rounds_option
@click.pass_obj
def wire(results, rate, rounds):
    """Bytes at the interface for each compression and for a training step, and int8 against Gloo."""
    harness.enter_private_network()
    from benchmarks import training_links

    entries = {name: results.settings(name) for name in (DDP, "int8", STREAMED, BEST)}
    record = {"rate": rate, "step_bytes": training_links.bytes_a_step(entries, rate=rate)}
    results.write("wire", record | training_links.wire(rate=rate, rounds=rounds))
    results.show()


@main.command()
@methods_option([BEST])
@rate_option("100mbit")
@click.option("--steps", type=click.IntRange(min=1), default=300, show_default=True, help="Of two hosts.")
@click.option("--longer", type=click.IntRange(min=0), default=0, help="More steps, for two hosts only.")
@click.option("--points", type=click.IntRange(min=1), default=6, show_default=True, help="Validations.")
@click.option("--seed", type=int, default=1, show_default=True)
@text_option
@click.pass_obj
def race(results, methods, rate, steps, longer, **options):
    """Whole runs on the CPU against a real clock, beside one host."""
    harness.enter_private_network()
    from benchmarks import training_links

    entries = {name: (results.settings(name), steps + longer) for name in methods}
    entries[ONE_HOST] = results.settings(ONE_HOST), steps
    record = {"rate": rate, "seed": options["seed"], "entries": entries}
    results.write(f"race-{rate or 'unshaped'}", record | training_links.race(entries, rate=rate, **options))
    results.show()


@main.command()
@click.pass_obj
def report(results):
    """Only redraw the plot and print the tables."""
    results.show()


if __name__ == "__main__":
    main()
