"""All-gather: a barrier, then every member's input goes once round the ring.

The barrier is the proof that RESULT may be written. RESULT holds the inputs end to end, by rank.

Cost: the barrier's hops and n-1 more, with n-1 inputs sent and received by each member.
"""

from collections.abc import Sequence

import numpy as np

from ringlet._collectives.barrier import meet
from ringlet._collectives.calls import Layout, describe, specs_of
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.leaves import scatter
from ringlet._collectives.operation import Operation
from ringlet._collectives.plan import INBOUND, INPUT, RESULT, Builder, segments
from ringlet._collectives.ring import windows
from ringlet._dtypes import Array


def circulate(plan: Builder, nbytes: int) -> None:
    place = plan.place
    successor, predecessor = place.neighbour(1), place.neighbour(-1)
    meet(plan)
    ranges = segments(nbytes, place.segment) if nbytes else []
    for window in windows(len(ranges), place.window):
        for start, stop in (ranges[index] for index in window):
            plan.copy(INBOUND, RESULT + place.rank * nbytes + start, INPUT + start, stop - start)
        for hop in range(place.size - 1):
            source = RESULT + place.neighbour(-hop) * nbytes if hop else INPUT
            out = RESULT + place.neighbour(-hop - 1) * nbytes
            for start, stop in (ranges[index] for index in window):
                plan.send(successor, source + start, stop - start)
                plan.receive(predecessor, out + start, stop - start)


class AllGather(Operation):
    """`deliver` returns a new array for each leaf, with the contributors along a new first axis.

    With `into`, it fills those arrays instead, with each rank's sources in turn.
    """

    def __init__(self, sources: Sequence[Array], layout: Layout, into: Sequence[Array] | None = None) -> None:
        super().__init__(describe("all_gather", layout, specs_of(sources)))
        self._sources, self._into = sources, into

    def run(self, comm: Communicator) -> int:
        return comm.run(comm.plan(circulate, self.nbytes), self._sources)

    def deliver(self, result: memoryview, contributors: Sequence[str]) -> list[Array] | None:
        if self._into is not None:
            scatter(result, self._into)
            return None
        stacks = [np.empty((len(contributors), *source.shape), source.dtype) for source in self._sources]
        scatter(result, [stack[rank, ...] for rank in range(len(contributors)) for stack in stacks])
        return stacks
