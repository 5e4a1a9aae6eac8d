"""CSV and TSV as spreadsheets save them: any usual separator, a title above the header, empty rows."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

from ringlet._finetune.data import rows
from ringlet._finetune.data.columns import Given, advice, are_columns
from ringlet._finetune.data.rows import BadData, Row, column_name, too_long
from ringlet._text import printable

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20


def table_rows(chunks: Iterator[str], given: Given) -> Iterator[Row]:
    lines = itertools.chain.from_iterable(map(io.StringIO, chunks))
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not (filled := [line.strip() for line in head if line.strip()]):
        return
    if not (header := find_header(head, given)):
        names = max((_names(filled[0], separator) for separator in _SEPARATORS), key=len)
        raise BadData(
            f"no header names the columns: it starts with '{printable(filled[0], 80)}'. {advice(names)}"
        )
    skipped, names, dialect = header
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise BadData(f"line {skipped}: two columns are named '{printable(min(repeated))}'")
    while not names[-1]:
        names.pop()

    csv.field_size_limit(max(rows.MAX_ROW_BYTES, csv.field_size_limit()))
    reader = csv.reader(map(_bounded, itertools.chain(head[skipped:], lines)), strict=True, **dialect)
    place = f"line {skipped + 1}"
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                raise BadData(
                    f"{place}: it has more cells than the {len(names)} that the header names. "
                    f"Put quotes around a cell that holds {dialect['delimiter']!r}"
                )
            if "".join(cells).strip() and list(map(column_name, cells[: len(names)])) != names:
                yield Row(place, dict(zip(names, cells, strict=False)))
            place = f"line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        fault = f"{too_long(place)}, or" if "limit" in str(error) else f"{place}:"
        raise BadData(
            f"{fault} a quoted cell is not closed, or has text after its closing quote. "
            'Write a quote inside a quoted cell as ""'
        ) from None


def find_header(lines: list[str], given: Given) -> tuple[int, list[str], dict[str, Any]] | None:
    """The number of the header's line, its names, and the dialect in which it is written."""
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            if are_columns(names := _names(line, separator), given):
                # With one column, a comma in a row is part of its text.
                delimiter = separator if len(names) > 1 else "\0"
                return number, names, {"delimiter": delimiter, "skipinitialspace": f"{separator} " in line}
    return None


def _bounded(line: str) -> str:
    if len(line) >= rows.MAX_ROW_BYTES:
        raise csv.Error("a line is over the limit")
    return line


def _names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.rstrip("\n")[:10_000]], delimiter=separator, skipinitialspace=True))
    return list(map(column_name, cells))
