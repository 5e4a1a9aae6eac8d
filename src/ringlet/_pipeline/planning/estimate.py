"""The memory and the time that a machine would need for each range of units. There is no I/O here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from ringlet._pipeline.planning.plan import Assignment, in_flight
from ringlet._wire import Count, Packed

Table = npt.NDArray[np.float64]
Places = npt.NDArray[np.int64]

# What freed activations leave unusable in the allocator, and what the network's buffers take.
FRAGMENTATION = 1.25
BUFFER_BYTES = 24 << 20
# The share of its last micro-batch's time in which a machine's gradients can travel.
BESIDE_GRADIENTS = 0.45


class Cost(Packed, frozen=True):
    """For one micro-batch, or for one token where the planner chooses the micro-batches' size."""

    #: Forward and backward together, and forward alone.
    seconds: float = 0.0
    forward_seconds: float = 0.0
    #: Bytes that the forward pass keeps for the backward pass.
    kept: Count = 0
    #: Bytes that go to the next unit.
    output: Count = 0
    #: Bytes that are needed only while the unit runs.
    scratch: Count = 0
    #: Seconds that a micro-batch takes on top of its tokens', such as the host's for launching kernels.
    overhead: float = 0.0
    #: How often its weights are read, if that is more than once in each direction.
    readings: float = 0.0

    def of(self, usual: float, most: int) -> "Cost":
        """A micro-batch's, from a token's. It has the `usual` number of tokens, and memory for the `most`."""
        seconds = self.overhead + usual * self.seconds, self.overhead / 2 + usual * self.forward_seconds
        return Cost(*seconds, most * self.kept, most * self.output, self.scratch, 0.0, usual * self.readings)


class Machine(Packed, frozen=True):
    """What a member tells the planner about itself."""

    member: str
    name: str
    device: str
    #: The bytes that its process holds without any weights, and may hold.
    base: Count
    limit: Count
    costs: tuple[Cost, ...]
    #: Its real steps' time over that which `costs` predict, if it has made enough of them.
    pace: float | None = None
    #: The fast paths that it has proved, in words.
    paths: str = ""
    #: The bytes a second at which it streams frozen weights, or 0 if it cannot.
    streaming_speed: float = 0.0
    #: Whether its copies of the trained state lie in a tmpfs.
    copies_in_memory: bool = False


@dataclass(frozen=True)
class Size:
    """Of a unit, which is never split between machines. It is the same on all of them."""

    #: "embedding" or "head". Empty for the numbered layers.
    role: str
    layers: range
    #: In memory, with the gradients and the optimiser's state.
    resident_bytes: int
    trained_bytes: int
    #: What training changes, which is what a copy of the unit holds.
    state_bytes: int
    #: The part of `resident_bytes` that can be left in the model's files.
    streamable_bytes: int = 0


@dataclass(frozen=True)
class Tokens:
    """A usual step, of a model whose examples can be packed anew."""

    count: int
    examples: int
    #: Of any step.
    longest: int
    #: The sizes of a micro-batch to choose from.
    capacities: tuple[int, ...]


@dataclass(frozen=True)
class Work:
    units: Sequence[Size]
    tied: bool
    micro_batches: int
    split: str = "auto"
    compression: str | None = None
    #: Of an activation, uncompressed.
    bits: int = 32
    #: None if the program's micro-batches are run as they are.
    tokens: Tokens | None = None
    #: Whether the frozen layers could be quantised.
    packable: bool = False

    def share_sent(self, bits: int) -> float:
        """What compression leaves of values that have `bits`. "auto" is planned as int8."""
        return min({None: bits, "bf16": 16}.get(self.compression, 8.125) / bits, 1.0)


@dataclass(frozen=True)
class Options:
    """A machine at one place in a pipeline. Each table is indexed by a range's start and stop."""

    memory: Table
    #: How many of the range's units, from its start, run again for the backward pass.
    recompute: Places
    #: How many of them, from its start, are streamed, and what that adds to the seconds.
    streamed: Places
    streaming_seconds: Table
    seconds: Table
    forward_seconds: Table


