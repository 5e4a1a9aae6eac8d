"""Runs all members' plans without a socket, on bytes that say where they came from.

A byte's value is the sorted tuple of the (rank, offset in INPUT) pairs summed into it. Kernels are taken to
work byte by byte. An assertion fails on a deadlock, on a read of something never written, on a write to
RESULT or to common memory without proof that every member has entered, and on a member that finishes without
that proof.
"""

import random
from collections import defaultdict, deque

from ringlet import _kernels
from ringlet._collectives.plan import COPY, INBOUND, INPUT, OUTBOUND, RECEIVE, RESULT, SEND, STAGING, extra


class Member:
    def __init__(self, rank, size, plan, common):
        self.rank = rank
        self.everyone = frozenset(range(size))
        self.lanes = [list(plan.lane(lane)) for lane in (OUTBOUND, INBOUND)]
        self.memory, self.common = {}, common
        # The common memory, as it was when this member finished.
        self.common_at_end = None
        # Who is sure to have entered once so many instructions of a lane are done, however lanes interleave.
        self.proof = [[frozenset([rank])], [frozenset([rank])]]

    def done(self, lane):
        return len(self.proof[lane]) - 1

    def ready(self, lane):
        """The lane's next instruction, if the other lane has got far enough."""
        for step in self.lanes[lane][self.done(lane) :][:1]:
            if step.after <= self.done(1 - lane):
                return step
        return None

    def read(self, operand, nbytes):
        if operand < RESULT:
            return [((self.rank, at - INPUT),) for at in range(operand, operand + nbytes)]
        values = [
            (self.common or self.memory if at >= extra(0) else self.memory).get(at)
            for at in range(operand, operand + nbytes)
        ]
        assert None not in values, "a read of bytes that were never written"
        return values

    def write(self, operand, values, proof):
        places = range(operand, operand + len(values))
        if values and self.common is not None and operand >= extra(0):
            assert proof == self.everyone, "a write to common memory without proof"
            return self.common.update(zip(places, values, strict=True))
        if values and operand < STAGING:
            assert operand >= RESULT, "a write to INPUT"
            assert proof == self.everyone, "a write to RESULT without proof"
            assert self.memory.keys().isdisjoint(places), "an unfinished value was in RESULT"
        self.memory.update(zip(places, values, strict=True))

    def perform(self, lane, step, links):
        proof = self.proof[lane][-1] | self.proof[1 - lane][step.after]
        if step.action == SEND:
            links[self.rank, step.target].append((self.read(step.a, step.amount), proof))
        elif step.action == RECEIVE:
            values, vouched = links[step.target, self.rank].popleft()
            assert len(values) == step.amount, "a record of the wrong length"
            self.write(step.out, values, proof)  # before the record is checked, so it proves nothing yet
            proof |= vouched
        elif step.action == COPY:
            self.write(step.out, self.read(step.a, step.amount), proof)
        else:
            nbytes = _kernels.operand_bytes(step.target, step.amount)[0]
            pairs = zip(self.read(step.a, nbytes), self.read(step.b, nbytes), strict=True)
            self.write(step.out, [tuple(sorted(a + b)) for a, b in pairs], proof)
        self.proof[lane].append(proof)
        if self.common is not None and lane == INBOUND and self.done(lane) == len(self.lanes[lane]):
            self.common_at_end = self.common.copy()


def interpret(plans, *, buffered, seed=0, common=None):
    """Unless `buffered`, a send ends only together with its receive. Returns the members, to `read` from.

    With a dict as `common`, all members have the same first extra buffer.
    """
    members = [Member(rank, len(plans), plan, common) for rank, plan in enumerate(plans)]
    links = defaultdict(deque)

    def advance(member, lane):
        step = member.ready(lane)
        if step is None or (step.action == RECEIVE and not links[step.target, member.rank]):
            return False
        if step.action == SEND and not buffered:
            peer = members[step.target]
            match = peer.ready(INBOUND)
            if match is None or (match.action, match.target) != (RECEIVE, member.rank):
                return False
            member.perform(lane, step, links)
            peer.perform(INBOUND, match, links)
        else:
            member.perform(lane, step, links)
        return True

    # Lanes keep their priority for the whole run, so some get as far ahead as the plan lets them.
    lanes = [(member, lane) for member in members for lane in (OUTBOUND, INBOUND)]
    random.Random(seed).shuffle(lanes)
    while any(advance(member, lane) for member, lane in lanes):
        pass
    assert all(member.done(lane) == len(member.lanes[lane]) for member, lane in lanes), "deadlock"
    assert not any(links.values()), "a record that nobody reads"
    for member in members:
        assert member.proof[INBOUND][-1] == member.everyone, "a member finished without proof"
    return members
