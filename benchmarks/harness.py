"""What the benchmark scripts share: their network, their list options and their tables."""

import functools
import os
import platform
import sys
from collections.abc import Callable

import click

from lab import isolate
from lab.host import bits_per_second
from lab.network import missing


def enter_private_network() -> None:
    isolate()
    if reason := missing():
        raise click.ClickException(f"This benchmark cannot run here: {reason}.")


def list_option(flag: str, default: str, parse: Callable, help: str):
    """An option that takes values with commas between them."""

    def split(context, parameter, text):
        try:
            return [parse(part.strip()) for part in text.split(",")]
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(flag, default=default, show_default=True, callback=split, help=help)


def shared_options(*options):
    """One decorator that gives a command all of these."""
    return lambda command: functools.reduce(lambda done, option: option(done), options, command)


def one_of(choices):
    def check(text):
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return check


def parse_rate(text: str) -> str | None:
    if text == "unshaped":
        return None
    bits_per_second(text)
    return text


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def machine() -> str:
    return f"{len(cores())} {platform.machine()} cores, Python {platform.python_version()}"


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_table(title: str, header: list[str], rows: list[list]) -> None:
    """Print a Markdown table whose columns also line up in a terminal."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    sys.stdout.flush()
