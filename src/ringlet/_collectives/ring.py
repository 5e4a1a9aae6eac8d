"""The ring: reduce-scatter, then all-gather, pipelined.

The input is cut into stripes of n segments. A segment starts at one member and gains a contribution at each
of n-1 hops. The last member finishes it, and n-1 more hops carry those very bytes to everyone else. The first
finished segment has passed through every member, which is the proof that RESULT may be written. A window of
stripes moves together, so a link is busy while earlier segments are on their way, and staging is one segment
for each stripe of the window.

Where members share a machine, n counts machines. A segment passes through all members of one before it goes
on to the next, so the network carries what it would with one member on each. The last member of a machine
finishes a segment, and hands it to the first as well as to the next machine.

Where every member has a cable to each neighbour, one direction would use half of each cable, so every other
stripe goes backwards. On a switch that gains nothing, and two neighbours' bursts would collide in one port's
queue. Settling both things costs a barrier's worth of hops, in the epoch's first large all-reduce.

Cost: 2(n-1) hops, and 2(n-1)/n times the input sent and received by each member, which is the least possible.
"""

import hashlib
from functools import cache
from itertools import chain

import numpy as np

from ringlet._collectives.barrier import share
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.forms import Form, units_per_segment, wire_bytes
from ringlet._collectives.plan import INBOUND, RESULT, Builder, Merge, Operand

# Cutting finer than this for the sake of overlap costs more in system calls than it gains.
SMALLEST_SEGMENT = 64 << 10
# Smaller arrays gain less from a ring that suits the network than the settling costs.
SETTLE_FROM = 512 << 10


def ring(plan: Builder, form: Form) -> None:
    place = plan.place
    machines = place.machines or tuple((rank,) for rank in place.order)
    size = len(machines)
    position, mates = next((at, ranks) for at, ranks in enumerate(machines) if place.rank in ranks)
    index = mates.index(place.rank)
    first, last = index == 0, index == len(mates) - 1
    stripes, step = cut(plan, form, size)
    landing, encoded, *partials = (plan.slot(form.offset(step)) for _ in range(2 + place.window))
    proven = last  # Only the last has heard from everyone by the time that finished segments arrive.

    def segment(stripe: int, distance: int) -> tuple[int, int]:
        start = (stripe * size + (position - distance) % size) * step
        return min(start, form.units), min(start + step, form.units)

    @cache
    def merge(way: int, stage: int) -> Merge:
        behind = (machines[(position - way * distance) % size] for distance in range(1, stage + 1))
        return Merge(sum(1 << rank for rank in chain(mates[:index], *behind)), 1 << place.rank)

    def take_finished(source: int, start: int, stop: int) -> Operand:
        nonlocal proven
        out, nbytes = RESULT + form.offset(start), wire_bytes(form, start, stop)
        plan.receive(source, out if proven else landing, nbytes)
        plan.copy(INBOUND, out, landing, 0 if proven else nbytes)
        proven = True
        return out

    def pass_on(stripe: int, stage: int, partial: Operand) -> None:
        """This member's part for the segment that has passed `stage` other machines."""
        way = -1 if place.both_ways and stripe % 2 else 1
        source = machines[(position - way) % size][-1] if first else mates[index - 1]
        target = machines[(position + way) % size][0] if last else mates[index + 1]
        start, stop = segment(stripe, way * stage)
        nbytes = wire_bytes(form, start, stop)
        if first and stage == 0:
            plan.send(target, form.own(plan, start, stop, encoded), nbytes)
            return
        if stage < size:
            out = RESULT + form.offset(start) if last and stage == size - 1 else partial
            plan.receive(source, landing, nbytes)
            form.fold(plan, start, stop, out, landing, merge(way, stage))
        else:
            out = take_finished(source, start, stop)
        if not last or stage < 2 * size - 2:
            plan.send(target, out, nbytes, plan.mark())

        if last and not first and stage == size - 1:
            plan.send(mates[0], out, nbytes, plan.mark())
        elif not last and stage == size:
            start, stop = segment(stripe, size - 1)
            out = take_finished(mates[index - 1], start, stop)
            if index < len(mates) - 2:
                plan.send(target, out, wire_bytes(form, start, stop), plan.mark())

    # A window starts before the previous one ends, or the network would idle while a machine passes that on.
    turns = [(window, stage) for window in windows(stripes, place.window) for stage in range(2 * size - 1)]
    for at in range(2 * size - 1, len(turns), 2 * size - 1):
        turns[at - 1], turns[at] = turns[at], turns[at - 1]
    for window, stage in turns:
        for stripe, partial in zip(window, partials, strict=False):
            pass_on(stripe, stage, partial)


def ring_merges(plan: Builder) -> list[Merge]:
    """For each hop of a reduce-scatter: the members that the arriving segment has passed, and this one."""
    merges, passed = [], 0
    for distance in range(1, plan.place.size):
        passed |= 1 << plan.place.neighbour(-distance)
        merges.append(Merge(passed, 1 << plan.place.rank))
    return merges


def windows(count: int, window: int) -> list[range]:
    """Deal `count` things into runs of nearly equal length, none longer than `window`."""
    runs = -(-count // window)
    return [range(count * run // runs, count * (run + 1) // runs) for run in range(runs)]


def cut(plan: Builder, form: Form, size: int) -> tuple[int, int]:
    """The number of stripes, and the units in a segment."""
    place = plan.place
    chunk = -(-form.units // size)
    needed = -(-chunk // units_per_segment(form, place.segment))
    stripes = max(1, needed, min(2, chunk // units_per_segment(form, SMALLEST_SEGMENT)))
    if place.both_ways and stripes > 1:
        stripes += stripes % 2
    return stripes, form.grain * -(-chunk // (stripes * form.grain))


def settle_ring(comm: Communicator, nbytes: int) -> None:
    """Call before a plan that may be a ring. An epoch's members run the same calls, so all ask at once."""
    if nbytes < SETTLE_FROM or comm.size < 2 or comm.place.both_ways is not None:
        return
    ahead, behind = comm.interfaces([comm.place.neighbour(1), comm.place.neighbour(-1)])
    two_cables = bool(ahead and behind) and ahead != behind
    machine = hashlib.sha256(comm.machine.encode()).digest()[:8]
    rows = share(comm, np.frombuffer(bytes([two_cables]) + machine, np.uint8))
    machines: dict[bytes, tuple[int, ...]] = {}
    for rank in comm.place.order:
        name = rows[rank, 1:].tobytes()
        machines[name] = (*machines.get(name, ()), rank)
    if 1 < len(machines) < comm.size:
        comm.settle(False, tuple(machines.values()))
    else:
        comm.settle(bool(rows[:, 0].all()), ())
        comm.common = memoryview(b"") if len(machines) == 1 else None
