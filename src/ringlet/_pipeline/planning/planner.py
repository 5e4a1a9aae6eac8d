"""Choosing among the splits and the sizes of a micro-batch, and saying why. There is no I/O here.

The first member runs this, and tells the others, as floating-point sums may differ between machines.
"""

import math
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ringlet._errors import RingletError
from ringlet._pipeline.planning.estimate import Cost, Machine, Work
from ringlet._pipeline.planning.pace import LEAST_GAIN
from ringlet._pipeline.planning.plan import Assignment, Plan, size_in_words
from ringlet._pipeline.planning.splits import Links, Splits
from ringlet._text import printable
from ringlet._wording import setting

# Estimates are rough. Within this factor and these seconds of the fastest plan, data parallelism is
# preferred as a loss costs it nothing, and a pipeline uses more machines as each then needs less memory.
TOLERANCE, TOLERANCE_SECONDS = 1.08, 0.25
# A micro-batch of twice the size takes more memory and more of the caches, so it must gain this factor.
DOUBLING = 1.015
# The cuts move between the same members only to save these seconds of a step.
LEAST_GAIN_SECONDS = 0.05


class DoesNotFit(RingletError):
    pass


class Planner:
    """`links` has the bits a second from one member to another."""

    def __init__(self, work: Work, machines: Sequence[Machine], links: Links) -> None:
        paces = [machine.pace for machine in machines if machine.pace]
        # A pace also shows how real micro-batches compare with the example, which holds for a newcomer.
        usual = math.fsum(paces) / len(paces) if paces else None
        machines = [
            replace(each, pace=each.pace or usual, costs=_filled(each, machines)) for each in machines
        ]
        self._work, self._members = work, [machine.member for machine in machines]
        capacities = work.tokens.capacities if work.tokens else (0,)
        self._splits = [Splits(work, machines, links, capacity) for capacity in capacities]

    def choose(self, split: str, *, running: bool = False) -> Plan:
        """Raises `DoesNotFit`, saying how much memory is missing."""
        count, data = len(self._members), self._data_parallel(self._members)
        short = [stage for stage in data.stages if stage.memory > stage.limit]
        if running and split == "data" and 0 < len(short) < count:  # A small newcomer must not stop the job.
            data, short = self._data_parallel(set(self._members) - {stage.member for stage in short}), []
        if short and (split == "data" or count == 1):
            advice = "Add a machine, or use" if count == 1 else f"Use {setting('split', 'pipeline')}, or"
            raise DoesNotFit(f"The whole model does not fit. {_shortage(short)} {advice} {_SMALLER}")
        if count == 1:
            return replace(data, split="pipeline" if split == "pipeline" else "data", reason=_ALONE)
        if split == "data":
            return replace(data, reason="Data parallel, as asked.")
        pipeline = self._pipeline()
        used, spare = len(pipeline.working), [stage.name for stage in pipeline.stages if not stage.units]
        if split == "pipeline":
            why = "as asked"
        elif short:
            needs, limit = size_in_words(short[0].memory), size_in_words(short[0].limit)
            why = f"as the whole model needs {needs} on {short[0].name}, which may use {limit}"
        else:
            gradients = size_in_words(sum(unit.trained_bytes for unit in self._work.units))
            times = f"about {data.seconds:.2g} s a step, against {pipeline.seconds:.2g} s in a pipeline"
            link = f"{gradients} of gradients at {self._splits[0].slowest_link() / 1e6:,.0f} Mbit/s"
            if data.seconds <= TOLERANCE * pipeline.seconds + TOLERANCE_SECONDS:
                return replace(
                    data,
                    reason=f"Data parallel, as the model fits each machine. With {link} it takes {times}.",
                )
            why = f"as data parallelism, with {link}, would take {times}"
        reason = f"A pipeline of {used} stage{'s' * (used > 1)}, {why}."
        if spare:
            reason += f" It is better without {', '.join(spare)}, which stand{'s' * (len(spare) == 1)} by."
        return replace(pipeline, reason=reason)

    def improve(self, plan: Plan, split: str, steps: int, least_gain: float = LEAST_GAIN) -> Plan | None:
        """A plan for the same members that makes up within `steps` for the pause in which units move."""
        splits = next(each for each in self._splits if each.capacity == plan.capacity)
        better, present = self.choose(split, running=True), splits.seconds_of(plan)
        gain = present - better.seconds
        if gain <= least_gain * present + LEAST_GAIN_SECONDS:
            return None
        taken = [set(stage.units) - set(plan.units_of(stage.member)) for stage in better.stages]
        nbytes = max(sum(self._work.units[unit].state_bytes for unit in units) for units in taken)
        return better if gain * steps > 8 * nbytes / splits.slowest_link() else None

    def _data_parallel(self, members: Collection[str]) -> Plan:
        plans = (splits.data_parallel(members) for splits in self._splits)
        return min(plans, key=lambda plan: (_missing(plan.stages), _weighed(plan)))

    def _pipeline(self) -> Plan:
        if not (plans := [plan for splits in self._splits for plan in splits.pipelines()]):
            short = min(self._splits[0].shortages(), key=_missing)
            raise DoesNotFit(
                f"The model does not fit these {len(self._members)} machines. {_shortage(short)} "
                f"Add a machine, or use {_SMALLER}"
            )
        enough = TOLERANCE * min(plan.seconds for plan in plans) + TOLERANCE_SECONDS
        good = [plan for plan in plans if plan.seconds <= enough]
        return min(good, key=lambda plan: (-len(plan.working), _weighed(plan)))


_ALONE = "One machine holds the whole model."
_SMALLER = "LoRA, shorter sequences or a smaller model."


def _weighed(plan: Plan) -> float:
    return plan.seconds * DOUBLING ** plan.capacity.bit_length()


def _missing(stages: Sequence[Assignment]) -> int:
    return sum(max(stage.memory - stage.limit, 0) for stage in stages)


def _shortage(short: Sequence[Assignment]) -> str:
    missing = size_in_words(_missing(short))
    details = "; ".join(
        f"{printable(stage.name)} would need {size_in_words(stage.memory)} "
        f"and may use {size_in_words(stage.limit)}"
        for stage in short
    )
    return f"{missing} of memory is missing: {details}."


def _filled(machine: Machine, machines: Sequence[Machine]) -> tuple[Cost, ...]:
    """A machine that could not run a unit is taken to be as slow at it as the slowest that could."""
    return tuple(
        cost
        if cost.seconds
        else max((other.costs[unit] for other in (machine, *machines)), key=lambda c: c.seconds)
        for unit, cost in enumerate(machine.costs)
    )
