"""From the user's files to tokens: rows, then records, then examples."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from ringlet._finetune.data import rows
from ringlet._finetune.data.columns import Given, parse
from ringlet._finetune.data.formats import ARROW, Reader, suffix_of
from ringlet._finetune.data.records import Record, Text, records
from ringlet._finetune.data.rows import BadData, Row, listed, too_large
from ringlet._finetune.data.sources import Splits, find

# Of the training rows, or of a validation split on the hub, which may be far larger than a run needs.
MOST_HELD_OUT = 100

# The settings that `load` takes.
OPTIONS = ("columns", "validation", "subset", "data_split", "max_examples")


class Source(NamedTuple):
    training: list[Record]
    # If there are none, a share of the training rows is held out.
    validation: list[Record]
    # Sentences for the user, on how the data was read.
    notes: list[str]
    max_examples: int | None = None
    # For DPO: each row gives its chosen example, and then its rejected one.
    paired: bool = False


def load(
    name: str,
    *,
    columns: str | None = None,
    validation: str | None = None,
    subset: str | None = None,
    data_split: str | None = None,
    max_examples: int | None = None,
) -> Source:
    """`name` and `validation` are each a file, a folder or a name on the hub. Raises `ValueError`."""
    given, held = parse(columns or ""), list[Record]()
    with naming(name):
        splits = find(name, subset)
        if not (split := splits.named(data_split) if data_split else splits.named("train", "")):
            raise BadData(f"--data-split must name one of its splits: {listed(splits.files)}")
        if not (training := _read(name, splits, split, given, max_examples)):
            raise BadData("it has no examples")
        uses, notes = {split: "is trained on"}, splits.notes
        if not validation and (own := splits.named("val", "dev", "eval")) not in (None, split):
            most = min(max_examples or MOST_HELD_OUT, MOST_HELD_OUT) if splits.on_hub else max_examples
            held, uses[own] = _read(name, splits, own, given, most), "is held out"
    if list(splits.files) != ["train"]:
        said = (f"{listed([part])} {uses.get(part, 'is not read')}" for part in splits.files)
        notes.append(f"Of the splits that --data-split can name, {', '.join(said)}")
    if validation:
        other = held_out(validation, columns, subset if validation == name else None, max_examples, name)
        held, notes = other.validation, notes + other.notes
    return Source(training, held, list(dict.fromkeys(notes)), max_examples)


def held_out(name: str, columns: str | None, subset: str | None, most: int | None, beside: str) -> Source:
    """Data for validation alone, from the split that is meant for that. `beside` is the command's DATA."""
    with naming(name):
        splits = find(name, subset)
        own, notes = splits.named("val", "dev", "eval", "test", "") or "", splits.notes
        if not (held := _read(beside, splits, own, parse(columns or ""), most)):
            raise BadData("it has no examples")
    notes += [f"Of the splits of {name}, {listed([own])} is read"] * (len(splits.files) > 1)
    return Source([], held, notes, most)


def _read(name: str, splits: Splits, split: str, given: Given, most: int | None) -> list[Record]:
    """The first `most` records of a split. The places in a file other than `name` have the file's name."""
    reader, found, paths = Reader(given, partly=most is not None), list[Record](), splits.files[split]
    size = sum(os.path.getsize(path) for path in paths if not splits.on_hub and suffix_of(path) not in ARROW)
    if size > rows.MAX_BYTES and not most:
        raise too_large(f"it has {size / 2**20:,.0f} MiB")
    limit = min(most or rows.MAX_ROWS + 1, rows.MAX_ROWS + 1)
    for path in paths:
        file = "" if os.path.expanduser(name) == path else f"{os.path.basename(path)}, "
        try:
            # Rows are counted before they are looked into, which takes longer.
            taken = list(itertools.islice(reader.read(path), limit - len(found)))
            if len(found) + len(taken) > rows.MAX_ROWS:
                raise too_large("it has too many rows")
            if table := [row for row in taken if isinstance(row, Row)]:
                # Nobody can mend a row on the hub, so one that lacks a value is dropped.
                more, remarks = records(table, given, lenient=splits.on_hub, file=file)
                found += more
                splits.notes.extend(remarks)
        except BadData as error:
            raise BadData(f"{file}{error}") from None
        found += [Text(file.rstrip(", "), text, running=True) for text in taken if isinstance(text, str)]
        if len(found) == limit:
            part = f" of {listed([split])}" * (len(splits.files) > 1)
            splits.notes.append(f"No more than the first {limit:,} rows{part} are read")
            break
    return found


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Put the data's name before the text of a `BadData`."""
    try:
        yield
    except BadData as error:
        raise ValueError(f"{name}: {str(error).rstrip('.')}.") from None
    except OSError as error:
        raise ValueError(f"{name}: it cannot be read: {error.strerror or error}.") from None
