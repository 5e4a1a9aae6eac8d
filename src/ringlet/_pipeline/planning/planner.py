"""Choosing the split, the order of the machines and the cuts. There is no I/O here.

The first member runs this, and tells the others, as floating-point sums may differ between machines.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, permutations

import numpy as np
from msgspec.structs import replace

from ringlet._errors import RingletError
from ringlet._pipeline.planning import estimate
from ringlet._pipeline.planning.estimate import Cost, Machine, Options, Work
from ringlet._pipeline.planning.plan import Assignment, Plan, size_in_words
from ringlet._text import printable

# Estimates are rough. Within this factor and these seconds of the fastest plan, data parallelism is
# preferred as a loss costs it nothing, and a pipeline uses more machines as each then needs less memory.
TOLERANCE, TOLERANCE_SECONDS = 1.08, 0.25
# Streamed rounds hide the sum of the gradients. Their cost in loss is counted as this share of a step.
ROUNDS_COST = 0.2
# Up to this many machines every order is tried.
EXHAUSTIVE = 4
# The cuts move between the same members only to save this share of a step, and these seconds.
LEAST_GAIN, LEAST_GAIN_SECONDS = 0.03, 0.05
# For a link that could not be measured.
ASSUMED_BITS_PER_SECOND = 100e6

Links = Mapping[tuple[str, str], float]


class DoesNotFit(RingletError):
    pass


@dataclass(frozen=True)
class _Chain:
    machines: Sequence[Machine]
    cuts: Sequence[int]
    seconds: float


class Planner:
    """`links` has the bits a second from one member to another."""

    def __init__(self, work: Work, machines: Sequence[Machine], links: Links) -> None:
        paces = [machine.pace for machine in machines if machine.pace]
        # A pace also shows how real micro-batches compare with the example, which holds for a newcomer.
        usual = math.fsum(paces) / len(paces) if paces else None
        self._machines = [
            replace(machine, pace=machine.pace or usual, costs=_filled(machine, machines))
            for machine in machines
        ]
        self._work, self._links, self._end = work, links, len(work.units)
        self._options: dict[tuple[str, int, bool], Options] = {}

    def choose(self, split: str, *, running: bool = False) -> Plan:
        """Raises `DoesNotFit`, saying how much memory is missing."""
        count, data = len(self._machines), self._data_parallel(self._machines)
        short = [stage for stage in data.stages if stage.memory > stage.limit]
        if running and split == "data" and 0 < len(short) < count:  # A small newcomer must not stop the job.
            names = [stage.member for stage in short]
            data = self._data_parallel([machine for machine in self._machines if machine.member not in names])
            short = []
        if short and (split == "data" or count == 1):
            advice = "Add a machine, or use" if count == 1 else 'Use split="pipeline", or'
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
            link = f"{gradients} of gradients at {self._slowest_link() / 1e6:,.0f} Mbit/s"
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

    def improve(self, plan: Plan, split: str, steps: int) -> Plan | None:
        """A plan for the same members that makes up within `steps` for the pause in which units move."""
        better, present = self.choose(split, running=True), self._seconds_of(plan)
        gain = present - better.seconds
        if gain <= LEAST_GAIN * present + LEAST_GAIN_SECONDS:
            return None
        taken = [set(stage.units) - set(plan.units_of(stage.member)) for stage in better.stages]
        nbytes = max(sum(self._work.units[unit].state_bytes for unit in units) for units in taken)
        return better if gain * steps > 8 * nbytes / self._slowest_link() else None

    def _seconds_of(self, plan: Plan) -> float:
        """What a step of an earlier plan takes by the present figures."""
        machines = {machine.member: machine for machine in self._machines}
        if plan.split == "data" or len(plan.working) == 1:
            seconds = [self._at(machines[s.member], 0, 1).seconds[0, -1] for s in plan.working]
            takers = estimate.deal([1] * self._work.micro_batches, [stage.seconds for stage in plan.working])
            return self._data_seconds(seconds, takers)
        cuts = [stage.start for stage in plan.working] + [self._end]
        return self._seconds([machines[stage.member] for stage in plan.working], cuts)

    def _data_parallel(self, machines: Sequence[Machine]) -> Plan:
        stages = [self._stage(machine, 0, self._end, 0, 1) for machine in machines]
        seconds = [stage.seconds for stage in stages]
        takers = estimate.deal([1] * self._work.micro_batches, seconds)
        return Plan("data", "", (*stages, *self._spares(machines)), self._data_seconds(seconds, takers))

    def _data_seconds(self, seconds: Sequence[float], takers: list[int]) -> float:
        count, gradients = len(seconds), sum(unit.trained_bytes for unit in self._work.units)
        summing = 2 * (count - 1) / count * 8 * gradients / self._slowest_link()
        summing *= self._work.share_sent(32)
        computing = max(takers.count(place) * each for place, each in enumerate(seconds))
        if self._work.compression == "auto":
            summing = min(summing, ROUNDS_COST * computing)
        return float(computing + summing)

    def _pipeline(self) -> Plan:
        chains = [chain for order in self._orders() if (chain := self._fastest_cuts(order))]
        if not chains:
            raise self._does_not_fit()
        enough = TOLERANCE * min(chain.seconds for chain in chains) + TOLERANCE_SECONDS
        good = [chain for chain in chains if chain.seconds <= enough]
        chain = min(good, key=lambda chain: (-len(chain.machines), chain.seconds))
        stages = *self._stages(chain.machines, chain.cuts), *self._spares(chain.machines)
        return Plan("pipeline", "", stages, chain.seconds)

    def _spares(self, used: Sequence[Machine]) -> list[Assignment]:
        return [self._stage(machine, 0, 0, 0, 1) for machine in self._machines if machine not in used]

    def _orders(self) -> Iterator[Sequence[Machine]]:
        most = min(len(self._machines), self._end - self._work.tied)
        if len(self._machines) <= EXHAUSTIVE:
            for count in range(most, 0, -1):
                yield from permutations(self._machines, count)
            return
        # The last stage has the head, which is the largest unit, so the roomiest machine is tried there too.
        by_speed = sorted(self._machines, key=lambda machine: self._at(machine, 0, 1).seconds[0, -1])
        by_room = sorted(self._machines, key=lambda machine: machine.base - machine.limit)
        for count in range(most, 0, -1):
            for best in by_speed[:count], by_room[:count]:
                ring = [machine for machine in self._machines if machine in best]
                for last in {ring.index(best[0]), ring.index(min(best, key=by_room.index))}:
                    yield ring[last + 1 :] + ring[: last + 1]

    def _fastest_cuts(self, order: Sequence[Machine]) -> _Chain | None:
        tables = []
        for place, machine in enumerate(order):
            options = self._at(machine, len(order) - 1 - place, len(order))
            seconds = options.seconds
            if place + 1 < len(order):
                sending = [self._sending(order, place, stop) for stop in range(self._end + 1)]
                seconds = np.maximum(seconds, np.array(sending)[None, :])
            tables.append(np.where(options.memory <= machine.limit, seconds, np.inf))
        if not (cuts := estimate.least_worst_cuts(tables, self._first(order))):
            return None
        # Equal stages are not quite the fastest: the first can work while the pipeline fills and drains.
        best = _Chain(order, cuts, self._seconds(order, cuts))
        while True:
            moves = [
                [cut + step * (number == moved) for number, cut in enumerate(best.cuts)]
                for moved in range(1, len(order))
                for step in (-1, 1)
            ]
            chains = [
                _Chain(order, cuts, self._seconds(order, cuts))
                for cuts in moves
                if all(a < b and t[a, b] < np.inf for t, (a, b) in zip(tables, pairwise(cuts), strict=True))
            ]
            if (better := min([best, *chains], key=lambda chain: chain.seconds)) is best:
                return best
            best = better

    def _seconds(self, order: Sequence[Machine], cuts: Sequence[int]) -> float:
        stages = []
        for place, (machine, span) in enumerate(zip(order, pairwise(cuts), strict=True)):
            options = self._at(machine, len(order) - 1 - place, len(order))
            stages.append((float(options.seconds[span]), float(options.forward_seconds[span])))
        links = [self._sending(order, place, stop) for place, stop in enumerate(cuts[1:-1])]
        return estimate.pipeline_seconds(stages, links, self._work.micro_batches)

    def _sending(self, order: Sequence[Machine], place: int, stop: int) -> float:
        """Seconds on the link after a stage, for one micro-batch."""
        output, bits = order[place].costs[stop - 1].output, 8 * self._work.share_sent(self._work.bits)
        seconds = bits * output / self._speed(order[place], order[place + 1])
        if self._work.tied and place == 0:  # Its embeddings come from the last stage.
            embedding = bits * order[-1].costs[0].output / self._speed(order[-1], order[0])
            return seconds + embedding if len(order) == 2 else max(seconds, embedding)
        return seconds

    def _does_not_fit(self) -> DoesNotFit:
        shortages = []
        for order in self._orders():
            excess = [
                np.maximum(self._at(machine, len(order) - 1 - place, len(order)).memory - machine.limit, 0)
                for place, machine in enumerate(order)
            ]
            stages = self._stages(order, estimate.least_worst_cuts(excess, self._first(order)))
            shortages.append([stage for stage in stages if stage.memory > stage.limit])
        short = min(shortages, key=lambda short: sum(stage.memory - stage.limit for stage in short))
        return DoesNotFit(
            f"The model does not fit these {len(self._machines)} machines. {_shortage(short)} "
            f"Add a machine, or use {_SMALLER}"
        )

    def _stages(self, order: Sequence[Machine], cuts: Sequence[int]) -> list[Assignment]:
        return [
            self._stage(machine, start, stop, len(order) - 1 - place, len(order))
            for place, (machine, (start, stop)) in enumerate(zip(order, pairwise(cuts), strict=True))
        ]

    def _stage(self, machine: Machine, start: int, stop: int, later: int, count: int) -> Assignment:
        options, embeds = self._at(machine, later, count), self._work.tied and count > 1 and not later
        units = [*self._work.units[:embeds], *self._work.units[start:stop]]
        layers = [layer for unit in units[embeds:] for layer in unit.layers]
        words = [unit.role or f"layer {unit.layers[0]}" for unit in units[:1] if unit.role or embeds]
        if layers:
            words.append(f"layers {layers[0]}-{layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}")
        words += [unit.role for unit in units[1:] if unit.role]
        return Assignment(
            *(machine.member, machine.name, machine.device, start, stop, embeds),
            *(", ".join(words) or "nothing", layers[0] if layers else 0, len(layers)),
            *(int(options.memory[start, stop]), machine.limit),
            *(bool(options.recompute[start, stop]), float(options.seconds[start, stop])),
        )

    def _first(self, order: Sequence[Machine]) -> int:
        return int(self._work.tied and len(order) > 1)

    def _at(self, machine: Machine, later: int, count: int) -> Options:
        if (key := (machine.member, later, count == 1)) not in self._options:
            self._options[key] = estimate.options(machine, self._work, later, count == 1)
        return self._options[key]

    def _speed(self, one: Machine, other: Machine) -> float:
        pairs = (one.member, other.member), (other.member, one.member)
        return min(
            (self._links[pair] for pair in pairs if self._links.get(pair)), default=ASSUMED_BITS_PER_SECOND
        )

    def _slowest_link(self) -> float:
        return min((self._speed(*pair) for pair in permutations(self._machines, 2)), default=math.inf)


_ALONE = "One machine holds the whole model."
_SMALLER = "bfloat16, LoRA, shorter sequences or a smaller model."


def _shortage(short: Sequence[Assignment]) -> str:
    missing = size_in_words(sum(stage.memory - stage.limit for stage in short))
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
