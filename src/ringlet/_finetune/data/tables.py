"""CSV and TSV as spreadsheets save them: any usual separator, a title above the header, empty rows."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any

from ringlet._finetune.data import rows
from ringlet._finetune.data.columns import Given, advice, are_columns
from ringlet._finetune.data.rows import BadData, Row, column_name, too_long
from ringlet._text import printable

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20


def table_rows(lines: Iterator[str], given: Given) -> Iterator[Row]:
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
    reader = csv.reader(_whole(itertools.chain(head[skipped:], lines)), strict=True, **dialect)
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "limit" in str(error):
                raise BadData(f"{too_long(place)}, or a quoted cell is not closed") from None
            raise BadData(
                f"{place}: a quoted cell is not closed, or has text after its closing quote. "
                'Write a quote inside a quoted cell as ""'
            ) from None
        cells, extra = cells[: len(names)], cells[len(names) :]
        if "".join(extra).strip():
            raise BadData(
                f"{place}: it has more cells than the {len(names)} that the header names. "
                f"Put quotes around a cell that holds {dialect['delimiter']!r}"
            )
        if "".join(cells).strip() and list(map(column_name, cells)) != names:
            yield Row(place, dict(zip(names, cells, strict=False)))


def find_header(lines: list[str], given: Given) -> tuple[int, list[str], dict[str, Any]] | None:
    """The number of the header's line, its names, and the dialect in which it is written."""
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            if are_columns(names := _names(line, separator), given):
                # With one column, a comma in a row is part of its text.
                delimiter = separator if len(names) > 1 else "\0"
                return number, names, {"delimiter": delimiter, "skipinitialspace": f"{separator} " in line}
    return None


def _whole(pieces: Iterator[str]) -> Iterator[str]:
    for line in pieces:
        while not line.endswith("\n") and (more := next(pieces, "")):
            if len(line := line + more) > rows.MAX_ROW_BYTES:
                raise csv.Error("a line is over the limit")
        yield line


def _names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.rstrip("\n")[:10_000]], delimiter=separator, skipinitialspace=True))
    return list(map(column_name, cells))
