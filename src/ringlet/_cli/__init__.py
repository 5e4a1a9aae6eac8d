"""The `ringlet` command."""

import importlib
import logging
import signal
from typing import Any

import click

from ringlet._errors import RingletError
from ringlet._text import printable
from ringlet._version import RELEASE

# command -> "module:attribute" in this package. A module is imported only when its command is wanted.
COMMANDS = {
    "finetune": "finetune:finetune",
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
    # Looks up sys.stderr for each record, as a progress bar replaces it while it is shown.
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"ringlet: {self.format(record)}", err=True)


_HANDLER = _StderrHandler()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(RELEASE, message="ringlet %(version)s")
@click.option("-v", "--verbose", count=True, help="Log what happens; twice for more.")
def main(verbose: int) -> None:
    """Train on the machines you already own.

    Options that are left out are read from the RINGLET_* variables, such as RINGLET_PEERS.
    """
    logger = logging.getLogger("ringlet")
    logger.addHandler(_HANDLER)
    logger.setLevel([logging.WARNING, logging.INFO, logging.DEBUG][min(verbose, 2)])
