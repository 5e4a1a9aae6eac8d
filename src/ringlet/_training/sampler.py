"""Shares a data set out among members who come and go.

The passes, each in its own order, form one endless stream. A step deals out spans of it: first those that an
earlier step left unused, then fresh ones. The state changes only when a step ends.
"""

import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ringlet._dtypes import Array
from ringlet._training.arguments import integer
from ringlet._training.permutation import permute

Span = tuple[int, int]

_PREFETCH = (
    "A DataLoader with workers draws batches ahead, before it is known who the members will be: "
    "use num_workers=0, or ringlet.torch.DataLoader."
)


@dataclass(frozen=True)
class _Cursor:
    position: int = 0  # All before it has been used, except `unused`.
    unused: tuple[Span, ...] = ()

    def deal(self, sizes: Mapping[str, int]) -> tuple[dict[str, list[Span]], "_Cursor"]:
        """Each member's spans, and the cursor after them."""
        position, unused = self.position, deque(self.unused)
        dealt: dict[str, list[Span]] = {}
        for member, wanted in sizes.items():
            spans = dealt[member] = []
            while wanted and unused:
                start, stop = unused.popleft()
                if stop - start > wanted:
                    unused.appendleft((start + wanted, stop))
                    stop = start + wanted
                spans.append((start, stop))
                wanted -= stop - start
            if wanted:
                spans.append((position, position + wanted))
                position += wanted
        return dealt, _Cursor(position, tuple(unused))


@dataclass(frozen=True, eq=False)
class _Step:
    me: str
    sizes: dict[str, int]
    dealt: dict[str, list[Span]] = field(repr=False)
    after: _Cursor


class Sampler:
    """Gives each member `batch_size` indices of `range(length)` in each step of `Group.steps`.

    Put it in the loop's `state`, with the same arguments on every machine, and call `batch()` in each step.
    Each index is used once per pass: if a member leaves or crashes before its work is counted, its batch is
    dealt out first in the next step. Batches are always full, so the last of a pass runs on into the next.

    It also serves as the `batch_sampler` of a torch DataLoader without workers, from which each step takes
    one batch. Drawing batches ahead raises RuntimeError.
    """

    __module__ = "ringlet"

    def __init__(self, length: int, batch_size: int, *, seed: int = 0, shuffle: bool = True) -> None:
        self._length = integer("length", length, 1)
        self._batch_size = integer("batch_size", batch_size, 1)
        self._seed = integer("seed", seed)
        self._shuffle = bool(shuffle)
        self._cursor = _Cursor()
        self._batch_sizes: dict[str, int] = {}
        self._step: _Step | None = None

    def __repr__(self) -> str:
        return f"Sampler({self._length}, {self._batch_size}, seed={self._seed}, shuffle={self._shuffle})"

    @property
    def pass_index(self) -> int:
        """The number of passes over the data that the group has completed."""
        cursor = self._cursor
        return (cursor.unused[0][0] if cursor.unused else cursor.position) // self._length

    def batch(self) -> Array:
        """This member's indices for the current step, as int64. Raises RuntimeError outside a step."""
        step = self._current_step()
        return self._indices(step.dealt[step.me])

    def __iter__(self) -> Iterator[list[int]]:
        """One batch per step, without end."""
        return _Batches(self)

    def state_dict(self) -> dict[str, Any]:
        """The position at the start of the current step."""
        return {
            "position": self._cursor.position,
            "unused": list(self._cursor.unused),
            "batch_sizes": dict(self._batch_sizes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a position that `state_dict` gave. Raises ValueError, and stays put, if it is none."""
        try:
            position = integer("position", state["position"], 0)
            unused = tuple((operator.index(start), operator.index(stop)) for start, stop in state["unused"])
            sizes = {member: integer("a batch size", n, 1) for member, n in state["batch_sizes"].items()}
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"This is not the state of a Sampler: {error!r}.") from None
        edges = [0, *(edge for span in unused for edge in span), position]
        if edges != sorted(edges):
            raise ValueError("This is not the state of a Sampler: its unused spans are out of order.")
        self._cursor, self._batch_sizes, self._step = _Cursor(position, unused), sizes, None

    def _ringlet_facts(self) -> dict[str, Any]:
        return {
            "length": self._length,
            "batch_size": self._batch_size,
            "seed": self._seed,
            "shuffle": self._shuffle,
        }

    def _set_batch_sizes(self, sizes: Mapping[str, int]) -> None:
        """Give these members other batch sizes from the next step on. All members must make this call."""
        self._batch_sizes = {member: integer("a batch size", sizes[member], 1) for member in sorted(sizes)}

    def _begin_step(self, members: Sequence[str], me: str) -> None:
        """Deal the batches. A step that begins again without having ended is dealt from the same position."""
        sizes = {member: self._batch_sizes.get(member, self._batch_size) for member in members}
        self._step = _Step(me, sizes, *self._cursor.deal(sizes))

    def _end_step(self, contributors: Sequence[str]) -> None:
        """Move on, but keep for the next step the batches of all who are not among `contributors`."""
        step = self._current_step()
        lost = [span for member, spans in step.dealt.items() if member not in contributors for span in spans]
        self._cursor = replace(step.after, unused=tuple(sorted([*lost, *step.after.unused])))
        self._step = None

    def _forecast(self) -> Iterator[list[int]]:
        """This step's batch, then those that follow if the members stay and all contribute."""
        step = self._current_step()
        dealt, cursor = step.dealt, step.after
        while True:
            yield self._indices(dealt[step.me]).tolist()
            dealt, cursor = cursor.deal(step.sizes)

    def _current_step(self, advice: str = "") -> _Step:
        if self._step is None:
            raise RuntimeError(
                "A Sampler has a batch only inside a step. Put it in the state of group.steps(...), "
                f"and take the batch in the loop's body. {advice}".rstrip()
            )
        return self._step

    def _indices(self, spans: list[Span]) -> Array:
        pieces = []
        for start, stop in spans:
            while start < stop:
                number, offset = divmod(start, self._length)
                count = min(stop - start, self._length - offset)
                piece = np.arange(offset, offset + count, dtype=np.int64)
                if self._shuffle:
                    piece = permute(piece, self._length, f"{self._seed:x} {number:x}".encode())
                pieces.append(piece)
                start += count
        return np.concatenate(pieces)


class _Batches:
    """Not a generator, which would fall silent for good after its first error."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._served: _Step | None = None

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> list[int]:
        step = self._sampler._current_step(_PREFETCH)
        if step is self._served:
            raise RuntimeError(f"A Sampler has one batch per step, and a second was asked for. {_PREFETCH}")
        self._served = step
        indices: list[int] = self._sampler.batch().tolist()
        return indices
