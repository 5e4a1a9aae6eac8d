"""Barrier: recursive doubling of nothing. A member's last record has passed through every other member.

Other collectives use it for that proof, before they write RESULT or after filling a buffer of their own.

Cost: that of recursive doubling, in headers alone, over the same links.
"""

from collections.abc import Sequence

import numpy as np

from ringlet._collectives.calls import describe
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.doubling import doubling
from ringlet._collectives.forms import Reduction, Section
from ringlet._collectives.operation import Operation
from ringlet._collectives.plan import Builder, extra
from ringlet._dtypes import Array


def meet(plan: Builder) -> None:
    doubling(plan, Reduction((), "sum"))


def share(comm: Communicator, row: Array) -> Array:
    """A round that gives every member's short row, stacked by rank. It leaves RESULT alone."""
    own = np.zeros((comm.size, *row.shape), row.dtype)
    own[comm.rank] = row
    rows = np.empty_like(own)
    comm.run(comm.plan(_overlay, own.nbytes), [own], (rows.data,))
    return rows


def _overlay(plan: Builder, nbytes: int) -> None:
    doubling(plan, Reduction((Section(0, nbytes, np.dtype(np.uint8)),), "bor"), extra(0))


class Barrier(Operation):
    def __init__(self) -> None:
        super().__init__(describe("barrier", (), ()))

    def run(self, comm: Communicator) -> int:
        return comm.run(comm.plan(meet))

    def deliver(self, result: memoryview, contributors: Sequence[str]) -> None:
        pass
