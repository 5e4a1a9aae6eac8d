"""Turns records into examples: tokenises, cuts, drops and holds out, and counts what it did."""

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ringlet._dtypes import Array
from ringlet._finetune.data import MOST_HELD_OUT, Source
from ringlet._finetune.data.chat import Passage, Renderer
from ringlet._finetune.data.examples import Examples
from ringlet._finetune.data.records import Record, Text
from ringlet._finetune.data.rows import BadData
from ringlet._finetune.data.stopping import Stopping
from ringlet._log import log
from ringlet._text import listed
from ringlet._training.data.permutation import permute

REPORT_EVERY = 10.0
VALIDATION_SHARE = 0.05
# A text file is tokenised in pieces of this many characters, as a tokenizer takes 100 bytes for each.
_PIECE = 1 << 20
_DIVIDED = "made into an example for each answer, as earlier answers look different in a later prompt"
_UNPAIRED = "read without the rejected answer, which `ringlet finetune --objective dpo` learns from"

T = TypeVar("T")
# Token ids, and whether each is trained on.
Encoded = tuple[Array, Array]
# The examples that each row gave.
Rows = list[list[Encoded]]


class Dataset(NamedTuple):
    training: Examples
    validation: Examples
    cut: int
    dropped: int
    # Sentences for the user, on what was not taken as it stood.
    notes: list[str]


def encode(
    source: Source, tokenizer: Any, stopping: Stopping, max_length: int, seed: int, first_format: bool = False
) -> Dataset:
    """Raises `BadData`. With `first_format`, the examples are those of a run that release 0.1.0 began."""
    renderer = Renderer(tokenizer, stopping, max_length, merge_ends=not first_format)
    # The places of the rows of which each remark is true.
    remarks: defaultdict[str, list[str]] = defaultdict(list)
    cut, paired = f"cut to --max-length {max_length}", source.paired

    def rows_of(records: Sequence[Record]) -> Iterator[list[Encoded]]:
        for record in _reporting(records):
            if not (worse := _worse(record)) and paired:
                remarks["dropped for lacking a chosen or a rejected answer"].append(record.place)
                continue
            if isinstance(record, Text) and record.running:
                yield from ([window] for window in _windows(record.text, tokenizer, max_length))
                continue
            passages, said = renderer.passages(record)
            if worse and paired:
                passages = passages[-1:] + renderer.passages(worse)[0][-1:]
            said += [_UNPAIRED] if worse and not paired else []
            whole = [tokenise(passage, tokenizer, exact=not first_format) for passage in passages]
            kept = [(ids[:max_length], mask[:max_length]) for ids, mask in whole if mask[:max_length].any()]
            overlong = any(len(ids) > max_length for ids, _ in whole)
            if kept := [] if paired and len(kept) < 2 else kept:
                said += [cut] * overlong + [_DIVIDED] * (len(kept) > 1 + paired)
            elif overlong:
                said = [f"dropped, as the prompt alone fills --max-length {max_length}"]
            else:
                said = ["dropped for having no prompt, no text, or no answer that is marked as good"]
            for remark in said:
                remarks[remark].append(record.place)
            if kept:
                yield kept

    def notes() -> list[str]:
        return [f"{_rows(len(places))} {what} ({listed(places)})" for what, places in remarks.items()]

    # One text file may give more examples than are wanted.
    rows, held = (list(itertools.islice(rows_of(part), source.max_examples)) for part in source[:2])
    for what, records, found in ("train", source.training, rows), ("validate", source.validation, held):
        if records and not found:
            raise BadData(f"nothing is left to {what} on: {'; '.join(notes()) or 'it is too short'}")
    if first_format or not held:
        rows, held = _hold_out(rows, seed, by_content=not first_format)
    others = len(rows)
    if rows and not first_format:
        keys = set(map(_key, held))
        if not (rows := [row for row in rows if _key(row) not in keys]):
            raise BadData("nothing is left to train on, as every row is also in the validation data")

    said = [*source.notes, *notes(), *sorted(stopping.notes)]
    if copies := others - len(rows):
        said.append(f"{_rows(copies)} dropped from training, for being the same as a held-out row")
    if tokenizer.chat_template and not renderer.had_template:
        said.append("The model has no chat template, so a plain one is used and saved with the result")
    dropped = copies + sum(len(places) for what, places in remarks.items() if what.startswith("dropped"))
    training, validation = (Examples.of(list(itertools.chain(*part))) for part in (rows, held))
    return Dataset(training, validation, len(remarks[cut]), dropped, said)


