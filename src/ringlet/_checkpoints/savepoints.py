"""Keeps the start of a recent step in memory, so that an interrupted run can save a whole step.

There are two kinds. A copy is good whatever happens next. A light savepoint copies plain values and small
arrays, and only watches the large ones, so it is good until the step first writes to one: a failure in the
forward pass, the backward pass or the gradients' exchange loses no whole step. Each has a budget of time.
"""

import contextlib
import math
import time
from typing import NamedTuple

import numpy as np

from ringlet._arrays.adapter import Guard
from ringlet._checkpoints.file import Label
from ringlet._checkpoints.spare_memory import can_spare
from ringlet._state.capture import Capture
from ringlet._state.manifest import Keys
from ringlet._state.savepoint import Savepoint
from ringlet._state.state import State
from ringlet._text import listed, printable

# The part of the time that each kind may take.
LIGHT_SHARE = 0.01
COPY_SHARE = 0.005
# A run has no time to draw on at first, so each kind's first turns are free, up to this many seconds in all.
FREE_TURNS = 128
ALLOWANCE = 0.1
# Until a copy has been timed. It is on the slow side, as the first copy also has to fault its pages in.
_BYTES_PER_SECOND = 5e8
# The most that a light savepoint copies of large arrays that it cannot watch.
_UNWATCHED_BYTES = 16 << 20
_NO_MEMORY = np.empty(0, np.uint8)


class Kept(NamedTuple):
    label: Label
    savepoint: Savepoint


class _Budget:
    def __init__(self, share: float, now: float) -> None:
        self._share, self._paid_until = share, now
        self._free_turns, self._free_seconds = FREE_TURNS, ALLOWANCE
        self.cost = 0.0  # Of the next savepoint, as far as is known.

    @property
    def due(self) -> float:
        is_free = self._free_turns and self.cost <= self._free_seconds
        return -math.inf if is_free else self._paid_until + self.cost / self._share

    def spend(self, seconds: float) -> None:
        if self._free_turns and seconds <= self._free_seconds:
            self._free_turns -= 1
            self._free_seconds -= seconds
        else:
            self._free_turns = 0
            self._paid_until += seconds / self._share
        # One slow turn, such as a collection of garbage, must not be charged a second time as a forecast.
        self.cost = min(seconds, self.cost * 2 or seconds)


class Savepoints:
    """Owns the savepoints and their memory. For the thread that trains.

    Savepoints are charged in CPU time, so that a machine that is busy with other things does not go without.
    """

    def __init__(self) -> None:
        now = time.perf_counter()
        self._copies, self._lights = _Budget(COPY_SHARE, now), _Budget(LIGHT_SHARE, now)
        self._memory = _NO_MEMORY  # It is used again: fresh pages cost more than the copy into them.
        self._copy: Kept | None = None
        self._light: Kept | None = None
        self._guards: dict[Keys, Guard] = {}
        self._copied_bytes = 0
        self._obstacle = "no copy of the state was due yet"
        #: When, by `time.perf_counter`, `take` may next have something to do.
        self.due = 0.0

    def take(self, state: State, label: Label, *, may_copy: bool) -> None:
        """Keep what the budgets allow of `state`. Without `may_copy`, the last copy is still being read."""
        start, worked, budget = time.perf_counter(), time.thread_time(), self._lights
        try:
            savepoint = state.savepoint()
            if (nbytes := savepoint.large_bytes) > self._copied_bytes:
                self._copies.cost = max(self._copies.cost, nbytes / _BYTES_PER_SECOND)
            if may_copy and start >= self._copies.due and self.copy(savepoint, label):
                budget = self._copies
            elif not nbytes:
                savepoint.copy()
                self._light = Kept(label, savepoint)
            else:
                self._watch(savepoint, label)
        except Exception as error:  # A state need only be fit to save when a checkpoint is due.
            self._obstacle = f"the state could not be read ({printable(str(error), 500)})"
        budget.spend(time.thread_time() - worked)
        copy_next = budget is self._copies or self._copies.due > start
        self.due = min(self._lights.due, self._copies.due) if copy_next else self._lights.due

    def copy(self, savepoint: Savepoint, label: Label) -> bool:
        """Make `savepoint` the copy, in the memory of the last one. False if memory is short."""
        self._copy, nbytes = None, savepoint.large_bytes
        spare = can_spare(nbytes, self._memory.nbytes)
        if not spare or nbytes > self._memory.nbytes:
            self._memory = _NO_MEMORY  # First, as there may be no room for both.
            with contextlib.suppress(MemoryError):
                self._memory = np.empty(nbytes if spare else 0, np.uint8)
        if nbytes > self._memory.nbytes:
            self._obstacle = "there is no memory to spare for a copy of the state"
            return False
        savepoint.copy(self._memory)
        self._copy, self._light, self._copied_bytes = Kept(label, savepoint), None, nbytes
        return True

    def last_whole(self, state: State) -> tuple[Kept | None, str]:
        """The latest savepoint that is still good, and why there is none later."""
        obstacle = self._obstacle
        try:
            now = state.capture()
        except Exception:  # In the middle of a step it may hold anything. A copy is still good.
            now = Capture({})
        for kept in filter(None, (self._light, self._copy)):
            if not (changed := kept.savepoint.recover(now)):
                return kept, obstacle
            obstacle = (
                f"{listed(changed)} had changed since step {kept.label.step} began, and {self._obstacle}"
            )
        return None, obstacle

    def forget(self) -> None:
        """The state has been replaced. The next savepoint is taken at once."""
        self._copy = self._light = None
        self.due = 0.0

    def release(self) -> None:
        self.forget()
        self._guards = {}
        self._memory = _NO_MEMORY

    def _watch(self, savepoint: Savepoint, label: Label) -> None:
        """Rely only on a guard that noticed the last step. One that did not may be blind to its writes."""
        earlier, self._guards, proven, unwatched = self._guards, {}, {}, 0
        for leaf, *_ in savepoint.large:
            if guard := leaf.adapter.guard(leaf.array):
                self._guards[leaf.keys] = guard
            before = earlier.get(leaf.keys)
            if guard and (leaf.framework == "jax" or (before and not before(leaf.array))):
                proven[leaf.keys] = guard
            else:
                unwatched += leaf.nbytes
        if unwatched <= _UNWATCHED_BYTES:
            savepoint.watch(proven)
            savepoint.copy()
            self._light = Kept(label, savepoint)
