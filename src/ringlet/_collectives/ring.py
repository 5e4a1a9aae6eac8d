"""The ring: reduce-scatter, then all-gather, pipelined.

The input is cut into stripes of n segments. A segment starts at one member and gains a contribution at each
of n-1 hops. The last member finishes it, and n-1 more hops carry those very bytes to everyone else. The first
finished segment has passed through every member, which is the proof that RESULT may be written. A window of
stripes moves together, so a link is busy while earlier segments are on their way, and staging is one segment
for each stripe of the window. Where `directions` has found two cables, every other stripe goes backwards.

Cost: 2(n-1) hops, and 2(n-1)/n times the input sent and received by each member, which is the least possible.
"""

from ringlet._collectives.builder import Builder
from ringlet._collectives.forms import Form, units_per_segment, wire_bytes
from ringlet._collectives.plan import RESULT, Merge

# Cutting finer than this for the sake of overlap costs more in system calls than it gains.
SMALLEST_SEGMENT = 64 << 10


def ring(plan: Builder, form: Form) -> None:
    place = plan.place
    size, position = place.size, place.position
    stripes, step = _cut(plan, form)
    landing, encoded, *partials = (plan.slot(form.offset(step)) for _ in range(2 + place.window))
    merges = {way: ring_merges(plan, way) for way in (1, -1)}

    def segment(stripe: int, distance: int) -> tuple[int, int]:
        start = (stripe * size + (position - distance) % size) * step
        return min(start, form.units), min(start + step, form.units)

    for window in windows(stripes, place.window):
        carried = {}
        for hop in range(2 * size - 2):
            for stripe, partial in zip(window, partials, strict=False):
                way = -1 if place.both_ways and stripe % 2 else 1
                successor, predecessor = place.neighbour(way), place.neighbour(-way)
                start, stop = segment(stripe, way * hop)
                if hop == 0:
                    carried[stripe] = form.own(plan, start, stop, encoded), 0
                source, after = carried[stripe]
                plan.send(successor, source, wire_bytes(form, start, stop), after)

                start, stop = segment(stripe, way * (hop + 1))
                out = partial if hop < size - 2 else RESULT + form.offset(start)
                if hop < size - 1:
                    plan.receive(predecessor, landing, wire_bytes(form, start, stop))
                    form.fold(plan, start, stop, out, landing, merges[way][hop])
                else:
                    plan.receive(predecessor, out, wire_bytes(form, start, stop))
                carried[stripe] = out, plan.mark()


def ring_merges(plan: Builder, way: int = 1) -> list[Merge]:
    """For each hop of a reduce-scatter: the members that the arriving segment has passed, and this one."""
    merges, passed = [], 0
    for distance in range(1, plan.place.size):
        passed |= 1 << plan.place.neighbour(-way * distance)
        merges.append(Merge(passed, 1 << plan.place.rank))
    return merges


def windows(count: int, window: int) -> list[range]:
    """Deal `count` things into runs of nearly equal length, none longer than `window`."""
    runs = -(-count // window)
    return [range(count * run // runs, count * (run + 1) // runs) for run in range(runs)]


def _cut(plan: Builder, form: Form) -> tuple[int, int]:
    """The number of stripes, and the units in a segment."""
    place = plan.place
    chunk = -(-form.units // place.size)
    needed = -(-chunk // units_per_segment(form, place.segment))
    stripes = max(1, needed, min(2, chunk // units_per_segment(form, SMALLEST_SEGMENT)))
    if place.both_ways and stripes > 1:
        stripes += stripes % 2
    return stripes, form.grain * -(-chunk // (stripes * form.grain))
