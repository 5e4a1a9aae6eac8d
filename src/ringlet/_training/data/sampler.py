"""Shares a data set out among members who come and go.

The passes, each in its own order, form one endless stream. A step deals out spans of it: first those that an
earlier step left unused, then fresh ones. The state changes only when a step ends.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ringlet._dtypes import Array
from ringlet._numbers import integer
from ringlet._participant import Participant, participant_of
from ringlet._training.data.permutation import permute

Span = tuple[int, int]

_PREFETCH = (
    "A DataLoader with workers draws batches ahead, before it is known who the members will be: "
    "use num_workers=0, or ringlet.torch.DataLoader."
)


@dataclass(frozen=True)
class _Cursor:
    position: int = 0  # The stream has been used up to here, except for the `unused` spans.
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

    def __init__(self, length: int, batch_size: int, *, seed: int = 0, shuffle: bool = True) -> None:
        self._participant = self._dealer = Dealer(length, batch_size, seed, shuffle)

    def __repr__(self) -> str:
        return "Sampler({length}, {batch_size}, seed={seed}, shuffle={shuffle})".format(**self._dealer.facts)

    @property
    def pass_index(self) -> int:
        """The number of passes over the data that the group has completed."""
        cursor = self._dealer.cursor
        return (cursor.unused[0][0] if cursor.unused else cursor.position) // self._dealer.length

    def batch(self) -> Array:
        """This member's indices for the current step, as int64. Raises RuntimeError outside a step."""
        step = self._dealer.current_step()
        return self._dealer.indices(step.dealt[step.me])

    def __iter__(self) -> Iterator[list[int]]:
        """One batch per step, without end."""
        served = None

        def draw() -> list[int]:
            nonlocal served
            if (step := self._dealer.current_step(_PREFETCH)) is served:
                raise RuntimeError(f"A Sampler has one batch per step; a second was asked for. {_PREFETCH}")
            served = step
            return list(self.batch().tolist())

        return iter(draw, None)  # A generator would end for good at its first error.

    def state_dict(self) -> dict[str, Any]:
        """The position at the start of the current step."""
        cursor, sizes = self._dealer.cursor, self._dealer.batch_sizes
        return {"position": cursor.position, "unused": list(cursor.unused), "batch_sizes": dict(sizes)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a position that `state_dict` gave. For anything else, stay put and raise ValueError."""
        try:
            position = integer("position", state["position"], 0)
            unused = tuple((operator.index(start), operator.index(stop)) for start, stop in state["unused"])
            sizes = {member: integer("a batch size", n, 1) for member, n in state["batch_sizes"].items()}
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"This is not the state of a Sampler: {error!r}.") from None
        edges = [0, *(edge for span in unused for edge in span), position]
        if edges != sorted(edges):
            raise ValueError("This is not the state of a Sampler: its unused spans are out of order.")
        self._dealer.cursor, self._dealer.batch_sizes = _Cursor(position, unused), sizes
        self._dealer.step = None


class Dealer(Participant):
    """Owns a Sampler's position, and deals out each step's batches."""

    def __init__(self, length: int, batch_size: int, seed: int, shuffle: bool) -> None:
        self.length, self.batch_size = integer("length", length, 1), integer("batch_size", batch_size, 1)
        self._seed, self._shuffle = integer("seed", seed), bool(shuffle)
        self.facts = {"length": self.length, "batch_size": self.batch_size}
        self.facts |= {"seed": self._seed, "shuffle": self._shuffle}
        self.cursor = _Cursor()
        self.batch_sizes: dict[str, int] = {}  # Those that a Balancer has set, equal on all members.
        self.step: _Step | None = None
        self.data_samples: list[Callable[[], dict[str, bytes]]] = []  # Each DataLoader adds one.

    def begin_step(self, members: Sequence[str], me: str) -> None:
        """Deal the batches. A step that begins again without having ended is dealt from the same position."""
        sizes = {member: self.batch_sizes.get(member, self.batch_size) for member in members}
        self.step = _Step(me, sizes, *self.cursor.deal(sizes))

    def end_step(self, contributors: Sequence[str]) -> None:
        """Move on, but keep for the next step the batches of all who are not among `contributors`."""
        step = self.current_step()
        lost = [span for member, spans in step.dealt.items() if member not in contributors for span in spans]
        self.cursor = replace(step.after, unused=tuple(sorted([*lost, *step.after.unused])))
        self.step = None

    def samples(self) -> dict[str, dict[str, bytes]]:
        taken = enumerate(sample() for sample in self.data_samples)
        return {
            "the data": {f"{index}{name}": data for index, fields in taken for name, data in fields.items()}
        }

    def forecast(self) -> Iterator[list[int]]:
        """This step's batch, then those that follow if the members stay and all contribute."""
        step = self.current_step()
        dealt, cursor = step.dealt, step.after
        while True:
            yield self.indices(dealt[step.me]).tolist()
            dealt, cursor = cursor.deal(step.sizes)

    def current_step(self, advice: str = "") -> _Step:
        if self.step is None:
            raise RuntimeError(
                "A Sampler has a batch only inside a step. Put it in the state of group.steps(...), "
                f"and take the batch in the loop's body. {advice}".rstrip()
            )
        return self.step

    def indices(self, spans: list[Span]) -> Array:
        pieces = []
        for start, stop in spans:
            while start < stop:
                number, offset = divmod(start, self.length)
                count = min(stop - start, self.length - offset)
                piece = np.arange(offset, offset + count, dtype=np.int64)
                if self._shuffle:
                    piece = permute(piece, self.length, f"{self._seed:x} {number:x}".encode())
                pieces.append(piece)
                start += count
        return np.concatenate(pieces)


def dealer_of(sampler: object) -> Dealer:
    if not isinstance(dealer := participant_of(sampler), Dealer):
        raise TypeError(f"sampler must be a ringlet.Sampler, not {type(sampler).__name__}.")
    return dealer
