"""All-reduce: picks the schedule with the fewest hops that does not waste bytes.

A weighted mean first shares the weights, as a round of the same operation, then travels as a running mean.

Cost: see `exchange`, `doubling`, `ring` and `add_in_place`. Weights add one barrier's worth of hops.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import SupportsFloat

import numpy as np

from ringlet._collectives import calls
from ringlet._collectives.barrier import share
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.doubling import doubling
from ringlet._collectives.forms import Reduction
from ringlet._collectives.leaves import scatter
from ringlet._collectives.one_machine import add_in_place, common_memory
from ringlet._collectives.operation import Operation
from ringlet._collectives.plan import Builder
from ringlet._collectives.ring import SETTLE_FROM, ring, settle_ring
from ringlet._collectives.two_hosts import exchange
from ringlet._dtypes import Array
from ringlet._numbers import plain, real

# Up to here, hops cost more than the extra bytes of recursive doubling.
DOUBLING_LIMIT = 32 << 10
# Beyond this, doing the arithmetic on both hosts costs more than the ring's second hop.
EXCHANGE_LIMIT = 1 << 20
# For a member with nothing to add to a mean. It is not 0, since only such members may be left.
NEGLIGIBLE_WEIGHT = 1e-12


def reduce_everywhere(plan: Builder, form: Reduction) -> None:
    """Leave the reduction of all inputs in RESULT."""
    place, nbytes = plan.place, form.units
    if place.size == 2 and nbytes <= EXCHANGE_LIMIT:
        exchange(plan, form)
    elif place.size == 1 or nbytes <= min(DOUBLING_LIMIT, place.segment):
        doubling(plan, form)
    else:
        ring(plan, form)


def check_weight(weight: SupportsFloat, op: str) -> float:
    if op != "mean":
        raise ValueError("weight= applies only to op='mean'")
    weight = plain(weight)
    value = float(weight) if isinstance(weight, int) else real("weight", weight)  # A bool counts here.
    if not 0 <= value < math.inf:
        raise ValueError(f"weight must be finite and not negative, not {value:g}")
    return value


def share_weights(comm: Communicator, weight: float) -> list[float]:
    """Every rank's weight, scaled so that the largest is 1 and no sum of them overflows; or all 0."""
    weights: list[float] = share(comm, np.array(weight, np.float64)).tolist()
    largest = max(weights) or 1.0
    return [weight / largest for weight in weights]


@lru_cache(calls.CACHED_CALLS)
def _prepare(
    layout: calls.Layout, specs: tuple[calls.Spec, ...], op: str, weighted: bool
) -> tuple[calls.Call, Reduction, tuple[int, ...]]:
    call = calls.describe("all_reduce", layout, specs, op=op, weighted=weighted)
    return call, *calls.arrange(specs, op, weighted)


class AllReduce(Operation):
    """`deliver` fills `targets`, or raises ValueError if all weights are 0.

    The result of a weighted mean is empty if the weights add up to zero, and otherwise never is.
    """

    def __init__(
        self,
        sources: Sequence[Array],
        targets: Sequence[Array],
        layout: calls.Layout,
        op: str,
        weight: SupportsFloat | None = None,
    ) -> None:
        call, self._form, order = _prepare(layout, calls.specs_of(sources), op, weight is not None)
        calls.check_targets(call, sources, targets)
        super().__init__(call)
        self._weight = None if weight is None else check_weight(weight, op)
        self.summands = () if self._weight == 0 else sources
        if order:
            sources, targets = [sources[leaf] for leaf in order], [targets[leaf] for leaf in order]
        self.sources, self._targets = sources, targets
        self._values: memoryview | None = None

    def run(self, comm: Communicator) -> int:
        sources, weights, self._values = self.sources, None, None
        if self._weight is not None:
            weights = share_weights(comm, self._weight)
            if not any(weights):
                return 0
            if not self._weight:  # zero times NaN is NaN
                sources = [np.broadcast_to(np.zeros((), source.dtype), source.shape) for source in sources]
            if not self.nbytes:
                comm.workspace.result(1)[0] = 0
                return 1
        if self.nbytes >= SETTLE_FROM:
            settle_ring(comm, self.nbytes)
            # Kept first, as a member may have all of the values and still be stopped in the last barrier.
            if common := common_memory(comm, self.nbytes):
                self._values = common
                return comm.run(comm.plan(add_in_place, self._form), sources, (common,), weights)
        return comm.run(comm.plan(reduce_everywhere, self._form), sources, weights=weights)

    def prepare(self, comm: Communicator) -> Callable[..., int] | None:
        """Once it is delivered: let go of the arrays, and give `Communicator.bind` for others like them.

        None if the plan may yet change in this epoch, as that of a ring does when it is settled.
        """
        self.sources = self.summands = self._targets = ()
        self.signature = self._call.signature
        lasting = self.nbytes < SETTLE_FROM if comm.size < 3 else self.nbytes <= DOUBLING_LIMIT
        return comm.bind(comm.plan(reduce_everywhere, self._form)) if lasting else None

    def deliver(self, result: memoryview, contributors: Sequence[str]) -> None:
        result = self._values or result
        if self._weight is not None and not result:
            raise ValueError(f"{self.call}: every member's weight is 0, so there is no mean")
        scatter(result, self._targets)
