"""Reads one file, in the same way wherever it is: alone, in a folder or on the hub.

Text formats go through the standard library, which knows the line of each row and does not turn "007", "NA"
or a date into something else.
"""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ringlet._extras import require
from ringlet._finetune.data import rows
from ringlet._finetune.data.columns import Given, are_columns
from ringlet._finetune.data.json_rows import json_rows
from ringlet._finetune.data.rows import BadData, Row, too_large, too_long, without_nulls
from ringlet._finetune.data.tables import find_header, table_rows

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
TEXT = (".txt", ".text", ".md")
ARROW = (".parquet", ".arrow")
SUFFIXES = (*JSON, *TABLES, *TEXT, *ARROW)
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_PACKED = re.compile(r"\.(gz|bz2|xz|zst)\Z")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_JSON_START = re.compile(r'[\s\[]*\{\s*"')


def suffix_of(name: str) -> str:
    return PurePath(_PACKED.sub("", name.lower())).suffix


class Reader:
    """Keeps all the files that it reads within the limit on size, unless it may stop there."""

    def __init__(self, given: Given, partly: bool) -> None:
        self._given, self._partly, self._size = given, partly, 0

    def read(self, path: str) -> Iterator[Row | str]:
        """The rows of a file, or all of its running text. `path` may be a URL that fsspec opens."""
        if (suffix := suffix_of(path)) in _SPREADSHEETS:
            raise BadData("spreadsheets are not read. Save the sheet as CSV in UTF-8")
        if suffix not in SUFFIXES:
            raise BadData(
                "its name must end in .jsonl, .json, .csv, .tsv, .parquet or .txt, to tell its format"
            )
        try:
            with _open(path) as file:
                yield from (
                    self._arrow_rows(file, suffix) if suffix in ARROW else self._text_rows(file, suffix)
                )
        except (BadData, ModuleNotFoundError):
            raise
        except Exception as error:  # Arrow, fsspec, each unpacker and the hub's client have their own.
            raise BadData(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None

    def _text_rows(self, file: Any, suffix: str) -> Iterator[Row | str]:
        lines = self._lines(file, may_stop=self._partly and suffix in TEXT)
        head = list(itertools.islice(lines, 20))
        start, lines = "".join(head)[:10_000], itertools.chain(head, lines)
        if suffix in TEXT:  # An editor adds .txt to any name, and Excel's "Unicode Text" is a table.
            if _JSON_START.match(start):
                keys = re.findall(r'"([^"]*)"\s*:', start)
                suffix = ".json" if "role" in keys or are_columns(keys, self._given) else suffix
            elif header := find_header(head[:1], self._given):
                paired = not any(are_columns([name], self._given) for name in header[1])
                suffix = ".csv" if paired or header[2]["delimiter"] == "\t" else suffix
        if suffix in JSON:
            yield from json_rows(lines, self._given)
        elif suffix in TABLES:
            yield from table_rows(lines, self._given)
        elif text := "\n".join(line.rstrip() for line in "".join(lines).strip().split("\n")):
            yield text

    def _lines(self, file: Any, may_stop: bool) -> Iterator[str]:
        """A long line comes in pieces."""
        buffered = io.BufferedReader(file)
        encoding = json.detect_encoding(buffered.peek(4)[:4])
        with io.TextIOWrapper(buffered, encoding, "surrogateescape") as text:
            number = 1
            while line := text.readline(rows.MAX_ROW_BYTES // 4):
                if found := _NOT_TEXT.search(line):
                    what = (
                        "it is not text, as it has zero bytes"
                        if found[0] == "\0"
                        else "the text is not in UTF-8"
                    )
                    raise BadData(f"line {number}: {what}. Save the file as plain text in UTF-8")
                if may_stop and self._size + len(line) > rows.MAX_BYTES:
                    return
                self._count(len(line))
                number += line.endswith("\n")
                yield line

    def _arrow_rows(self, file: Any, suffix: str) -> Iterator[Row]:
        if suffix == ".parquet":
            table = require("pyarrow.parquet", "finetune").ParquetFile(file)
            if table.metadata.num_rows > rows.MAX_ROWS and not self._partly:
                raise too_large("it has too many rows")
            schema, batches = table.schema_arrow, table.iter_batches(16, use_threads=False)
        else:
            batches = require("pyarrow.ipc", "finetune").open_stream(file)
            schema = batches.schema
        # `datasets` stores a class as its number, and the names of the classes beside the table.
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        classes = {
            name: kind["names"]
            for name, kind in features.items()
            if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
        }
        numbers = itertools.count(1)
        for batch in batches:
            for index in range(len(batch)):
                place, part = f"row {next(numbers)}", batch.slice(index, 1)
                if (size := part.nbytes) > rows.MAX_ROW_BYTES:
                    raise too_long(place)
                self._count(size)
                (row,) = part.to_pylist()
                for name, names in classes.items():
                    row[name] = dict(enumerate(names)).get(row.get(name))
                yield Row(place, {k: "" if v is None else without_nulls(v) for k, v in row.items()})

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > rows.MAX_BYTES:
            raise too_large("it holds too much text")


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    fsspec = require("fsspec", "finetune")
    system = fsspec.filesystem("hf" if path.startswith("hf://") else "file")
    with system.open(path, compression=fsspec.utils.infer_compression(path)) as file:
        yield file
