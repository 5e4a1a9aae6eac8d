"""What `compression="auto"` chooses from, and how. There is no I/O here.

Every member runs this on the same figures, and so changes its method in the same step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ringlet._collectives.compression import Compression
from ringlet._training.averaging import outer
from ringlet._training.averaging.loss_costs import COSTS
from ringlet._training.averaging.settings import FOR_ADAM

AUTO = "auto"

# A transfer is hidden if all but this share of a step passes within that share of the work beside it.
EXPOSED, USABLE = 0.05, 0.75
# A milder method than the present one must hide its transfer on a link that is this many times slower.
MARGIN = 1.3
# The link is measured once the steps have spoken against the method for this many seconds. Each time, the
# wait doubles. A small transfer says little about a link, so it is also measured after the longest wait.
LEAST_WAIT, LONGEST_WAIT = 2.0, 30.0


@dataclass(frozen=True)
class Rung:
    sends: str
    cost: str
    compression: Compression | None = None
    #: For each value that the method is given.
    bits: float = 64
    #: The steps of a streamed round, each of which sends one fragment. 1 for no rounds.
    steps: int = 1
    #: As in DiLoCo's `Settings`.
    most_gain: float = 1.0


# The mildest comes first.
_FREE, _NOISE = "costs nothing in loss", "had no measurable cost in loss in ringlet's benchmark"
_COSTS = "cost about {}% in loss in ringlet's benchmark"
_ROUNDS = "weight changes in streamed rounds of {} steps, {}"
_SPARSE, _SPARSE_COSTS = _ROUNDS.format(3, "the largest 5%"), _COSTS + " on two machines, and {}% on four"
LADDER = (
    Rung("whole gradients", _FREE),
    Rung("gradients as int8", _NOISE, Compression("int8"), 8.125),
    Rung(_ROUNDS.format(3, "as int8"), _COSTS.format(COSTS["streamed+int8"]), Compression("int8"), 8.125, 3),
    Rung(_SPARSE, _SPARSE_COSTS.format(2, 7), Compression("sparse", feedback=0.9), 0.53, 3),
)
_FOR_ADAM = Rung(_SPARSE, _SPARSE_COSTS.format(1, 4), FOR_ADAM.compression, 0.53, 3, FOR_ADAM.most_gain)
LADDER_FOR_ADAM = (*LADDER[:-1], _FOR_ADAM)
WITHOUT_ROUNDS = tuple(rung for rung in LADDER if rung.steps == 1)
ACTIVATIONS = (
    Rung("whole activations", _FREE),
    Rung("activations as bf16", _NOISE, Compression("bf16"), 16),
    Rung("activations as int8", _NOISE, Compression("int8"), 8.4),
)


class Traffic(NamedTuple):
    """What a step has to exchange."""

    #: The values of each array, and their mean size uncompressed.
    sizes: tuple[int, ...]
    bits: float
    members: int


class Timing(NamedTuple):
    """In seconds, on the slowest member."""

    #: A step without its waits, and the parts of it beside which gradients and fragments travel.
    step: float
    beside_gradients: float
    beside_fragments: float
    #: For a byte that a member sends.
    byte: float


def choose(ladder: Sequence[Rung], traffic: Traffic, timing: Timing, present: int | None = None) -> int:
    """The place of the mildest rung that hides its transfer, or else of the last."""
    for place, rung in enumerate(ladder):
        milder = present is not None and place < present
        if hides(rung, traffic, timing._replace(byte=timing.byte * MARGIN) if milder else timing):
            return place
    return len(ladder) - 1


def hides(rung: Rung, traffic: Traffic, timing: Timing) -> bool:
    members = traffic.members
    # A ring sends each value twice, in parts. A member's sparse picks go to every other member.
    copies = members - 1 if rung.compression and rung.compression.ratio else 2 * (members - 1) / members
    each = timing.byte * copies * min(rung.bits, traffic.bits) / 8
    beside = USABLE * (timing.beside_gradients if rung.steps == 1 else timing.beside_fragments)
    exposed = sum(max(values * each - beside, 0.0) for values in _fragments(traffic.sizes, rung.steps))
    return exposed <= EXPOSED * timing.step * rung.steps


@lru_cache(16)
def _fragments(sizes: tuple[int, ...], count: int) -> list[int]:
    return [sum(sizes[index] for index in fragment) for fragment in outer.split(sizes, count)]


class Patience:
    """Says when to measure the link again, which holds up training for a moment."""

    def __init__(self) -> None:
        self._wait, self._doubted, self._passed = LEAST_WAIT, 0.0, 0.0

    def runs_out(self, seconds: float, *, doubt: bool, sure: bool) -> bool:
        """Count a step. It may give `doubt` of the method, or make `sure` that the mildest will do."""
        self._doubted, self._passed = self._doubted + seconds if doubt else 0.0, self._passed + seconds
        if self._doubted >= self._wait:
            self._wait = min(2 * self._wait, LONGEST_WAIT)
        elif self._passed < LONGEST_WAIT:
            return False
        elif not doubt:
            self._wait = LEAST_WAIT
        self._doubted = self._passed = 0.0
        return not sure
