"""The ways to share a model out among some machines, for one size of micro-batch. There is no I/O here."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise, permutations

import numpy as np
from msgspec.structs import replace

from ringlet._pipeline.planning import estimate
from ringlet._pipeline.planning.estimate import Machine, Options, Work
from ringlet._pipeline.planning.plan import Assignment, Plan

# Streamed rounds hide the sum of the gradients. Their cost in loss is counted as this share of a step.
ROUNDS_COST = 0.2
# Up to this many machines every order is tried.
EXHAUSTIVE = 4
# For a link that could not be measured.
ASSUMED_BITS_PER_SECOND = 100e6

Links = Mapping[tuple[str, str], float]


class Splits:
    """`links` has the bits a second from one member to another. The plans have no reason yet."""

    def __init__(self, work: Work, machines: Sequence[Machine], links: Links, capacity: int) -> None:
        self._filled = 1.0
        if tokens := work.tokens:
            count = min(math.ceil(tokens.count / capacity), tokens.examples)
            usual = tokens.count / count
            most = max(min(capacity, tokens.examples * tokens.longest), tokens.longest)
            work, self._filled = dataclasses.replace(work, micro_batches=count), usual / most
            machines = [replace(m, costs=tuple(cost.of(usual, most) for cost in m.costs)) for m in machines]
        self._work, self._machines, self._links, self._end = work, machines, links, len(work.units)
        self.capacity = capacity
        self._options: dict[tuple[str, int, bool], Options] = {}

    def data_parallel(self, members: Collection[str]) -> Plan:
        machines = [machine for machine in self._machines if machine.member in members]
        stages = [self._stage([machine], 0, 0, self._end) for machine in machines]
        return self._plan("data", machines, stages, *self._data_seconds(machines))

    def pipelines(self) -> Iterator[Plan]:
        """The fastest that fits, for each order of the machines that has one."""
        for order in self._orders():
            if cuts := self._fastest_cuts(order):
                stages = self._stages(order, cuts)
                computing = self._work.micro_batches * max(stage.seconds for stage in stages)
                yield self._plan("pipeline", order, stages, self._seconds(order, cuts), computing)

    def shortages(self) -> Iterator[list[Assignment]]:
        """For each order of the machines, the stages that lack memory where the least is lacking."""
        for order in self._orders():
            excess = [np.maximum(self._at(order, n).memory - each.limit, 0) for n, each in enumerate(order)]
            stages = self._stages(order, estimate.least_worst_cuts(excess, self._first(order)))
            yield [stage for stage in stages if stage.memory > stage.limit]

    def seconds_of(self, plan: Plan) -> float:
        """What a step of an earlier plan takes by the present figures."""
        machines = {machine.member: machine for machine in self._machines}
        order = [machines[stage.member] for stage in plan.working]
        if plan.split == "data" or len(order) == 1:
            return self._data_seconds(order, [stage.seconds for stage in plan.working])[0]
        return self._seconds(order, [stage.start for stage in plan.working] + [self._end])

    def slowest_link(self) -> float:
        return min((self._speed(*pair) for pair in permutations(self._machines, 2)), default=math.inf)

    def _plan(
        self, split: str, used: Sequence[Machine], stages: list[Assignment], seconds: float, computing: float
    ) -> Plan:
        spares = [self._stage([machine], 0, 0, 0) for machine in self._machines if machine not in used]
        tokens = self._work.tokens.count if self._work.tokens and seconds else 0
        sizes = self._work.micro_batches, self.capacity, tokens
        return Plan(split, "", (*stages, *spares), seconds, *sizes, computing_seconds=computing)

    def _data_seconds(
        self, machines: Sequence[Machine], believed: Sequence[float] = ()
    ) -> tuple[float, float]:
        """Of a step, and of its computing. Micro-batches are dealt by the `believed` seconds, if given."""
        seconds = [self._at([machine], 0).seconds[0, -1] for machine in machines]
        pieces = self._work.tokens.examples if self._work.tokens else self._work.micro_batches
        takers, size = estimate.deal([1] * pieces, believed or seconds), self._work.micro_batches / pieces
        count, gradients = len(seconds), sum(unit.trained_bytes for unit in self._work.units)
        summing = 2 * (count - 1) / count * 8 * gradients / self.slowest_link()
        summing *= self._work.share_sent(32)
        # A part of a micro-batch streams as much as a whole one.
        shares = np.round(size * np.bincount(takers, minlength=count), 6)
        waits = [self._at([machine], 0).streaming_seconds[0, -1] for machine in machines]
        computing = max(shares * seconds + (np.ceil(shares) - shares) * waits)
        summing = max(summing - estimate.BESIDE_GRADIENTS * min(computing, *seconds), summing / 16)
        if self._work.compression == "auto":
            summing = min(summing, ROUNDS_COST * computing)
        return float(computing + summing), float(computing)

    def _orders(self) -> Iterator[Sequence[Machine]]:
        most = min(len(self._machines), self._end - self._work.tied)
        if len(self._machines) <= EXHAUSTIVE:
            for count in range(most, 0, -1):
                yield from permutations(self._machines, count)
            return
        # The last stage has the head, which is the largest unit, so the roomiest machine is tried there too.
        by_speed = sorted(self._machines, key=lambda machine: self._at([machine], 0).seconds[0, -1])
        by_room = sorted(self._machines, key=lambda machine: machine.base - machine.limit)
        for count in range(most, 0, -1):
            for best in by_speed[:count], by_room[:count]:
                ring = [machine for machine in self._machines if machine in best]
                for last in {ring.index(best[0]), ring.index(min(best, key=by_room.index))}:
                    yield ring[last + 1 :] + ring[: last + 1]

    def _fastest_cuts(self, order: Sequence[Machine]) -> list[int]:
        """Empty if the model does not fit."""
        tables = []
        for place, machine in enumerate(order):
            options = self._at(order, place)
            seconds = options.seconds
            if place + 1 < len(order):
                sending = [self._sending(order, place, stop) for stop in range(self._end + 1)]
                seconds = np.maximum(seconds, np.array(sending)[None, :])
            tables.append(np.where(options.memory <= machine.limit, seconds, np.inf))
        best = estimate.least_worst_cuts(tables, self._first(order))
        # Equal stages are not quite the fastest: the first can work while the pipeline fills and drains.
        while best:
            moves = [
                [cut + step * (number == moved) for number, cut in enumerate(best)]
                for moved in range(1, len(order))
                for step in (-1, 1)
            ]
            fitting = [
                cuts
                for cuts in moves
                if all(a < b and t[a, b] < np.inf for t, (a, b) in zip(tables, pairwise(cuts), strict=True))
            ]
            if (better := min([best, *fitting], key=lambda cuts: self._seconds(order, cuts))) is best:
                break
            best = better
        return best

    def _seconds(self, order: Sequence[Machine], cuts: Sequence[int]) -> float:
        spans = [(self._at(order, place), span) for place, span in enumerate(pairwise(cuts))]
        stages = [(float(each.seconds[span]), float(each.forward_seconds[span])) for each, span in spans]
        links = [self._sending(order, place, stop) for place, stop in enumerate(cuts[1:-1])]
        return estimate.pipeline_seconds(stages, links, self._work.micro_batches)

    def _sending(self, order: Sequence[Machine], place: int, stop: int) -> float:
        """Seconds on the link after a stage, for one micro-batch."""
        bits = 8 * self._filled * self._work.share_sent(self._work.bits)
        seconds = bits * order[place].costs[stop - 1].output / self._speed(order[place], order[place + 1])
        if self._work.tied and place == 0:  # Its embeddings come from the last stage.
            embedding = bits * order[-1].costs[0].output / self._speed(order[-1], order[0])
            return seconds + embedding if len(order) == 2 else max(seconds, embedding)
        return seconds

    def _stages(self, order: Sequence[Machine], cuts: Sequence[int]) -> list[Assignment]:
        return [self._stage(order, place, *span) for place, span in enumerate(pairwise(cuts))]

    def _stage(self, order: Sequence[Machine], place: int, start: int, stop: int) -> Assignment:
        machine, options = order[place], self._at(order, place)
        embeds = self._work.tied and 0 < place == len(order) - 1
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
            *(int(options.recompute[start, stop]), float(options.seconds[start, stop])),
            machine.paths if units else "",
            *(int(options.streamed[start, stop]), float(options.streaming_seconds[start, stop])),
        )

    def _first(self, order: Sequence[Machine]) -> int:
        return int(self._work.tied and len(order) > 1)

    def _at(self, order: Sequence[Machine], place: int) -> Options:
        machine, later, alone = order[place], len(order) - 1 - place, len(order) == 1
        if (key := (machine.member, later, alone)) not in self._options:
            self._options[key] = estimate.options(machine, self._work, later, alone)
        return self._options[key]

    def _speed(self, one: Machine, other: Machine) -> float:
        pairs = (one.member, other.member), (other.member, one.member)
        return min(filter(None, map(self._links.get, pairs)), default=ASSUMED_BITS_PER_SECOND)
