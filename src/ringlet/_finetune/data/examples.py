"""Tokenised examples, which every machine holds, and the batch that each step takes from them."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy

from ringlet._dtypes import Array
from ringlet._training.data.permutation import permute

IGNORED = -100


class Example(NamedTuple):
    input_ids: Array
    # As in transformers: the same ids, not shifted, with `IGNORED` at those that are not trained on.
    labels: Array


class Examples:
    """A list of examples in three flat arrays. It never changes."""

    def __init__(self, tokens: Array, trained: Array, ends: Array) -> None:
        self.tokens, self.trained, self._ends = tokens, trained, ends

    @classmethod
    def of(cls, examples: Sequence[tuple[Array, Array]]) -> Self:
        """From the tokens of each example, and whether each of them is trained on."""
        return cls(
            np.concatenate([np.empty(0, np.int32), *(tokens for tokens, _ in examples)]),
            np.concatenate([np.empty(0, bool), *(trained for _, trained in examples)]),
            np.cumsum([len(tokens) for tokens, _ in examples], dtype=np.int64),
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises `ValueError` unless `data` is as `to_bytes` writes it."""
        try:
            arrays = safetensors.numpy.load(data)
            tokens, trained, ends = (arrays[name] for name in ("tokens", "trained", "ends"))
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(f"its examples cannot be read: {error}") from None
        kinds = [(array.dtype.name, array.ndim) for array in (tokens, trained, ends)]
        if kinds != [("int32", 1), ("bool", 1), ("int64", 1)]:
            raise ValueError("its examples are arrays of the wrong kind")
        lengths = np.diff(ends, prepend=0)
        if not lengths.sum() == len(tokens) == len(trained) or (lengths < 2).any() or (tokens < 0).any():
            raise ValueError("its examples do not agree with their lengths")
        return cls(tokens, trained, ends)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({"tokens": self.tokens, "trained": self.trained, "ends": self._ends})

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for array in self._ends, self.tokens, self.trained:
            digest.update(array.data)
        return digest.digest()

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Example:
        part = slice(self._ends[index - 1] if index else 0, self._ends[index])
        ids = self.tokens[part].astype(np.int64)
        return Example(ids, np.where(self.trained[part], ids, IGNORED))

    def all(self) -> list[Example]:
        return [self[index] for index in range(len(self))]

    @property
    def longest(self) -> int:
        return int(np.diff(self._ends, prepend=0).max(initial=0))

    def batch(self, step: int, size: int, seed: int, together: int = 1) -> list[Example]:
        """The examples of a step, counted from 0. Each pass is shuffled anew, and runs on into the next."""
        count = len(self) // together
        places = (divmod(position, count) for position in range(step * size, (step + 1) * size))
        return [
            self[index * together + part]
            for epoch, group in itertools.groupby(places, key=lambda place: place[0])
            for index in permute(np.array([at for _, at in group]), count, f"{seed} {epoch}".encode())
            for part in range(together)
        ]
