"""All-to-all: in step k a member sends to the one k places ahead, and receives from the one k behind.

Uneven blocks begin with a round in which members share what they will send and what they expect. All then see
the same disagreement, if there is one, and nobody waits for bytes that will not come.

Cost: n-1 steps that do not wait for each other, and a barrier. Each block crosses the network once, and every
pair of members needs a link.
"""

from collections.abc import Sequence
from itertools import accumulate, zip_longest

import numpy as np

from ringlet._collectives.barrier import meet, share
from ringlet._collectives.calls import Layout, describe, specs_of
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.leaves import scatter
from ringlet._collectives.personal import PersonalOperation, split
from ringlet._collectives.plan import INBOUND, INPUT, Builder, extra, segments
from ringlet._dtypes import Array
from ringlet._errors import MismatchError

Sizes = tuple[tuple[int, ...], ...]

_NOTHING = np.empty(0, np.uint8)


def pairwise(plan: Builder, sending: Sizes, receiving: Sizes) -> None:
    """Both give the lengths of each rank's pieces. Those sent lie end to end in INPUT; each one received has
    an extra buffer to itself."""
    place = plan.place
    sources = list(accumulate((sum(pieces) for pieces in sending), initial=INPUT))
    outs = list(accumulate((len(pieces) for pieces in receiving), initial=0))

    def records(pieces: Sequence[int]) -> list[tuple[int, int, int]]:
        return [(i, start, stop) for i, n in enumerate(pieces) for start, stop in segments(n, place.segment)]

    source = sources[place.rank]
    for piece, nbytes in enumerate(receiving[place.rank]):
        plan.copy(INBOUND, extra(outs[place.rank] + piece), source, nbytes)
        source += nbytes
    for distance in range(1, place.size):
        ahead, behind = place.neighbour(distance), place.neighbour(-distance)
        source = sources[ahead]
        for sent, received in zip_longest(records(sending[ahead]), records(receiving[behind])):
            if sent:
                _, start, stop = sent
                plan.send(ahead, source, stop - start)
                source += stop - start
            if received:
                piece, start, stop = received
                plan.receive(behind, extra(outs[behind] + piece) + start, stop - start)
    meet(plan)


class AllToAll(PersonalOperation):
    """`deliver` returns new arrays whose rth part came from rank r, or raises `Missing`."""

    def __init__(self, sources: Sequence[Array], layout: Layout, size: int) -> None:
        call = describe("all_to_all", layout, specs_of(sources))
        super().__init__(call, size)
        self._blocks = split(call, sources, size)
        self._outputs = [np.empty(source.shape, source.dtype) for source in sources]

    def _trade(self, comm: Communicator, blocks: Sequence[int]) -> None:
        leaves = [leaf for leaf, output in enumerate(self._outputs) if output.nbytes]
        rows = [self._outputs[leaf].reshape(-1).view(np.uint8).reshape(comm.size, -1) for leaf in leaves]
        sizes = (tuple(row.shape[1] for row in rows),) * comm.size
        inputs = [self._blocks[block][leaf] for block in blocks for leaf in leaves]
        extras = tuple(row[block].data for block in blocks for row in rows)
        comm.run(comm.plan(pairwise, sizes, sizes), inputs, extras)

    def _output(self) -> list[Array]:
        return self._outputs


class AllToAllBytes(PersonalOperation):
    """`deliver` fills a target from each rank. It raises `Missing`, or `MismatchError` if sizes disagree."""

    def __init__(self, blocks: Sequence[Array], targets: Sequence[Array]) -> None:
        if any(block.dtype != np.uint8 for block in blocks):
            raise TypeError("the blocks of an uneven all_to_all must be arrays of uint8")
        if len(targets) != len(blocks):
            raise ValueError("an uneven all_to_all needs a block and a target for each rank")
        super().__init__(describe("all_to_all", (), (), uneven=True), len(blocks))
        self.nbytes = sum([block.size for block in blocks])
        self._blocks, self._targets = blocks, targets
        self._disagreement = ""

    def _trade(self, comm: Communicator, blocks: Sequence[int]) -> None:
        inputs = [self._blocks[block] for block in blocks]
        targets = [self._targets[block] for block in blocks]
        sending, receiving = [array.nbytes for array in inputs], [array.nbytes for array in targets]
        sizes = share(comm, np.array([sending, receiving], np.int64))
        sent, expected = sizes[:, 0], sizes[:, 1].T
        if sent.tobytes() != expected.tobytes():
            sender, receiver = np.argwhere(sent != expected)[0]
            self._disagreement = (
                f"all_to_all: rank {blocks[sender]} sends {sent[sender, receiver]} bytes to rank "
                f"{blocks[receiver]}, which expects {expected[sender, receiver]}. The split sizes must agree."
            )
            comm.run(comm.plan(meet))
            return
        # This member's own block goes straight to its target, unless that could spoil it on the way.
        self._own = inputs[comm.rank], targets[comm.rank]
        if self._own[0].flags.c_contiguous and not np.may_share_memory(*self._own):
            inputs[comm.rank] = targets[comm.rank] = _NOTHING
            sending[comm.rank] = receiving[comm.rank] = 0
        else:
            self._own = _NOTHING, _NOTHING
        ends = list(accumulate(receiving))
        received = comm.workspace.personal(ends[-1])
        self._received = received, targets
        parts = tuple([received[end - nbytes : end] for nbytes, end in zip(receiving, ends, strict=True)])
        comm.run(comm.plan(pairwise, tuple(zip(sending)), tuple(zip(receiving))), inputs, parts)

    def _output(self) -> None:
        if self._disagreement:
            raise MismatchError(self._disagreement)
        scatter(self._own[0].data, [self._own[1]])
        scatter(*self._received)
