"""Broadcast: a barrier, then a chain along the ring that forwards each segment as it arrives.

The barrier is the proof that RESULT may be written. The root's segments follow its part of the barrier
without waiting for the end of it.

The root keeps a copy of a small input, for a member that must fetch the result. For a large one a second
barrier is cheaper: if any member has finished, all then have the values, and the result to repair is empty.

Cost: the barrier's hops and n-1 more, with the input sent and received once by each member.
"""

import operator
from collections.abc import Sequence

from ringlet._collectives.barrier import meet
from ringlet._collectives.calls import Layout, check_targets, describe, specs_of
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.errors import Missing
from ringlet._collectives.leaves import scatter
from ringlet._collectives.operation import Operation
from ringlet._collectives.plan import INBOUND, INPUT, RESULT, Builder, segments
from ringlet._dtypes import Array

CONFIRM_FROM = 1 << 20


def chain(plan: Builder, nbytes: int, root: int, root_keeps: bool = True) -> None:
    place = plan.place
    successor, predecessor = place.neighbour(1), place.neighbour(-1)
    meet(plan)
    for start, stop in segments(nbytes, place.segment) if nbytes else ():
        if place.rank != root:
            plan.receive(predecessor, RESULT + start, stop - start)
        elif root_keeps:
            plan.copy(INBOUND, RESULT + start, INPUT + start, stop - start)
        if successor != root:
            plan.send(successor, (INPUT if place.rank == root else RESULT) + start, stop - start)


def confirmed_chain(plan: Builder, nbytes: int, root: int, root_keeps: bool) -> None:
    chain(plan, nbytes, root, root_keeps)
    meet(plan)


class Broadcast(Operation):
    """`deliver` fills `targets`, or raises `Missing` if the root went before any member had finished."""

    def __init__(self, sources: Sequence[Array], targets: Sequence[Array], layout: Layout, root: int) -> None:
        try:
            root = operator.index(root)
        except TypeError:
            raise TypeError(f"root must be a rank, not {type(root).__name__}") from None
        if root < 0:
            raise ValueError(f"root must be a rank, not {root}")
        super().__init__(describe("broadcast", layout, specs_of(sources), root=root))
        check_targets(self._call, sources, targets)
        self._sources = sources
        self._targets = targets
        self._root_rank = root
        self._root = ""
        self._is_root = False
        self._in_place = sources is targets or all(map(operator.is_, sources, targets))
        self._values: memoryview | None = None

    def begin(self, members: Sequence[str]) -> None:
        if self._root_rank >= len(members):
            raise ValueError(f"root must be a rank from 0 to {len(members) - 1}, not {self._root_rank}")
        self._root = members[self._root_rank]

    def run(self, comm: Communicator) -> int:
        if self._root not in comm.members:
            return comm.run(comm.plan(meet))
        root = comm.members.index(self._root)
        self._is_root = root == comm.rank
        if self.nbytes < CONFIRM_FROM:
            return comm.run(comm.plan(chain, self.nbytes, root), self._sources)
        plan = comm.plan(confirmed_chain, self.nbytes, root, not self._in_place)
        # Taken first, as a member may have all of the values and still be stopped in the last barrier.
        self._values = comm.workspace.result(plan.result_bytes)
        comm.run(plan, self._sources)
        return 0

    def deliver(self, result: memoryview, contributors: Sequence[str]) -> None:
        if self._root not in contributors:
            raise Missing([self._root])
        if not (self._is_root and self._in_place):
            scatter(result if self._values is None else self._values, self._targets)
