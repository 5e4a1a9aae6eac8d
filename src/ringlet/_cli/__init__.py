"""The `ringlet` command."""

import contextlib
import importlib
import logging
import signal
import sys
from typing import Any

import click

from ringlet._errors import RingletError
from ringlet._log import log
from ringlet._text import printable
from ringlet._version import RELEASE
from ringlet._wording import in_command

# command -> "module:attribute" in this package. A module is imported only when its command is wanted.
COMMANDS = {
    "finetune": "finetune:finetune",
    "stop": "status:stop",
    "chat": "results:chat",
    "evaluate": "results:evaluate",
    "export": "results:export",
    "demo": "demo:demo",
    "bench": "bench:bench",
    "run": "run:run",
    "key": "keys:key",
    "pair": "keys:pair",
    "status": "status:status",
    "doctor": "doctor:doctor",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, attribute = COMMANDS[cmd_name].split(":")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command and name != "doctor":  # The doctor speaks of other processes, which may be programs.
            flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
            ctx.with_resource(in_command(flags))
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (RingletError, ValueError, ModuleNotFoundError) as error:
            lines = [printable(line, limit=2000) for line in str(error).split("\n")]
            raise click.ClickException("\n".join(lines)) from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)


class _StderrHandler(logging.Handler):
    # A progress bar replaces sys.stderr, to put lines above itself. click.echo would write past that.
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A terminal that has hung up must not end the job.
            sys.stderr.write(f"ringlet: {self.format(record)}\n")


_HANDLER = _StderrHandler()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(RELEASE, message="ringlet %(version)s")
@click.option("-v", "--verbose", count=True, help="Log what happens; twice for more.")
def main(verbose: int) -> None:
    """Train on the machines you already own.

    Options that are left out are read from the RINGLET_* variables, such as RINGLET_PEERS.
    """
    log.addHandler(_HANDLER)
    log.setLevel([logging.WARNING, logging.INFO, logging.DEBUG][min(verbose, 2)])
