"""JSON and JSON Lines, parsed a row at a time, so that neither a file nor a row need fit in memory."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ringlet._finetune.data import rows
from ringlet._finetune.data.columns import ANY_NAME, Given, are_columns
from ringlet._finetune.data.rows import BadData, Row, is_chat, too_long
from ringlet._text import printable

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s+")
_FIELD = r'"[^"]*"\s*:\s*(?:"[^"]*"|[-\w.]+)\s*'
# Around the rows of a list, or of an object that wraps one.
_OPENING = re.compile(rf'(?:\{{\s*(?:{_FIELD},\s*)*"(?P<name>[^"]*)"\s*:\s*)?\[')
_CLOSING = re.compile(rf"\]\s*(?:(?:,\s*{_FIELD})*\}})?")
_COMMA = re.compile(",")


def json_rows(chunks: Iterator[str], given: Given) -> Iterator[Row]:
    """Any number of values, each on as many lines as it likes. A lone list holds the rows."""
    scanner, first = _Scanner(chunks), True
    while scanner.more():
        place = f"line {scanner.line}"
        try:
            value = scanner.value()
        except BadData:  # A list may be of any size, and its fault is in one of its items.
            opening = scanner.take(_OPENING) if first else None
            if not opening or are_columns([opening["name"] or ""], given):
                raise
            yield from _numbered(scanner.items())
            return
        items = _items(value, given) if first and not scanner.more() else None
        yield from [Row(place, value)] if items is None else _numbered(items)
        first = False


def _numbered(items: Iterable[Any]) -> Iterator[Row]:
    for number, item in enumerate(items, 1):
        match item:
            case {"paragraphs": [{"qas": _}, *_] as parts}:  # An article of SQuAD's own files.
                asked = ((p["context"], qa["question"], qa["answers"]) for p in parts for qa in p["qas"])
                found = [{"context": c, "question": q, "answers": a} for c, q, a in asked]
            case _:
                found = [{"text": item} if isinstance(item, str) else item]
        yield from (Row(f"item {number}", value) for value in found)


def _items(value: Any, given: Given) -> list[Any] | None:
    """The rows of a list, of an object that only wraps one, or of a table that pandas wrote by column."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not is_chat(value) else None
    if value and all(isinstance(cells, dict) and "".join(cells).isdigit() for cells in value.values()):
        numbers = dict.fromkeys(number for cells in value.values() for number in cells)
        return [{name: cells.get(number) for name, cells in value.items()} for number in numbers]
    lists = [field for field in value.values() if isinstance(field, list)]
    is_row = are_columns(value, given) or value.keys() & ANY_NAME
    return lists[0] if len(lists) == 1 and not is_row else None


class _Scanner:
    """Holds enough of the text for one row of the largest size, and little more."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._at, self.line = chunks, "", 0, 1

    def more(self) -> bool:
        """Skip to the next thing that is not space."""
        while True:
            if len(self._text) - self._at <= rows.MAX_ROW_BYTES and (chunk := next(self._chunks, "")):
                self._text, self._at = self._text[self._at :] + chunk, 0
            elif not self.take(_SPACE):
                return self._at < len(self._text)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._advance(found.end())
        return found

    def items(self) -> Iterator[Any]:
        while self.more():
            yield self.value()
            if not (self.more() and self.take(_COMMA)):
                break
        if not self.take(_CLOSING) or self.more():
            raise self._fault("expecting ',' or the end of one list", self._at)

    def value(self) -> Any:
        place = f"line {self.line}"
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            reached = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if reached - self._at < rows.MAX_ROW_BYTES - 10:
                raise self._fault(error.msg.removesuffix(" at").lower(), error.pos) from None
            raise too_long(place) from None
        except (RecursionError, ValueError):
            raise BadData(f"{place}: the JSON is nested too deeply or has too long a number") from None
        if end - self._at > rows.MAX_ROW_BYTES:
            raise too_long(place)
        self._advance(end)
        return value

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _fault(self, fault: str, at: int) -> BadData:
        """It names the line where the row starts, as a fault may show only in the next row."""
        near = printable(" ".join(self._text[max(self._at, at - 20) : at + 20].split()))
        line = self.line + self._text.count("\n", self._at, at)
        return BadData(
            f"line {self.line}: not valid JSON: {fault} in line {line}, near '{near}'. "
            "Look for a missing quote or bracket, a comment, or a comma after the last item"
        )