def _worse(chat: Record) -> Record | None:
    if isinstance(chat, Text) or not (chat.answers and chat.rejected):
        return None
    messages = chat.messages[: (start := chat.answers[0])] + chat.rejected
    answers = [at for at in range(start, len(messages)) if messages[at]["role"] == "assistant"]
    return replace(chat, messages=messages, answers=answers)


def _reporting(items: Sequence[T]) -> Iterator[T]:
    next_report = time.monotonic() + REPORT_EVERY
    for done, item in enumerate(items):
        if (now := time.monotonic()) >= next_report:
            next_report = now + REPORT_EVERY
            log.warning("tokenised %d%% of the data", 100 * done // len(items))
        yield item


def tokenise(passage: Passage, tokenizer: Any, exact: bool = True) -> Encoded:
    text = passage.text
    begun = passage.templated or (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    found = tokenizer(text, add_special_tokens=not begun, return_offsets_mapping=True, verbose=False)
    ids = np.array(found["input_ids"], np.int32)
    starts, ends = np.array(found["offset_mapping"]).reshape(-1, 2).T
    # Some tokenizers add an end of their own, which has no place in the text.
    if not begun and ids[-1] == tokenizer.eos_token_id and not ends[-1]:
        ids, starts, ends = ids[:-1], starts[:-1], ends[:-1]
    # Some tokenizers trim spaces from offsets, which leaves a token of spaces with no width.
    ends = np.maximum(ends, starts + 1)
    trained = np.zeros(len(ids), bool)
    for start, end in passage.spans:
        trained |= (ends > start) & (starts < end)
    # A prompt that ends in a line break ends in that token at inference, whatever the answer starts with.
    for start, _ in reversed(passage.spans if exact and passage.templated else []):
        for at in np.flatnonzero((starts < start) & (ends > start)) if text[start - 1] == "\n" else ():
            halves = text[starts[at] : start], text[start : ends[at]]
            left, right = (tokenizer(half, add_special_tokens=False)["input_ids"] for half in halves)
            if tokenizer.decode(left + right) == tokenizer.decode(ids[at : at + 1]):
                ids = np.concatenate([ids[:at], left, right, ids[at + 1 :]]).astype(np.int32)
                marks = np.arange(len(left + right)) >= len(left)
                trained = np.concatenate([trained[:at], marks, trained[at + 1 :]])
    trained[:1] = False  # Nothing predicts the first token.
    return ids, trained


def _windows(text: str, tokenizer: Any, length: int) -> Iterator[Encoded]:
    begin = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    text = text.removeprefix(tokenizer.bos_token if begin else "").removesuffix(tokenizer.eos_token)
    # Each piece ends with a line, if it holds the end of one.
    cut = re.findall(rf"(?s).{{1,{_PIECE}}}\Z|.{{0,{_PIECE - 1}}}\n|.{{{_PIECE}}}", text)
    pieces = (tokenizer(p, add_special_tokens=False, verbose=False)["input_ids"] for p in _reporting(cut))
    ids = itertools.chain(itertools.chain.from_iterable(pieces), [tokenizer.eos_token_id])
    while part := list(itertools.islice(ids, length - len(begin))):
        if len(window := np.array(begin + part, np.int32)) > 1:
            yield window, np.arange(len(window)) > 0


def _hold_out(rows: Rows, seed: int, by_content: bool) -> tuple[Rows, Rows]:
    """Whole rows are held out, so that no part of one is trained on."""
    count = min(max(1, round(len(rows) * VALIDATION_SHARE)), MOST_HELD_OUT, len(rows) - 1)
    chosen = set(permute(np.arange(count), len(rows), f"{seed} validation".encode()).tolist())
    held = [rows[index] for index in sorted(chosen)]
    others = [row for index, row in enumerate(rows) if index not in chosen]
    keys = set(map(_key, held))
    # Where rows are repeated, a share of them and their copies could be most of the data.
    if by_content and sum(_key(row) in keys for row in others) >= max(count, 1):
        _, held = _hold_out(list({_key(row): row for row in rows}.values()), seed, False)
        taken = {id(row) for row in held}
        others = [row for row in rows if id(row) not in taken]
    return others, held


def _key(row: list[Encoded]) -> bytes:
    return row[-1][0].tobytes()


def _rows(count: int) -> str:
    return "1 row was" if count == 1 else f"{count:,} rows were"
