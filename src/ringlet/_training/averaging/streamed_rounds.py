"""DiLoCo's streamed rounds on a schedule that can begin, change and end at any step.

A round has one fragment for each of its steps. A step sends one before its work and applies the mean after
its update, so the link is always busy, and nothing is in flight between two steps.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ringlet._collectives.all_reduce import NEGLIGIBLE_WEIGHT
from ringlet._dtypes import Array
from ringlet._group.collectives import Collectives
from ringlet._training.averaging import outer
from ringlet._training.averaging.diloco import Rounds
from ringlet._training.averaging.ladder import Rung
from ringlet._training.averaging.settings import Settings


class StreamedRounds(Rounds):
    """For `weights` that change in place, and are equal on all members unless `base` is given."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        group: Collectives,
        rung: Rung,
        base: Mapping[str, Any] | None = None,
    ) -> None:
        names = sorted(weights)
        self._leaves = [weights[name] for name in names]
        settings = Settings(fragments=rung.steps, compression=rung.compression, most_gain=rung.most_gain)
        super().__init__(self._leaves, group, settings, rung.steps, *settings)
        self.names, self._same_start = names, True
        if base is not None:
            self.restart(self._like_weights([base[name] for name in names]))
        self.rung = rung
        #: The fragment that goes next.
        self.turn = 0
        self._examples = [0.0] * rung.steps

    @property
    def base(self) -> dict[str, Array]:
        """The outer weights, which are equal on all members."""
        return dict(zip(self.names, self._weights, strict=True))

    def continued_on(self, rung: Rung) -> "StreamedRounds":
        """If `rung` has no rounds, its method is for the last exchange, as that is on the better link."""
        self.receive()
        method = rung if rung.steps > 1 else replace(rung, steps=self.rung.steps)
        weights = dict(zip(self.names, self._leaves, strict=True))
        return StreamedRounds(weights, self._group, method, self.base)

    def count(self, examples: float) -> None:
        """A member's change counts by the examples behind it."""
        self._examples = [so_far + examples for so_far in self._examples]

    def send(self) -> None:
        turn, self.turn = self.turn, (self.turn + 1) % self.rung.steps
        if turn < len(self._fragments):
            self._send(turn, self._leaves, 1, self._examples[turn] + NEGLIGIBLE_WEIGHT)
        self._examples[turn] = 0.0

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def receive(self, spared: int = 0) -> None:
        """Apply the fragments in flight, but for the latest that are `spared`."""
        self._land(self._leaves, spared)

    def finish(self) -> None:
        """Give every member the same weights."""
        self.synchronize(self._leaves)
        self._examples = [0.0] * self.rung.steps

    def resume(self) -> None:
        """After `finish`, go on from the weights as they are now, since a program may have loaded others."""
        self._weights = outer.read(self._leaves)

    def fall_back(self) -> None:
        """Drop what this member has not yet sent. It needs no other member."""
        outer.write(self._leaves, self._weights)
