"""Turns records into examples: tokenises, cuts, drops and holds out, and counts what it did."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ringlet._dtypes import Array
from ringlet._finetune.data.chat import Passage, Renderer
from ringlet._finetune.data.examples import Examples
from ringlet._finetune.data.records import Record
from ringlet._finetune.data.rows import BadData
from ringlet._training.data.permutation import permute

log = logging.getLogger("ringlet")

REPORT_EVERY = 10.0
VALIDATION_SHARE = 0.05
MOST_HELD_OUT = 100
# A text file is tokenised in pieces of this many characters, as a tokenizer takes 100 bytes for each.
_PIECE = 1 << 20
_PLACES_SHOWN = 3

T = TypeVar("T")
# Token ids, and whether each is trained on.
Encoded = tuple[Array, Array]


class Dataset(NamedTuple):
    training: Examples
    validation: Examples
    cut: int
    dropped: int
    # Sentences for the user, on what was not taken as it stood.
    notes: list[str]


def encode(source: Sequence[Record] | str, tokenizer: Any, max_length: int, seed: int) -> Dataset:
    """`source` is records, or running text to cut into windows. Raises `BadData`."""
    if isinstance(source, str):
        return Dataset(
            *_hold_out([[window] for window in _windows(source, tokenizer, max_length)], seed), 0, 0, []
        )

    renderer = Renderer(tokenizer)
    rows: list[list[Encoded]] = []
    cut, empty, too_long, divided = (list[str]() for _ in range(4))
    for record in _reporting(source):
        whole = [_tokenise(passage, tokenizer) for passage in renderer.passages(record)]
        kept = [(ids[:max_length], mask[:max_length]) for ids, mask in whole if mask[:max_length].any()]
        overlong = any(len(ids) > max_length for ids, _ in whole)
        if not kept:
            (too_long if overlong else empty).append(record.place)
            continue
        rows.append(kept)
        if overlong:
            cut.append(record.place)
        if len(kept) > 1:
            divided.append(record.place)
    remarks = [
        (cut, f"cut to --max-length {max_length}"),
        (too_long, f"dropped, as the prompt alone fills --max-length {max_length}"),
        (empty, "dropped for having no prompt, answer or text"),
        (divided, "made into an example for each answer, as the chat template rewrites earlier turns"),
    ]
    notes = [f"{_rows(places)} {what} ({_places(places)})" for places, what in remarks if places]
    if not rows:
        raise BadData(f"nothing is left to train on: {'; '.join(notes)}")
    if renderer.added_template:
        notes.append("The model has no chat template, so a plain one is used and saved with the result")
    return Dataset(*_hold_out(rows, seed), len(cut), len(empty) + len(too_long), notes)


def _reporting(items: Sequence[T]) -> Iterator[T]:
    next_report = time.monotonic() + REPORT_EVERY
    for done, item in enumerate(items):
        if (now := time.monotonic()) >= next_report:
            next_report = now + REPORT_EVERY
            log.warning("tokenised %d%% of the data", 100 * done // len(items))
        yield item


def _tokenise(passage: Passage, tokenizer: Any) -> Encoded:
    found = tokenizer(
        passage.text, add_special_tokens=not passage.templated, return_offsets_mapping=True, verbose=False
    )
    ids = np.array(found["input_ids"], np.int32)
    starts, ends = np.array(found["offset_mapping"]).reshape(-1, 2).T
    # Some tokenizers trim spaces from offsets, which leaves a token of spaces with no width.
    ends = np.maximum(ends, starts + 1)
    trained = np.zeros(len(ids), bool)
    for start, end in passage.spans:
        trained |= (ends > start) & (starts < end)
    if not passage.templated and (end := tokenizer.eos_token_id) is not None:
        if end not in ids[-1:]:
            ids, trained = np.append(ids, np.int32(end)), np.append(trained, True)
        trained[-1] = True
    trained[:1] = False  # Nothing predicts the first token.
    return ids, trained


def _windows(text: str, tokenizer: Any, length: int) -> Iterator[Encoded]:
    begin = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    pieces = (
        tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
        for piece in _reporting(list(_pieces(text)))
    )
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    ids, room = (
        np.concatenate([np.array(part, np.int32) for part in itertools.chain(pieces, [end])]),
        length - len(begin),
    )
    for start in range(0, len(ids), room):
        window = np.concatenate([np.array(begin, np.int32), ids[start : start + room]])
        if len(window) > 1:
            yield window, np.arange(len(window)) > 0


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _PIECE
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or end
        yield text[start:end]
        start = end


def _hold_out(rows: list[list[Encoded]], seed: int) -> tuple[Examples, Examples]:
    """Whole rows are held out, so that no part of one is trained on."""
    if not rows:
        raise BadData("it is too short to train on")
    count = min(max(1, round(len(rows) * VALIDATION_SHARE)), MOST_HELD_OUT, len(rows) - 1)
    held = set(permute(np.arange(count), len(rows), f"{seed} validation".encode()).tolist())
    training = [example for index, row in enumerate(rows) if index not in held for example in row]
    return Examples.of(training), Examples.of([example for index in sorted(held) for example in rows[index]])


def _rows(places: list[str]) -> str:
    return "1 row was" if len(places) == 1 else f"{len(places):,} rows were"


def _places(places: list[str]) -> str:
    return ", ".join(places[:_PLACES_SHOWN]) + ", ..." * (len(places) > _PLACES_SHOWN)
