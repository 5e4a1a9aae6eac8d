"""A language model's micro-batches: checking a program's, taking them apart, and joining examples anew."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ringlet._pipeline.planning import packing
from ringlet.torch._stage.units import MicroBatch

IGNORED = -100


def checked(batch: Any, vocabulary: int, longest: int | None) -> MicroBatch:
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        raise TypeError(f"A micro-batch must be a mapping with input_ids, not a {type(batch).__name__}.")
    if unknown := sorted(set(batch) - {"input_ids", "labels", "attention_mask"}):
        raise ValueError(f"A micro-batch has input_ids, labels and attention_mask, and no {unknown[0]}.")
    given = {name: torch.as_tensor(value).cpu() for name, value in batch.items() if value is not None}
    ids = given["input_ids"]
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        raise ValueError(f"input_ids must be integers of shape [examples, tokens], not {list(ids.shape)}.")
    if wrong := [name for name, value in given.items() if value.shape != ids.shape]:
        raise ValueError(f"{wrong[0]} must have the shape of input_ids, {list(ids.shape)}.")
    if longest and ids.shape[1] > longest:
        raise ValueError(f"This model takes {longest} tokens at most, and was given {ids.shape[1]}.")
    ids, mask = ids.long(), given.get("attention_mask", torch.ones_like(ids)).long()
    labels = given.get("labels", ids.masked_fill(mask == 0, IGNORED)).long()
    for name, values in ("input_ids", ids), ("labels", labels[labels != IGNORED]):
        if len(outside := values[(values < 0) | (values >= vocabulary)]):
            raise ValueError(
                f"{name} has the token {int(outside[0])}, and the model's tokens run from 0 to "
                f"{vocabulary - 1}. Is the tokenizer this model's own?"
            )
    targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return MicroBatch(ids, targets, int((targets != IGNORED).sum()), int(mask.sum()), mask)


def examples_of(batch: MicroBatch) -> list[MicroBatch]:
    """Without their padding. If that comes first or has a label, it matters, so the batch stays whole."""
    assert batch.mask is not None
    lengths = batch.mask.sum(1, keepdim=True)
    places = torch.arange(batch.mask.shape[1])
    if (batch.mask != (places < lengths)).any() or (batch.targets[places + 1 >= lengths] != IGNORED).any():
        return [batch]
    counts = (batch.targets != IGNORED).sum(1).tolist()
    return [
        MicroBatch(batch.inputs[row, None, :length], batch.targets[row, None, :length], counts[row], length)
        for row, length in enumerate(lengths.flatten().tolist())
        if length
    ]


def pairs_of(batch: MicroBatch) -> list[MicroBatch]:
    """The first half of the rows are chosen, and the second rejected. A pair is one term of the loss."""
    rows, half = examples_of(batch), len(batch.inputs) // 2
    if len(rows) != 2 * half or not all(row.count for row in rows):
        raise ValueError(
            "For DPO a micro-batch has chosen rows and then as many rejected ones, each with a label, and "
            "padded on the right."
        )
    return [
        replace(a, count=1, tokens=a.tokens + b.tokens, parts=(replace(a, count=1), replace(b, count=0)))
        for a, b in zip(rows[:half], rows[half:], strict=True)
    ]


@dataclass(frozen=True)
class Joiner:
    #: End to end, or else as rows.
    packs: bool
    #: Some rotary tables depend on the longest example, if it is longer than this.
    alone_beyond: float

    def join(self, pieces: Sequence[MicroBatch], capacity: int) -> list[MicroBatch]:
        """A piece that has a mask is a micro-batch already."""
        examples = [piece for piece in pieces if piece.mask is None]
        usual = [example for example in examples if example.tokens <= self.alone_beyond]
        group, join = (packing.end_to_end, end_to_end) if self.packs else (packing.in_rows, in_rows)
        sizes = [e.tokens if self.packs or not e.parts else 2 * max(p.tokens for p in e.parts) for e in usual]
        groups = [[usual[n] for n in numbers] for numbers in group(sizes, capacity)]
        groups += [[example] for example in examples if example.tokens > self.alone_beyond]
        groups = [[part for example in each for part in example.parts or [example]] for each in groups]
        return [*map(join, groups), *(piece for piece in pieces if piece.mask is not None)]


def end_to_end(examples: Sequence[MicroBatch]) -> MicroBatch:
    """The padding is one more example."""
    lengths = [example.tokens for example in examples]
    padding = packing.rounded(sum(lengths)) - sum(lengths)

    def joined(rows: list[Tensor], value: int) -> Tensor:
        return functional.pad(torch.cat(rows, 1), (0, padding), value=value)

    ids, targets = joined([e.inputs for e in examples], 0), joined([e.targets for e in examples], IGNORED)
    positions = joined([torch.arange(length)[None] for length in lengths], 0)
    count = sum(example.count for example in examples)
    return MicroBatch(ids, targets, count, sum(lengths), torch.ones_like(ids), (*lengths, padding), positions)


def in_rows(examples: Sequence[MicroBatch]) -> MicroBatch:
    ids = pad_sequence([example.inputs[0] for example in examples], batch_first=True)
    targets = pad_sequence([each.targets[0] for each in examples], batch_first=True, padding_value=IGNORED)
    mask = pad_sequence([torch.ones_like(example.inputs[0]) for example in examples], batch_first=True)
    return MicroBatch(ids, targets, sum(example.count for example in examples), int(mask.sum()), mask)