def options(machine: Machine, work: Work, later_stages: int, alone: bool) -> Options:
    """Only as many units are recomputed or streamed as memory demands, whichever costs less time."""
    costs, held = machine.costs, in_flight(later_stages, work.micro_batches)
    kept, outputs = [cost.kept for cost in costs], [cost.output for cost in costs]
    fixed = machine.base + BUFFER_BYTES + _sums([unit.resident_bytes for unit in work.units])
    scratch = _maxima([cost.scratch + cost.kept // 2 for cost in costs])  # with the activations' gradients
    if work.tied and not later_stages and not alone:
        fixed += work.units[0].resident_bytes
        scratch = np.maximum(scratch, costs[0].scratch)
    if alone and work.compression and not machine.device.startswith("cuda"):
        # Error feedback takes two copies of the trained weights on the host, and streamed rounds two more.
        fixed += (4 if work.compression == "auto" else 2) * _sums([u.trained_bytes for u in work.units])
    if machine.copies_in_memory and not machine.device.startswith("cuda"):
        # An old and a new copy, of its own units and of about as many of a neighbour's.
        fixed += (2 if alone else 4) * _sums([unit.state_bytes for unit in work.units])
    messages = 0 if alone else 4 * held * _maxima(outputs)
    plain = fixed + scratch + FRAGMENTATION * (held * _sums(kept) + messages)
    # What the first units of a range change, if they are recomputed: each keeps only its input, but for the
    # one that is running. And if they are streamed: two are in, and MPS has a copy of one.
    spared = _sums([held * max(cost.kept - cost.output, 0) for cost in costs])
    recomputing = FRAGMENTATION * (_maxima(kept) - spared)
    frozen = [unit.streamable_bytes * bool(machine.streaming_speed) for unit in work.units]
    layers = [nbytes * bool(unit.layers) for nbytes, unit in zip(frozen, work.units, strict=True)]
    streaming = (2 + machine.device.startswith("mps")) * _maxima(layers) - _sums(frozen)
    pace, (starts, stops) = machine.pace or 1.0, np.indices(plain.shape)
    forward = pace * _sums([cost.forward_seconds for cost in costs])
    fetching = pace * _sums([*map(partial(_streaming_seconds, machine), work.units, costs)])
    ways = []
    # Recomputing comes first, or after the embedding, which costs nothing to stream, or after everything.
    for first in [starts, np.clip(1, starts, stops), stops] if any(frozen) else [starts]:
        until = _fewest(plain + streaming[starts, first], recomputing, machine.limit)
        upto = _fewest(lean := plain + recomputing[starts, until], streaming, machine.limit)
        ways.append((lean + streaming[starts, upto], until, upto))
    memory, until, upto = map(np.stack, zip(*ways, strict=True))
    best = np.lexsort((forward[starts, until] + fetching[starts, upto], np.maximum(memory, machine.limit)), 0)
    memory, until, upto = (each[best[0], starts, stops] for each in (memory, until, upto))
    seconds = pace * _sums([cost.seconds for cost in costs]) + forward[starts, until]
    waits = fetching[starts, upto]
    return Options(memory, until - starts, upto - starts, waits, seconds + waits, forward + waits / 2)


def _streaming_seconds(machine: Machine, unit: Size, cost: Cost) -> float:
    """What streaming a unit adds to a micro-batch. Computing hides a layer's in part."""
    if not machine.streaming_speed or unit.role == "embedding":
        return 0.0
    fetching = max(cost.readings, 2) * unit.streamable_bytes / machine.streaming_speed
    return fetching if unit.role else math.hypot(fetching, cost.seconds) - cost.seconds


def stage_seconds(stage: Assignment, machine: Machine, work: Work, tokens: float) -> float:
    """For a micro-batch of so many tokens, by the machine's first measurements."""
    costs, own = [cost.of(tokens, 0) for cost in machine.costs], range(stage.start, stage.stop)
    again = sum(costs[unit].forward_seconds for unit in own[: stage.recompute])
    waits = sum(_streaming_seconds(machine, work.units[unit], costs[unit]) for unit in own[: stage.streamed])
    return sum(costs[unit].seconds for unit in stage.units) + again + waits


def _fewest(memory: Table, change: Table, limit: int) -> Places:
    """Up to which unit each range needs the `change` to fit, or else comes nearest."""
    least = np.minimum.accumulate(np.where(np.tri(len(change), k=-1, dtype=bool), np.inf, change), axis=1)
    wanted = np.maximum(limit - memory, least)
    return np.array([np.searchsorted(-row, -each) for row, each in zip(least, wanted, strict=True)])


def pipeline_seconds(
    stages: Sequence[tuple[float, float]], links: Sequence[float], micro_batches: int
) -> float:
    """A step's time, from each stage's seconds and forward seconds, and each link's, for one micro-batch.

    A stage starts once the first micro-batch has reached it, and the step ends once its last gradient has
    gone back. In between it is idle only while the later stages have its first or its last micro-batch.
    """
    longest = 0.0
    for place, (seconds, forward) in enumerate(stages):
        before = sum(each for each, _ in stages[:place]) + 2 * sum(links[:place])
        after = sum(each for each, _ in stages[place + 1 :]) + 2 * sum(links[place:])
        others = in_flight(len(stages) - 1 - place, micro_batches) - 1
        waits = [max(after - others * each, 0.0) for each in (forward, seconds - forward)]
        idle = max(waits) if others + 1 == micro_batches else sum(waits)
        beat = max(seconds, *links[max(place - 1, 0) : place + 1], 0.0)
        longest = max(longest, before + seconds + (micro_batches - 1) * beat + idle)
    return longest


def deal(sizes: Sequence[float], seconds: Sequence[float]) -> list[int]:
    """In data parallelism: which machine takes each micro-batch, given each machine's seconds for one."""
    busy, takers = [0.0] * len(seconds), [0] * len(sizes)
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        ends = [so_far + sizes[number] * max(each, 1e-9) for so_far, each in zip(busy, seconds, strict=True)]
        takers[number] = taker = ends.index(min(ends))
        busy[taker] = ends[taker]
    return takers


def least_worst_cuts(tables: Sequence[Table], first: int) -> list[int]:
    """The bounds of one range for each table, from `first` to the end, whose greatest entry is least."""
    size = len(tables[0])
    empty = np.tri(size, dtype=bool)
    worst, choices = np.where(np.arange(size) == first, -np.inf, np.inf), []
    for table in tables:
        candidates = np.where(empty, np.inf, np.maximum(worst[:, None], table))
        choices.append(candidates.argmin(axis=0))
        worst = candidates.min(axis=0)
    cuts = [size - 1]
    for choice in reversed(choices):
        cuts.insert(0, int(choice[cuts[0]]))
    return cuts if worst[-1] < np.inf and all(a < b for a, b in pairwise(cuts)) else []


def _sums(values: Sequence[float]) -> Table:
    totals = np.cumsum([0.0, *values])
    table: Table = totals[None, :] - totals[:, None]
    return table


def _maxima(values: Sequence[float]) -> Table:
    rows = np.triu(np.tile([0.0, *values], (len(values) + 1, 1)), 1)
    return np.maximum.accumulate(rows, axis=1)
