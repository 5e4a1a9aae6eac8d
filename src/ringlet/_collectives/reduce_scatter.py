"""Reduce-scatter: the first half of the ring, arranged so that each chunk ends at its own rank.

Cost: n-1 hops and a barrier, with (n-1)/n of the input sent and received by each member.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ringlet._collectives.barrier import meet
from ringlet._collectives.calls import Layout, arrange, describe, specs_of
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.forms import Reduction
from ringlet._collectives.personal import PersonalOperation, split
from ringlet._collectives.plan import INBOUND, INPUT, Builder, extra, segments
from ringlet._collectives.ring import ring_merges, windows
from ringlet._dtypes import Array


def reduce_chunks(plan: Builder, chunk: Reduction) -> None:
    """INPUT holds one chunk for each rank. This member's, reduced, goes to the first extra buffer."""
    place = plan.place
    successor, predecessor = place.neighbour(1), place.neighbour(-1)
    landing, *partials = (plan.slot(place.segment) for _ in range(1 + place.window))
    ranges = segments(chunk.units, place.segment)
    merges = ring_merges(plan)
    if place.size == 1:
        plan.copy(INBOUND, extra(0), INPUT, chunk.units)
    for window in windows(len(ranges), place.window):
        for hop, merge in enumerate(merges):
            arriving = replace(chunk, source=INPUT + place.neighbour(-hop - 2) * chunk.units)
            for index, partial in zip(window, partials, strict=False):
                start, stop = ranges[index]
                source = partial if hop else INPUT + predecessor * chunk.units + start
                plan.send(successor, source, stop - start)
                plan.receive(predecessor, landing, stop - start)
                out = partial if hop < place.size - 2 else extra(0) + start
                arriving.fold(plan, start, stop, out, landing, merge)
    meet(plan)


class ReduceScatter(PersonalOperation):
    """`deliver` returns this rank's chunk of each leaf, or raises `Missing` if the members have changed."""

    def __init__(self, sources: Sequence[Array], layout: Layout, op: str, size: int) -> None:
        call = describe("reduce_scatter", layout, specs_of(sources), op=op)
        super().__init__(call, size)
        self.summands = sources
        self._chunks = split(call, sources, size)
        self._form, order = arrange(specs_of(self._chunks[0]), op)
        self._order = order or range(len(sources))
        self._buffer = np.empty(self._form.units, np.uint8)

    def _trade(self, comm: Communicator, blocks: Sequence[int]) -> None:
        inputs = [self._chunks[block][leaf] for block in blocks for leaf in self._order]
        comm.run(comm.plan(reduce_chunks, self._form), inputs, (self._buffer.data,))

    def _output(self) -> list[Array]:
        outputs, start = list(self._chunks[0]), 0
        for leaf in self._order:
            like = outputs[leaf]
            outputs[leaf] = self._buffer[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
            start += like.nbytes
        return outputs
