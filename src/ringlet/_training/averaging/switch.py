"""The way from one rung of the ladder to another, for a plain loop and for a pipeline alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ringlet._group.collectives import Collectives
from ringlet._training.averaging.ladder import Rung
from ringlet._training.averaging.streamed_rounds import StreamedRounds


@dataclass
class Switch:
    """Owns the streamed rounds, while there are any. All members make the same calls.

    In rounds each member's optimiser goes its own way, and the same gradients give the same weights only from
    the same moments. So before gradients travel again the moments are averaged, which keeps all histories.
    """

    group: Collectives
    stream: StreamedRounds | None = None
    moments_apart: bool = False

    def take(
        self,
        rung: Rung,
        weights: Mapping[str, Any],
        synchronize: Callable[[], None],
        average_moments: Callable[[], None],
    ) -> None:
        """`weights` are those trained now. `synchronize` makes them equal, by finishing `stream`."""
        if self.stream:
            self.moments_apart = True
            if rung != self.stream.rung:
                self.stream = self.stream.continued_on(rung)
            if rung.steps == 1 or weights.keys() != set(self.stream.names):
                synchronize()
                self.stream = None
        if rung.steps > 1:
            self.stream = self.stream or StreamedRounds(weights, self.group, rung)
        elif self.moments_apart:
            average_moments()
            self.moments_apart = False
