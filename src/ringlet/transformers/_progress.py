"""How far the group has come through its data and its schedule. There is no torch here."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ringlet._training.data.sampler import Sampler, dealer_of

ENDLESS = 1 << 62


class DataProgress:
    """Deals out the positions of one epoch after another. It is equal on all members, between steps.

    A run of `max_steps` has that many steps. A run of epochs has as many as its members need, so its
    schedule follows the data: it counts the steps that the founders, with `planned_batch`, would have made.
    """

    def __init__(self, length: int | None, max_steps: int, epochs: float) -> None:
        self.length, self._max_steps, self._epochs = length, max_steps, epochs
        #: The founders' examples in a step, together. 0 until they have met.
        self.planned_batch = 0
        #: The examples that each member takes in a step.
        self.sizes: dict[str, int] = {}
        self.start_epoch(0)

    def start_epoch(self, epoch: int, position: int = 0) -> None:
        self.epoch, self._limit = epoch, self.length or ENDLESS
        self._position = min(position, self._limit)
        self._unused: list[tuple[int, int]] = []  # Dealt to members who did not finish their step.

    @property
    def used(self) -> int:
        return self._position - sum(stop - start for start, stop in self._unused)

    @property
    def oldest(self) -> int:
        """No position before this will be dealt again in this epoch."""
        return self._unused[0][0] if self._unused else self._position

    @property
    def epoch_over(self) -> bool:
        return self.used >= self._limit

    def epochs_done(self) -> float:
        if self.epoch_over:
            return self.epoch + 1.0
        # Like Trainer, take a stream of unknown length to last the whole run.
        length = self.length or max(self._max_steps * self.planned_batch, self.used + 1)
        return self.epoch + self.used / length

    def planned_steps(self) -> int:
        """The length of the schedule."""
        return self._max_steps if self._max_steps > 0 else math.ceil(self._epochs * self._epoch_steps())

    def planned_epochs(self) -> int:
        return math.ceil(self.planned_steps() / self._epoch_steps())

    def schedule_step(self, steps_made: int) -> int:
        if self._max_steps > 0:
            return steps_made
        within = self._epoch_steps() if self.epoch_over else self.used // self.planned_batch
        return self.epoch * self._epoch_steps() + within

    def steps_left(self, steps_made: int) -> int:
        """If the members stay as they are."""
        if self._max_steps > 0 or self.schedule_step(steps_made) >= self.planned_steps():
            return max(self.planned_steps() - self.schedule_step(steps_made), 0)
        assert self.length
        batch, (whole_epochs, rest) = sum(self.sizes.values()), self._goal()
        left = math.ceil((self._end() - self.used) / batch)
        if self.epoch < whole_epochs:
            left += (whole_epochs - self.epoch - 1) * math.ceil(self.length / batch) + math.ceil(rest / batch)
        return left

    def deal(self, sampler: Sampler, members: Sequence[str], me: str) -> tuple[bool, int]:
        """Begin a step of `sampler`. Returns whether `me` has a batch, and where the dealt positions end.

        An epoch's last step is short. Members fill up in rank order, so the last may have little or nothing.
        """
        left, sizes = self._end() - self.used, {}
        for member in members:
            if size := min(self.sizes[member], left):
                sizes[member], left = size, left - size
        sampler.load_state_dict({"position": self._position, "unused": self._unused, "batch_sizes": sizes})
        dealer_of(sampler).begin_step(list(sizes), me)
        return me in sizes, max(self._position, self.used + sum(sizes.values()))

    def advance(self, sampler: Sampler, contributors: Sequence[str]) -> None:
        """End the step. The batches of all who did not contribute are dealt first in the next."""
        dealer_of(sampler).end_step(contributors)
        cursor = sampler.state_dict()
        self._position, self._unused = cursor["position"], cursor["unused"]

    def limit_epoch(self, length: int) -> None:
        """A stream has turned out to end here."""
        self._limit = limit = min(self._limit, length)
        self._position = min(self._position, limit)
        self._unused = [(start, min(stop, limit)) for start, stop in self._unused if start < limit]

    def end_epoch(self) -> None:
        """Skip the rest of it."""
        self._limit, self._unused = self._position, []

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON."""
        return {
            "length": self.length,
            "planned_batch": self.planned_batch,
            "sizes": dict(self.sizes),
            "epoch": self.epoch,
            "limit": self._limit,
            "position": self._position,
            "unused": [list(span) for span in self._unused],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.planned_batch, self.sizes = state["planned_batch"], dict(state["sizes"])
        self.epoch, self._limit, self._position = state["epoch"], state["limit"], state["position"]
        self._unused = [(start, stop) for start, stop in state["unused"]]

    def _epoch_steps(self) -> int:
        return math.ceil((self.length or ENDLESS) / self.planned_batch)

    def _goal(self) -> tuple[int, int]:
        """Of a run of epochs: the whole ones, and the examples that it takes from the one after them."""
        whole_epochs, steps = divmod(self.planned_steps(), self._epoch_steps())
        return whole_epochs, steps * self.planned_batch

    def _end(self) -> int:
        """The examples that this epoch is to use."""
        if self._max_steps <= 0 and self.epoch == self._goal()[0]:
            return min(self._limit, self._goal()[1])
        return self._limit
