"""Choosing among the splits and the sizes of a micro-batch, and saying why. There is no I/O here.

The first member runs this, and tells the others, as floating-point sums may differ between machines.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ringlet._errors import RingletError
from ringlet._pipeline.planning.estimate import Cost, Machine, Size, Work
from ringlet._pipeline.planning.pace import LEAST_GAIN
from ringlet._pipeline.planning.plan import Assignment, Plan, size_in_words
from ringlet._pipeline.planning.splits import Links, Splits
from ringlet._text import printable
from ringlet._wording import setting

# Estimates are rough. By this factor data parallelism must beat one machine, and a pipeline must beat that.
TOLERANCE = 1.03
# A pipeline that was asked for uses more machines within this factor and these seconds.
ASKED_TOLERANCE, ASKED_TOLERANCE_SECONDS = 1.08, 0.25
# What 4 bits leave of 16, and how many times faster they must be to be suggested.
PACKED_SHARE, PACKED_GAIN = 0.26, 1.5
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
        self._machines, self._links = machines, links
        capacities = work.tokens.capacities if work.tokens else (0,)
        self._splits = [Splits(work, machines, links, capacity) for capacity in capacities]

    def choose(self, split: str, *, running: bool = False) -> Plan:
        """Raises `DoesNotFit`, saying how much memory is missing."""
        plan, work = self._choose(split, running), self._work
        if work.packable and any(stage.streamed or stage.recompute for stage in plan.stages):
            packed = dataclasses.replace(work, units=[_packed(unit) for unit in work.units], packable=False)
            gain = plan.seconds / Planner(packed, self._machines, self._links)._choose(split, running).seconds
            if gain >= PACKED_GAIN:
                advice = f"With {setting('quantize', 'nf4')}, which is lossy, it may be {gain:.1f}x as fast."
                return replace(plan, reason=f"{plan.reason} {advice}")
        return plan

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

    def _choose(self, split: str, running: bool) -> Plan:
        count, data = len(self._members), self._data_parallel(self._members)
        short = [stage for stage in data.stages if stage.memory > stage.limit]
        able = set(self._members) - {stage.member for stage in short}
        # Once the job runs, a small newcomer must not stop it.
        if (count == 1 and short) or (split == "data" and short and not (running and able)):
            advice = "Add a machine, or use" if count == 1 else f"Use {setting('split', 'pipeline')}, or"
            raise DoesNotFit(f"The whole model does not fit. {_shortage(short)} {advice} {_SMALLER}")
        if count == 1:
            return replace(data, split="pipeline" if split == "pipeline" else "data", reason=_ALONE)
        if split == "data":
            return replace(self._data_parallel(able), reason="Data parallel, as asked.")
        if split == "pipeline":
            enough = ASKED_TOLERANCE * min(each.seconds for each in self._pipelines) + ASKED_TOLERANCE_SECONDS
            good = [plan for plan in self._pipelines if plan.seconds <= enough]
            return _explained(min(good, key=lambda plan: (-len(plan.working), _weighed(plan))), "as asked")
        gradients = size_in_words(sum(unit.trained_bytes for unit in self._work.units))
        link = f"{gradients} of gradients at {self._splits[0].slowest_link() / 1e6:,.0f} Mbit/s"
        candidates = {
            "on one machine": [self._data_parallel([member]) for member in self._members if member in able],
            f"in data parallelism, with {link}": [self._data_parallel(able)] if len(able) > 1 else [],
            "in a pipeline": [plan for plan in self._pipelines if len(plan.working) > 1],
        }
        ways = {words: min(plans, key=_weighed) for words, plans in candidates.items() if plans}
        _, plan = min(enumerate(ways.values()), key=lambda each: each[1].seconds * TOLERANCE ** each[0])
        others = " and ".join(f"{way.seconds:.2g} s {words}" for words, way in ways.items() if way != plan)
        whys = [f"a step takes about {plan.seconds:.2g} s, against {others}"] * bool(others)
        for stage in short[:1]:
            needs, limit = size_in_words(stage.memory), size_in_words(stage.limit)
            whys.insert(0, f"the whole model needs {needs} on {stage.name}, which may use {limit}")
        return _explained(plan, f"as {', and '.join(whys)}")

    def _data_parallel(self, members: Collection[str]) -> Plan:
        plans = (splits.data_parallel(members) for splits in self._splits)
        return min(plans, key=lambda plan: (_missing(plan.stages), _weighed(plan)))

    @functools.cached_property
    def _pipelines(self) -> list[Plan]:
        if not (plans := [plan for splits in self._splits for plan in splits.pipelines()]):
            short = min(self._splits[0].shortages(), key=_missing)
            raise DoesNotFit(
                f"The model does not fit these {len(self._members)} machines. {_shortage(short)} "
                f"Add a machine, or use {_SMALLER}"
            )
        return plans


_ALONE = "One machine holds the whole model."
_SMALLER = "LoRA, shorter sequences or a smaller model."


def _explained(plan: Plan, why: str) -> Plan:
    used, spare = len(plan.working), [stage.name for stage in plan.stages if not stage.units]
    what = "Data parallel" if used > 1 else f"{plan.working[0].name} holds the whole model"
    what = what if plan.split == "data" else f"A pipeline of {used} stage{'s' * (used > 1)}"
    without = f" It is better without {', '.join(spare)}, which stand{'s' * (len(spare) == 1)} by."
    return replace(plan, reason=f"{what}, {why}.{without * bool(spare)}")


def _packed(unit: Size) -> Size:
    saved = int((1 - PACKED_SHARE) * unit.streamable_bytes) * (not unit.role)
    resident, streamable = unit.resident_bytes - saved, unit.streamable_bytes - saved
    return dataclasses.replace(unit, resident_bytes=resident, streamable_bytes=streamable)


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
