"""Shares a step's work out in proportion to the members' speeds.

A member's speed is its share divided by the time it was busy: the step, less what it spent waiting for the
group. Costs that do not shrink with the share count against a member too, so repeating the rule ends at
equal times.
"""

import heapq
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._group.future import waited
from ringlet._log import log
from ringlet._numbers import integer
from ringlet._participant import Participant, participant_of
from ringlet._training.arguments import check_group
from ringlet._training.averaging.diloco import Rounds
from ringlet._training.data.sampler import Sampler, dealer_of

# The weight of the newest measurement in a member's speed.
SMOOTHING = 0.3
# New shares make a model recompile and a loader drop what it read ahead, so they must save this much time.
LEAST_GAIN = 0.03


def apportion(total: int, speeds: Mapping[str, float]) -> dict[str, int]:
    """The shares of `total`, none empty, with which the last member finishes soonest."""
    spare, together = total - len(speeds), sum(speeds.values())
    shares = {member: max(1, int(spare * speed / together)) for member, speed in speeds.items()}
    finishes = [((shares[member] + 1) / speed, member) for member, speed in speeds.items()]
    heapq.heapify(finishes)
    for _ in range(total - sum(shares.values())):
        member = finishes[0][1]
        shares[member] += 1
        heapq.heapreplace(finishes, ((shares[member] + 1) / speeds[member], member))
    return shares


class Balancer:
    """Gives faster members more of each step of `Group.steps`. Put it in the state, with what it balances.

    With a `sampler`, it divides the group's batch: pass each batch's length as the `weight` of the mean.
    With a `diloco`, it divides the round's local steps, and the outer mean is weighted to match. With both,
    the sampler's batch holds a whole round, and stays a multiple of `diloco.local_steps`.

    The group's total stays the same, and each member keeps at least one example or step. It costs one tiny
    all-gather a step. Shares depend on timing, so a balanced run cannot be repeated exactly.
    """

    def __init__(self, group: Collectives, *, sampler: Sampler | None = None, diloco: Any = None) -> None:
        self._participant = _Shares(check_group(group), sampler, diloco)

    def state_dict(self) -> dict[str, Any]:
        return {"speeds": dict(self._participant.speeds), "shares": dict(self._participant.shares)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises ValueError, and changes nothing, for what `state_dict` did not give."""
        try:
            speeds = {member: float(speed) for member, speed in state["speeds"].items()}
            shares = {member: integer("a share", n, 1) for member, n in state["shares"].items()}
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"This is not the state of a Balancer: {error!r}.") from None
        self._participant.speeds, self._participant.shares = speeds, shares


class _Shares(Participant):
    def __init__(self, group: Collectives, sampler: Sampler | None, diloco: Any) -> None:
        dealer, rounds = None if sampler is None else dealer_of(sampler), participant_of(diloco)
        if not isinstance(rounds, Rounds | None) or (rounds is None and diloco is not None):
            raise TypeError(f"diloco must be a DiLoCo, not {type(diloco).__name__}.")
        self._group, self._dealer, self._rounds = group, dealer, rounds
        self._even_share = rounds.even_share if rounds else dealer.batch_size if dealer else 0
        if not self._even_share:
            raise ValueError("A Balancer needs something to share out: pass sampler=, diloco= or both.")
        if dealer and dealer.batch_size % self._even_share:
            raise ValueError(
                f"The sampler's batch holds a whole round, so its size, {dealer.batch_size}, must be a "
                f"multiple of local_steps, {self._even_share}."
            )
        self.facts = {"share": self._even_share}
        self.speeds: dict[str, float] = {}
        self.shares: dict[str, int] = {}
        self._warm, self._began = False, 0.0

    def begin_step(self, members: Sequence[str], me: str) -> None:
        self._began = _busy_clock()

    def end_step(self, contributors: Sequence[str]) -> None:
        group = self._group
        share = self.shares.get(dispatcher_of(group).node.id, self._even_share)
        # A process's first step is slowed by allocating and compiling, and says nothing.
        speed = share / max(_busy_clock() - self._began, 1e-9) if self._warm else 0.0
        self._warm = True
        measured = group.all_gather(np.array(speed)).tolist()
        members = dispatcher_of(group).runner("a Balancer").members
        self.speeds = {
            member: (1 - SMOOTHING) * self.speeds.get(member, speed) + SMOOTHING * speed
            for member, speed in zip(members, measured, strict=True)
            if speed > 0
        }
        if self.speeds:
            self._share_out()

    def _share_out(self) -> None:
        speeds = self.speeds
        total = self._even_share * len(speeds)
        present = {member: self.shares.get(member, self._even_share) for member in speeds}
        best = apportion(total, speeds)
        before, after = (max(n / speeds[member] for member, n in each.items()) for each in (present, best))
        if sum(present.values()) == total and after > (1 - LEAST_GAIN) * before:
            best = present
        else:
            names = dispatcher_of(self._group).node.name
            log.info("shares: %s", ", ".join(f"{names(member)} {n}" for member, n in best.items()))
        self.shares = best
        if self._rounds:
            self._rounds.shares = dict(best)
        if self._dealer:
            unit = self._dealer.batch_size // self._even_share
            self._dealer.batch_sizes = {member: best[member] * unit for member in sorted(best)}


def _busy_clock() -> float:
    return time.perf_counter() - waited.seconds
