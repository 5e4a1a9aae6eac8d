"""The two-host exchange: each member sends its whole input, and both do the same arithmetic.

Both put the lower rank's values first, so both get the same bits. The first record is itself the proof that
the other member has entered.

Cost: one hop, and the input sent and received once: the ring's bytes in half of its hops.
"""

from ringlet._collectives.builder import Builder, segments
from ringlet._collectives.forms import Form, units_per_segment, wire_bytes
from ringlet._collectives.plan import RESULT, Merge


def exchange(plan: Builder, form: Form) -> None:
    place = plan.place
    peer = 1 - place.rank
    step = units_per_segment(form, place.segment)
    landing, *encoded = (plan.slot(form.offset(step)) for _ in range(1 + place.window))
    for index, (start, stop) in enumerate(segments(form.units, step)):
        own = form.own(plan, start, stop, encoded[index % place.window])
        plan.send(peer, own, wire_bytes(form, start, stop))
        plan.receive(peer, landing, wire_bytes(form, start, stop))
        first, second = (own, landing) if place.rank == 0 else (landing, own)
        form.pair(plan, start, stop, RESULT + form.offset(start), first, second, Merge(0b01, 0b10))
