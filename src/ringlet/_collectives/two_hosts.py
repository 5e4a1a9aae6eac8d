"""The two-host exchange: each member sends its whole input, and both do the same arithmetic.

Both put the lower rank's values first, so both get the same bits. The first record is itself the proof that
the other member has entered.

Cost: one hop, and the input sent and received once: the ring's bytes in half of its hops.
"""

from ringlet._collectives.forms import Reduction, units_per_segment
from ringlet._collectives.plan import RESULT, Builder, Merge, segments


def exchange(plan: Builder, form: Reduction) -> None:
    place = plan.place
    peer = 1 - place.rank
    step = units_per_segment(form, place.segment)
    landing = plan.slot(step)
    for start, stop in segments(form.units, step):
        own = form.source + start
        plan.send(peer, own, stop - start)
        plan.receive(peer, landing, stop - start)
        sides = (own, landing) if place.rank == 0 else (landing, own)
        form.pair(plan, start, stop, RESULT + start, sides, Merge(0b01, 0b10))
