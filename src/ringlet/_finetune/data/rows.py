"""A row of the user's data, with the place at which a person would look for it, and the limits on rows."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ringlet._text import printable

MAX_BYTES = 256 << 20
MAX_ROWS = 1_000_000
# Of a row as it is stored. Parsing can take thirty times as much memory.
MAX_ROW_BYTES = 8 << 20
# Of the text in a row.
MAX_CHARACTERS = 2_000_000
# pandas writes a chat, or SQuAD's answers, into a CSV file as Python prints them.
_PRINTED = re.compile(r"\[?\{'(role|from|content|text|answer_start)': ")


class Row(NamedTuple):
    # Such as "line 12" or "item 3", counted from 1.
    place: str
    # Whatever the file holds there, which need not be a mapping.
    value: Any


class BadData(ValueError):
    """Its text starts with a place, if it has one. The caller adds the file's name."""


def too_large(what: str) -> BadData:
    return BadData(
        f"{what}, and the limit is {MAX_BYTES >> 20} MiB or {MAX_ROWS:,} rows. "
        "Take a part of it with --max-examples"
    )


def too_long(place: str) -> BadData:
    return BadData(f"{place}: it is larger than the limit of {MAX_ROW_BYTES >> 20} MiB for one row")


def column_name(name: str) -> str:
    return name.strip().lower()


def is_message(value: object) -> bool:
    return isinstance(value, dict) and all(
        value.keys() & names for names in ({"role", "from"}, {"content", "value", "parts", "tool_calls"})
    )


def is_chat(value: object) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:1]))


def is_empty(value: object) -> bool:
    # pandas writes an empty cell as NaN, the one value that differs from itself.
    return value in (None, [], {}) or value != value or (isinstance(value, str) and not value.strip())


def without_nulls(value: Any, but: tuple[str, ...] = ()) -> Any:
    """Arrow gives each object the fields of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(v, but) for key, v in value.items() if v is not None or key in but}
    return [without_nulls(item, but) for item in value] if isinstance(value, list) else value


def parsed(value: Any) -> Any:
    """A list or an object, which a table's cell holds as JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if _PRINTED.match(value):  # NumPy puts no comma between the items.
                return ast.literal_eval(value.replace("}\n {", "}, {"))
            return json.loads(value, strict=False)
    return value


def as_text(value: object) -> str:
    """Numbers, lists and objects are written as JSON."""
    if isinstance(value, dict | list | int | float):
        return "" if value != value else json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def listed(names: Iterable[object]) -> str:
    return printable(", ".join(f"`{name}`" for name in names), 500)


def describe(value: object) -> str:
    """What kind of value this is, in JSON's words."""
    kinds = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list"}
    return (kinds | {dict: "an object", type(None): "null"}).get(type(value), type(value).__name__)
