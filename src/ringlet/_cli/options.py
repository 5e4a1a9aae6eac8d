"""The keywords of `ringlet.join` as command line options."""

import functools
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from ringlet._membership.view import MAX_MEMBERS

Keywords = dict[str, Any]
Callback = Callable[..., Any]

_SECONDS = {"type": click.FloatRange(min=0, min_open=True), "metavar": "SECONDS"}
_COUNT = {"type": click.IntRange(1, MAX_MEMBERS), "metavar": "N"}

# keyword -> (flags, help, further arguments of click.option)
_OPTIONS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "name": ("--name", "Only processes with the same name and cluster key meet.", {}),
    "size": ("--size", "Members to start with.", _COUNT),
    "elastic": ("--elastic/--fixed", "Whether to carry on when members go and come.", {}),
    "min_size": ("--min-size", "Pause while an elastic group is smaller than this.", _COUNT),
    "primary": ("--primary/--no-primary", "On one machine: be rank 0, and win an even split.", {}),
    "peers": ("--peers", "Hosts to dial as well, with commas.", {"multiple": True, "metavar": "HOST[:PORT]"}),
    "interface": ("--interface", "Interfaces to use, with commas.", {"multiple": True, "metavar": "NAME|IP"}),
    "open": ("--open/--no-open", "Use no pairing: anyone on the network may join.", {}),
    "encrypt": ("--encrypt/--no-encrypt", "Whether tensor data is encrypted.", {}),
    "timeout": ("--timeout", "How long to wait for the others.", _SECONDS),
    "silence_timeout": ("--silence-timeout", "When an unreachable host is reported.", _SECONDS),
    "stall_timeout": ("--stall-timeout", "When waiting for a stopped process fails.", _SECONDS),
}
KEYWORDS = tuple(_OPTIONS)


def join_options(*keywords: str) -> Callable[[Callback], Callback]:
    """Add options for these keywords of `join`, or for all, and pass them on as one dict, `settings`.

    It holds only what was typed, so `join(**settings)` takes the rest from the RINGLET_* variables.
    """
    keywords = keywords or KEYWORDS

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def collect(**arguments: Any) -> Any:
            source = click.get_current_context().get_parameter_source
            values = {keyword: arguments.pop(keyword) for keyword in keywords}
            settings = {
                keyword: _split(value) if isinstance(value, tuple) else value
                for keyword, value in values.items()
                if source(keyword) is not ParameterSource.DEFAULT
            }
            return callback(settings=settings, **arguments)

        for keyword in reversed(keywords):
            flags, text, extra = _OPTIONS[keyword]
            click.option(flags, keyword, help=text, **extra)(collect)
        return collect

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def with_own_name(settings: Keywords, command: str) -> Keywords:
    """Give a command's group a name that no real job has, whatever RINGLET_NAME or `--name` says."""
    suffix = f".{settings['name']}" if "name" in settings else ""
    return settings | {"name": f"ringlet-{command}{suffix}"}


def _split(values: tuple[str, ...]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",") if part.strip()]
