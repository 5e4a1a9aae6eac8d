"""What the leader of an elastic group, its rank 0, does at a step boundary: admit, merge and release.

It asks for a boundary by raising the flag that operations carry, so all members park at the same step.
Nothing here is needed for safety. If the leader dies the next one starts afresh.
"""

import math

from ringlet._membership.actions import Warn
from ringlet._membership.context import Context
from ringlet._membership.membership import Membership
from ringlet._membership.messages import Offer, Status
from ringlet._membership.view import MAX_MEMBERS

# How long to stay parked for another group to park too. It doubles, as their steps may be long.
RIVAL_WAIT = 1.0
MAX_DELAY = 60.0


class Boundary:
    def __init__(self, context: Context, membership: Membership) -> None:
        self._context = context
        self._membership = membership
        self._since: float | None = None
        self._epoch = -1
        # The candidates that are fetching state, each with the time of the offer.
        self._offers: dict[str, float] = {}
        # For a candidate or a rival group: the boundaries wasted on it, and when to try again.
        self._delays: dict[str, tuple[int, float]] = {}
        # The rivals' boundaries, by group and epoch, that the last one here overlapped to no effect.
        self._compared: set[tuple[str, int]] = set()

    def advance(self, schema: str) -> None:
        membership, view = self._membership, self._membership.view
        if view.epoch != self._epoch:
            self._epoch, self._since = view.epoch, None
            self._offers.clear()
        if view.members[0] != self._context.me or membership.leaving:
            membership.pause_wanted = False
            return
        outsiders = {peer: s for peer, s in self._context.statuses.items() if peer not in view.members}
        known = outsiders.keys() | {status.group for status in outsiders.values()}
        self._delays = {key: delay for key, delay in self._delays.items() if key in known}
        candidates = [peer for peer, s in outsiders.items() if s.wants == view.group and self._is_due(peer)]
        # Releasing the group would change the state, and so waste what a candidate has fetched.
        candidates += self._offers.keys() & self._context.dropouts.keys()
        candidates = sorted(candidates)[: MAX_MEMBERS - len(view.members)]
        rivals = [status for status in outsiders.values() if self._is_rival(status, schema)]
        membership.pause_wanted = bool(candidates or membership.skippers) or any(
            map(self._is_worth_a_stop, rivals)
        )
        step = membership.parked
        if membership.frozen or step is None or len(membership.parked_members) < len(view.members):
            return
        if self._since is None:
            self._since = self._context.now
        if self._must_yield(step, rivals):
            membership.yielding = True
            membership.freeze()
            return
        transferring = self._transfer(step, candidates)
        if not (transferring or self._awaits_skippers(self._since) or self._awaits(rivals, self._since)):
            self._release(rivals)

    def link_up(self, peer: str) -> None:
        membership = self._membership
        if peer in self._offers and membership.parked is not None and not membership.frozen:
            self._context.send([peer], Offer(membership.view.group, membership.done, membership.parked))

    def _is_rival(self, status: Status, schema: str) -> bool:
        """Another group of the same job, all of whose members this node reaches."""
        terms = self._membership.terms
        if not status.members or status.group == self._membership.view.group:
            return False
        if not schema or status.schema != schema or status.terms is None or terms.conflict(status.terms):
            return False
        fits = len(status.members) + len(self._membership.view.members) <= MAX_MEMBERS
        return fits and all(map(self._context.liveness.up, status.members))

    def _is_worth_a_stop(self, rival: Status) -> bool:
        waiting = rival.parked is not None and (rival.group, rival.epoch) not in self._compared
        return waiting or self._is_due(rival.group)

    def _must_yield(self, step: int, rivals: list[Status]) -> bool:
        """Both cannot yield: a group's (step, epoch) only grows, so a stale report only understates it.

        The epoch keeps the key growing when a fork changes the group id.
        """
        view = self._membership.view
        key = (step, view.epoch, view.group)
        return any(s.parked is not None and (s.parked, s.epoch, s.group) > key for s in rivals)

    def _awaits(self, rivals: list[Status], since: float) -> bool:
        """Stay parked for a while, until each rival has parked and compared, or has become candidates."""
        waits = [self._delay(rival.group, RIVAL_WAIT) for rival in rivals]
        return self._context.now - since < max(waits, default=0.0)

    def _awaits_skippers(self, since: float) -> bool:
        """They are about to become candidates, and this may be the last step."""
        liveness, statuses = self._context.liveness, self._context.statuses
        absent = self._membership.skippers - self._offers.keys() - self._delays.keys()
        coming = any(statuses[peer].terms if peer in statuses else not liveness.dead(peer) for peer in absent)
        return coming and self._context.now - since < liveness.silence

    def _transfer(self, step: int, candidates: list[str]) -> bool:
        """Offer the state to the candidates, and say whether any is still taking it."""
        membership, context = self._membership, self._context
        for candidate in self._offers.keys() - candidates:
            del self._offers[candidate]
            self._put_off(candidate)
        for candidate in candidates:
            if candidate not in self._offers:
                self._offers[candidate] = context.now
                context.send([candidate], Offer(membership.view.group, membership.done, step))
            elif self._is_ready(candidate):
                self._offers[candidate] = context.now
            elif context.now >= self._deadline(candidate):
                del self._offers[candidate]
                self._put_off(candidate)
                context.actions.append(Warn(f"{context.name(candidate)} stopped taking the group's state"))
        return not all(map(self._is_ready, self._offers))

    def _release(self, rivals: list[Status]) -> None:
        membership = self._membership
        size, min_size = len(membership.view.members) + len(self._offers), membership.terms.min_size
        if size >= min_size:
            # Whoever the next view does not take in is tried again later, not at every step.
            for key in {rival.group for rival in rivals} | self._offers.keys():
                self._put_off(key)
            self._compared = {(rival.group, rival.epoch) for rival in rivals if rival.parked is not None}
            membership.pause_wanted = False
            membership.freeze()

    def _deadline(self, candidate: str) -> float:
        """A candidate at work says so four times in each silence limit, and a dropout may delay that."""
        silence, heard = self._context.liveness.silence, self._membership.loading.get(candidate, -math.inf)
        return max(self._offers[candidate] + silence, heard + 1.5 * silence)

    def _is_ready(self, candidate: str) -> bool:
        membership, claim = self._membership, self._membership.ready.get(candidate)
        if claim is None or claim.done != membership.done or candidate in self._context.dropouts:
            return False
        return set(claim.reach).issuperset(membership.view.members)

    def _is_due(self, key: str) -> bool:
        return self._context.now >= self._delays.get(key, (0, 0.0))[1]

    def _delay(self, key: str, first: float) -> float:
        return min(first * 2.0 ** min(self._delays.get(key, (0, 0.0))[0], 10), MAX_DELAY)

    def _put_off(self, key: str) -> None:
        count = self._delays.get(key, (0, 0.0))[0]
        self._delays[key] = (count + 1, self._context.now + self._delay(key, 1.0))
