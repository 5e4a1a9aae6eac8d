"""Measures the step and the link for `compression="auto"`, and has all members choose alike.

Each step's own transfer shows whether the method still suits. Only a probe changes it, as a transfer also
counts the time to compress, and a lost packet. All its calls are gathers, because the loop takes a step's
first reduction to say whose examples were used.
"""

import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ringlet._dtypes import Array
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._group.future import Future
from ringlet._log import log
from ringlet._training.averaging.ladder import Patience, Rung, Timing, Traffic, choose, hides

RECENT_STEPS = 5
# Less than this takes the time of its round trips, and says nothing about the link's speed.
LEAST_BYTES = 16 << 10
# A probe grows until it takes these seconds and round trips, or has as many bytes as a step or as these.
PROBE_SECONDS, PROBE_ROUND_TRIPS, PROBE_BYTES = 0.05, 8, 8 << 20


class Chooser:
    """For the training thread only. All members make the same calls, but for `note_step`."""

    def __init__(self, group: Collectives) -> None:
        self._group = group
        #: Tells the user of each new choice, in place of a warning.
        self.on_choice: Callable[[str], object] | None = None
        #: The place of the method in its ladder.
        self.place = 0
        self._steps: deque[tuple[float, float, float]] = deque(maxlen=RECENT_STEPS)
        self._patience, self._probed, self._said = Patience(), 0.0, ""
        self._counted = self._moved()
        self._asked: Future[Array] | None = None

    def note_step(self, seconds: float, beside_gradients: float, beside_fragments: float) -> None:
        self._steps.append((seconds, beside_gradients, beside_fragments))

    def forget_steps(self) -> None:
        self._steps.clear()

    def ask(self, *notes: float) -> None:
        """Start to gather what the members have measured, and their `notes`."""
        before, self._counted = self._counted, self._moved()
        seconds, nbytes = (now - then for now, then in zip(self._counted, before, strict=True))
        moved = (seconds / nbytes, seconds) if nbytes >= LEAST_BYTES and seconds > 0 else (0.0, 0.0)
        self._asked = self._group.all_gather_async(np.array([*self._usual_step(), *moved, *notes]))

    def notes(self) -> Array:
        """A row for each member."""
        return self._answers()[:, 5:]

    def decide(self, ladder: Sequence[Rung], traffic: Traffic, *, afresh: bool, mildest: int = 0) -> Rung:
        """After `ask`. Decide `afresh` when there are new members, who know nothing of what came before."""
        step, gradients, fragments, byte, moving = map(float, self._answers()[:, :5].max(axis=0))

        def place(timing: Timing) -> int:
            return max(choose(ladder, traffic, timing, None if afresh else self.place), mildest)

        if afresh:
            self._patience = Patience()
            dispatcher_of(self._group).engine.monitor.give_no_advice()
        else:
            doubt = place(Timing(step, gradients, fragments, byte or self._probed)) != self.place
            sure = not (doubt or self.place) and (byte > 0 or traffic.members == 1)
            if not self._patience.runs_out(max(step, moving), doubt=doubt, sure=sure):
                return ladder[self.place]
        self._probed = self._probe(int(sum(traffic.sizes) * traffic.bits / 8))
        step, gradients, fragments = map(float, self._most(*self._usual_step()))
        timing = Timing(step, gradients, fragments, self._probed)
        self.place, self._counted = place(timing), self._moved()
        self._say(ladder, traffic, timing)
        return ladder[self.place]

    def _answers(self) -> Array:
        assert self._asked is not None
        return self._asked.result()

    def _usual_step(self) -> list[float]:
        return [statistics.median_low(each) for each in zip(*self._steps, strict=True)] or [0.0] * 3

    def _moved(self) -> tuple[float, int]:
        now = dispatcher_of(self._group).engine.stats.snapshot()
        return now.wire_seconds, now.sent_bytes

    def _most(self, *values: float) -> Array:
        most: Array = self._group.all_gather(np.array(values)).max(axis=0)
        return most

    def _probe(self, enough: int) -> float:
        """The seconds for a byte that each member sends while all the others do."""

        def timed(nbytes: int) -> float:
            payload, started = np.zeros(nbytes, np.uint8), time.perf_counter()
            self._group.all_gather(payload)
            return float(self._most(time.perf_counter() - started)[0])

        self._group.barrier()
        if not (others := self._group.size - 1):
            return 0.0
        round_trip = min(timed(1), timed(1))
        wanted = min(PROBE_SECONDS + PROBE_ROUND_TRIPS * round_trip, 1.0)
        nbytes, most = 2 * LEAST_BYTES, min(enough, PROBE_BYTES) // others
        while (seconds := timed(nbytes)) < wanted and nbytes < most:
            nbytes = min(int(nbytes * min(1.5 * wanted / seconds, 16)), most)
        seconds = min(seconds, timed(nbytes))
        return max(seconds - round_trip, seconds / 8) / (nbytes * others)

    def _say(self, ladder: Sequence[Rung], traffic: Traffic, timing: Timing) -> None:
        rung = ladder[self.place]
        choice = f"sends {rung.sends}, which {rung.cost}"
        if not (hidden := hides(rung, traffic, timing)):
            choice += ". Even so, the steps wait for the link"
        if choice == self._said:
            return
        self._said, why = choice, "there is no other member"
        if timing.byte:
            why = f"a step takes {timing.step:.2g} s and the link carries {8e-6 / timing.byte:,.1f} Mbit/s"
        text = f'As {why}, compression "auto" {choice}'
        if self.on_choice:
            self.on_choice(text)
        # Python shows only warnings unless it is told otherwise, and a cost must be seen.
        must_be_seen = (rung.steps > 1 or not hidden) and not self.on_choice
        log.log(logging.WARNING if must_be_seen else logging.INFO, "%s", text)
