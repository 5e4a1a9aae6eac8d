"""The all-reduce of members that are all on one machine: they add into memory that all of them map.

The input is cut as for the ring. One member copies its part of a segment to the common memory, and each of
the others in turn adds its own there, once an empty record says that the member before it has. Nothing else
is sent. A barrier comes first, as the proof that the previous result may be overwritten, and another last.
If any member has finished, all therefore have the values, and the result to repair is empty. The memory is
that of one epoch, so a member that has been removed cannot write to a later result.

Cost: two barriers and n-1 hops. Each member reads its input once, and the result once.
"""

import secrets

import numpy as np

from ringlet._collectives.barrier import meet, share
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.forms import Reduction
from ringlet._collectives.plan import INBOUND, INPUT, NOTHING, Builder, extra
from ringlet._collectives.ring import cut, ring_merges, windows
from ringlet._collectives.workspace import SKEW
from ringlet._network import shared_memory

# Segments that a member starts before it adds to another's. They are then still in the cache.
WINDOW = 2


def add_in_place(plan: Builder, form: Reduction) -> None:
    place, merges = plan.place, ring_merges(plan)
    stripes, step = cut(plan, form, place.size)
    meet(plan)
    for window in windows(stripes, WINDOW):
        for stage in range(place.size):
            for stripe in window:
                start = min((stripe * place.size + (place.position - stage) % place.size) * step, form.units)
                stop, out = min(start + step, form.units), extra(0) + start
                if stage:
                    plan.receive(place.neighbour(-1), NOTHING, 0)
                    form.fold(plan, start, stop, out, out, merges[stage - 1])
                else:
                    plan.copy(INBOUND, out, INPUT + start, stop - start)
                if stage < place.size - 1:
                    plan.send(place.neighbour(1), NOTHING, 0, plan.mark())
    meet(plan)


def common_memory(comm: Communicator, nbytes: int) -> memoryview | None:
    """All members call it in the same operation, and get the same memory, or else all get None."""
    if comm.common is not None and len(comm.common) < nbytes:
        size = SKEW + max(nbytes, 2 * len(comm.common))
        secret = secrets.token_bytes(shared_memory.SECRET_SIZE)
        with shared_memory.Letterbox(secret) as letterbox:
            others = [row.tobytes() for row in share(comm, np.frombuffer(secret, np.uint8))[1:]]
            memory = None if comm.rank else shared_memory.hand_out(size, others)
            comm.run(comm.plan(meet))
            memory = memory or letterbox.take(size)
        everywhere = share(comm, np.array(memory is not None)).all()
        comm.common = memoryview(memory)[SKEW:] if memory and everywhere else None
    return comm.common and comm.common[:nbytes]
