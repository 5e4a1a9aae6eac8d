"""`ringlet finetune`."""

import contextlib
import importlib.util
import json
import os
import sys
import tomllib
from pathlib import Path
from typing import Any

import click
from msgspec.inspect import FloatType, IntType, LiteralType
from rich.console import Console

from ringlet._cli.awake import awake
from ringlet._cli.options import Callback, Keywords, join_options
from ringlet._cli.workers import workers
from ringlet._cli.workload import parse_bytes
from ringlet._extras import require
from ringlet._finetune.reporter import Event, Reporter
from ringlet._finetune.tracking import FIGURES, tracking
from ringlet._network.security.home import home
from ringlet._recipe import OPTIONS, Request, Resources, checked, flag, kind_of
from ringlet._settings import Settings

_COMPILED = "TORCHINDUCTOR_CACHE_DIR"
_MODULES = ("torch", "transformers", "jinja2", "matplotlib")
_TYPES = {IntType: int, FloatType: float}


def _memory(text: str) -> int:
    if (size := parse_bytes(text)) < 1 << 20 and text.strip().replace(".", "").isdecimal():
        raise click.BadParameter(f"a bare number counts bytes. Give a unit, as in {text.strip()}G.")
    return size


memory_option = click.option("--memory", type=_memory, metavar="SIZE", help="To use here, such as 12G.")


def _config(context: click.Context, parameter: click.Parameter, path: Path | None) -> None:
    """Its values go in as text, so that they are checked as typed ones are."""
    names = {each.opts[0].lstrip("-"): each for each in context.command.params if each.expose_value}
    context.default_map = found = {}
    try:
        for key, value in (tomllib.loads(path.read_text("utf-8-sig")) if path else {}).items():
            if not (option := names.get(key.replace("_", "-"))):
                raise ValueError(f"there is no option {key!r}")
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            found[str(option.name)] = [text] if option.multiple else text
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"{error}.") from None


def _recipe_options(callback: Callback) -> Callback:
    """A flag for each setting that has a help text."""
    for name, option in reversed(list(OPTIONS.items())):
        if option.help:
            kind = kind_of(name)
            typed = (
                click.Choice(kind.values) if isinstance(kind, LiteralType) else _TYPES.get(type(kind), str)
            )
            click.option(flag(name), type=typed, metavar=option.metavar, help=option.help)(callback)
    return callback


@click.command()
@click.argument("model", required=False)
@click.argument("data", required=False)
@click.option("--join", "joining", is_flag=True, help="Take the job from another machine.")
@click.option("--stay", is_flag=True, help="With --join: help with one job after another.")
@click.option(
    "--output", type=click.Path(path_type=Path), metavar="DIR", help="For the result and checkpoints."
)
@_recipe_options
@click.option("--full", is_flag=True, help="Train all weights, and not an adapter.")
@click.option("--dry-run", is_flag=True, help="Show the examples and this machine's plan, and train nothing.")
@memory_option
@click.option("--device", metavar="NAME", help="Such as cpu, mps or cuda:0,cuda:2. [every GPU]")
@click.option("--report-to", type=click.Choice(["tensorboard", "wandb"]), help="Log from this machine.")
@click.option("--config", type=Path, callback=_config, is_eager=True, expose_value=False, help="In TOML.")
@join_options()
@click.option("--json", "as_json", is_flag=True, help="Print only JSON lines on standard output.")
def finetune(
    model: str | None,
    data: str | None,
    joining: bool,
    stay: bool,
    output: Path | None,
    full: bool,
    dry_run: bool,
    memory: int | None,
    device: str | None,
    report_to: str | None,
    settings: Keywords,
    as_json: bool,
    **options: Any,
) -> None:
    """Fine-tune a language model, even one that fits no single machine.

    MODEL is a name on the Hugging Face hub, or a folder. DATA is a JSON Lines, JSON, CSV, Parquet or text
    file, or a name on the hub. One machine gives both, and the others get everything from it. The job
    outlives any machine. Ctrl-C on the first one stops it, and the same command resumes it.

    \b
        ringlet finetune Qwen/Qwen3-8B chats.jsonl --output out --size 3
        ringlet finetune --join
    """
    given = {name: checked(name, value, flag(name)) for name, value in options.items() if value is not None}
    switches = {name: True for name, on in (("full", full), ("dry_run", dry_run)) if on}
    asked = _request(model, data, joining, given | switches)
    if stay and (output or not joining):
        raise click.UsageError("--stay helps with one job after another, so it needs --join and no --output.")
    output, lines, resources = output and output.expanduser(), sys.stdout, Resources(device, memory)

    def emit(event: Event) -> None:
        if as_json:
            click.echo(json.dumps(event), file=lines)
        for name in event.keys() & FIGURES if event["event"] in ("step", "validation") else ():
            track(name, event[name], event.get("step") or event["after"])

    with (
        awake(),
        contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext(),
        tracking(None if dry_run else report_to, output or Path()) as track,
        Reporter(Console(), emit) as reporter,
    ):
        take_part(asked, output, resources, settings, reporter, stay)
    if stay:  # Only a new process gives back all memory, the device's too.
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, "-P", "-m", "ringlet", *sys.argv[1:]])


def take_part(
    asked: Request | None,
    output: Path | None,
    resources: Resources,
    settings: Keywords,
    reporter: Reporter,
    stay: bool = False,
    private: bool = False,
) -> None:
    """A fault in the data is reported before the seconds that it takes to import torch."""
    check_installed()
    compiled = os.environ.get(_COMPILED, str(home() / "compiled"))  # torch sets it to a temporary folder.
    from ringlet._finetune import data

    start = None
    if asked:
        start = asked, data.load(asked.data, **{name: asked.given.get(name) for name in data.OPTIONS})
    from ringlet._finetune import dry_run, member
    from ringlet.torch._stage import devices

    own, *others = devices.every(resources.device)
    resources = Resources(own, resources.memory)
    if start and start[0].dry_run:
        return dry_run.dry_run(*start, resources, reporter)
    private = private or bool(others and Settings.resolve(**settings).size == 1)
    with workers(others, resources.memory, settings) as settings:
        os.environ[_COMPILED] = compiled
        member.Member(start, output, resources, settings, reporter, stay, private).take_part()


def check_installed() -> None:
    for module in _MODULES:
        if importlib.util.find_spec(module) is None:
            require(module, "finetune")


def _request(model: str | None, data: str | None, joining: bool, options: dict[str, Any]) -> Request | None:
    if joining:
        if given := ["MODEL and DATA"] * (model is not None) + [*map(flag, options)]:
            raise click.UsageError(
                f"--join takes the job from another machine, so leave out {', '.join(given)}."
            )
        return None
    if not (model and data):
        raise click.UsageError(
            "Give MODEL and DATA to start a job, or --join to help with another machine's."
        )
    for one, other in ("steps", "epochs"), ("full", "lora_rank"), ("full", "quantize"):
        if one in options and other in options:
            raise click.UsageError(f"Give {flag(one)} or {flag(other)}, not both.")
    if options.pop("full", False):
        options["lora_rank"] = None
    dry_run = options.pop("dry_run", False)
    return Request(model, data, options, dry_run)
