"""`ringlet run`."""

import os
import shutil
import sys
from typing import Any

import click

from ringlet._cli.awake import awake
from ringlet._cli.options import Keywords, join_options
from ringlet._collectives.signatures import METHODS
from ringlet._launch.launcher import CANNOT_EXECUTE, NOT_FOUND, Launcher, RunOptions
from ringlet._launch.states import MAX_PROCESSES
from ringlet._log import log
from ringlet._text import printable

RESTARTS = 3
_TIMEOUTS = ("timeout", "silence_timeout", "stall_timeout")


class _Method(click.Choice):  # type: ignore[type-arg]
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value == "auto":
            self.fail(
                "auto needs the training loop, which DDP keeps to itself. Use int8 here, or give "
                'compression="auto" to ringlet.transformers.elastic or ringlet.torch.Averager.',
                param,
                ctx,
            )
        return str(super().convert(value, param, ctx))


@click.command(context_settings={"allow_interspersed_args": False})
@join_options("name", "size", "primary", "peers", "interface", "open", *_TIMEOUTS)
@click.option(
    "--backend",
    type=click.Choice(["ringlet"]),
    help="Run torch.distributed on ringlet's encrypted links, whichever backend the script names.",
)
@click.option("--compression", type=_Method(list(METHODS)), help="Compress DDP's gradients. Needs --backend.")
@click.option(
    "--nproc-per-node",
    "--nproc_per_node",
    "processes",
    type=click.IntRange(1, MAX_PROCESSES),
    default=1,
    metavar="N",
    help="Copies of the command on this machine, such as one for each GPU.",
)
@click.option("--restart", is_flag=True, help=f"After a failure, start again, up to {RESTARTS} times.")
@click.option("--max-restarts", type=click.IntRange(min=0), metavar="N", help="--restart, up to N times.")
@click.option(
    "--grace",
    type=click.FloatRange(0, 86_400),
    default=15.0,
    show_default=True,
    metavar="SECONDS",
    help="How long a command has to stop before it is killed.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    settings: Keywords,
    backend: str | None,
    compression: str | None,
    processes: int,
    restart: bool,
    max_restarts: int | None,
    grace: float,
    command: tuple[str, ...],
) -> None:
    """Start a torch.distributed, Trainer, Lightning or MLX job.

    Type the same line on every machine. COMMAND starts with the variables by which those engines find each
    other. If it fails on one machine, it is stopped on all. Without --backend, the engines' own traffic is
    not encrypted.

    \b
        ringlet run --size 2 --backend ringlet -- python train.py
    """
    if compression and not backend:
        raise click.UsageError("--compression needs --backend ringlet, as other backends cannot carry it.")
    _check_executable(command[0])
    if max_restarts is None:
        max_restarts = RESTARTS if restart else 0
    options = RunOptions(command, settings, processes, max_restarts, grace, bool(backend), compression)
    with awake():
        sys.exit(Launcher(options).run())


def _check_executable(program: str) -> None:
    """A typing error should not have to wait for the other machines."""
    if shutil.which(program):
        return
    exists = os.sep in program and os.path.exists(program)
    hint = f". Try: ringlet run -- python {printable(program)}" if program.endswith(".py") else ""
    log.error("%s: %s%s", printable(program), "not executable" if exists else "command not found", hint)
    sys.exit(CANNOT_EXECUTE if exists else NOT_FOUND)
