"""Reads one file, in the same way wherever it is: alone, in a folder or on the hub.

Text formats go through the standard library, which knows the line of each row and does not turn "007", "NA"
or a date into something else.
"""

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

TEXT = (".txt", ".text", ".md")
ARROW = (".parquet", ".arrow")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *TEXT, *ARROW)
USUAL = ".jsonl, .json, .csv, .tsv, .parquet or .txt"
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
        if (suffix := suffix_of(path)) not in SUFFIXES:
            raise BadData(f"its name must end in {USUAL}. Save a spreadsheet as CSV in UTF-8")
        fsspec = require("fsspec", "finetune")
        system = fsspec.filesystem("hf" if path.startswith("hf://") else "file")
        read = self._arrow_rows if suffix in ARROW else self._text_rows
        try:
            with system.open(path, compression=fsspec.utils.infer_compression(path)) as file:
                yield from read(file, suffix)
        except (BadData, ModuleNotFoundError):
            raise
        except Exception as error:  # Arrow, fsspec, each unpacker and the hub's client have their own.
            raise BadData(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None

    def _text_rows(self, file: Any, suffix: str) -> Iterator[Row | str]:
        chunks = self._chunks(file, may_stop=self._partly and suffix in TEXT)
        first = next(chunks, "")
        start, chunks = first[:10_000], itertools.chain([first], chunks)
        if suffix in TEXT:  # An editor adds .txt to any name, and Excel's "Unicode Text" is a table.
            if _JSON_START.match(start):
                keys = re.findall(r'"([^"]*)"\s*:', start)
                suffix = ".json" if "role" in keys or are_columns(keys, self._given) else suffix
            elif header := find_header(start.split("\n")[:1], self._given):
                paired = not any(are_columns([name], self._given) for name in header[1])
                suffix = ".csv" if paired or header[2]["delimiter"] == "\t" else suffix
        if suffix not in TEXT:
            yield from (json_rows if "json" in suffix else table_rows)(chunks, self._given)
        elif text := "\n".join(line.rstrip() for line in "".join(chunks).strip().split("\n")):
            yield text

    def _chunks(self, file: Any, may_stop: bool) -> Iterator[str]:
        """Each ends with a line, unless that line is longer than a row may be."""
        buffered, line = io.BufferedReader(file), 1
        with io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), "surrogateescape") as text:
            while chunk := text.read(rows.MAX_ROW_BYTES // 8) + text.readline(rows.MAX_ROW_BYTES):
                found = _NOT_TEXT.search(chunk)
                line += chunk.count("\n", 0, found.start() if found else None)
                if found:
                    raise BadData(
                        f"line {line}: it is not text in UTF-8, or has zero bytes. Save it as UTF-8"
                    )
                if may_stop and self._size + len(chunk) > rows.MAX_BYTES:
                    return
                self._count(len(chunk))
                yield chunk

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
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        kinds = [(name, kind) for name, kind in described.get("features", {}).items() if "_type" in kind]
        classes = {name: dict(enumerate(k["names"])) for name, k in kinds if k["_type"] == "ClassLabel"}
        parts = (batch.slice(index, 1) for batch in batches for index in range(len(batch)))
        for number, part in enumerate(parts, 1):
            if (size := part.nbytes) > rows.MAX_ROW_BYTES:
                raise too_long(f"row {number}")
            self._count(size)
            (row,) = part.to_pylist()
            row |= {name: names.get(row.get(name)) for name, names in classes.items()}
            yield Row(f"row {number}", {k: "" if v is None else without_nulls(v) for k, v in row.items()})

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > rows.MAX_BYTES:
            raise too_large("it holds too much text")
