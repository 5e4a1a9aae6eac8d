"""Reduce: a chain along the ring that ends at the root, and adds to each segment as it passes.

Cost: n-1 hops and a barrier. Each member but the root sends the input once: half of an all-reduce's bytes.
"""

from collections.abc import Sequence
from itertools import cycle

from ringlet._collectives.barrier import meet
from ringlet._collectives.calls import arrange, describe, specs_of
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.forms import Reduction
from ringlet._collectives.leaves import scatter
from ringlet._collectives.personal import PersonalOperation
from ringlet._collectives.plan import INBOUND, INPUT, Builder, extra, segments
from ringlet._collectives.ring import ring_merges
from ringlet._dtypes import Array


def reduce_along(plan: Builder, form: Reduction, root: int) -> None:
    """The root's result goes to the first extra buffer."""
    place = plan.place
    successor, predecessor = place.neighbour(1), place.neighbour(-1)
    before = (place.position - place.order.index(root) - 1) % place.size
    landing, *partials = (plan.slot(place.segment) for _ in range(1 + place.window))
    merges = ring_merges(plan)
    if place.size == 1:
        plan.copy(INBOUND, extra(0), INPUT, form.units)
    for (start, stop), partial in zip(segments(form.units, place.segment), cycle(partials)):
        if before:
            out = extra(0) + start if place.rank == root else partial
            plan.receive(predecessor, landing, stop - start)
            form.fold(plan, start, stop, out, landing, merges[before - 1])
        if place.rank != root:
            plan.send(successor, partial if before else INPUT + start, stop - start)
    meet(plan)


class Reduce(PersonalOperation):
    """`deliver` fills `target`, which only the root has, or raises `Missing` if the members have changed."""

    def __init__(self, source: Array, target: Array | None, op: str, root: int, size: int) -> None:
        specs = specs_of([source])
        super().__init__(describe("reduce", ("",), specs, op=op, root=root), size)
        self.summands = (source,)
        self._form, self._target, self._root = arrange(specs, op)[0], target, root

    def _trade(self, comm: Communicator, blocks: Sequence[int]) -> None:
        root = blocks.index(self._root)
        self._reduced = comm.workspace.personal(self.nbytes if comm.rank == root else 0)
        comm.run(comm.plan(reduce_along, self._form, root), self.summands, (self._reduced,))

    def _output(self) -> None:
        if self._target is not None:
            scatter(self._reduced, [self._target])
