import random
from dataclasses import replace

import numpy as np
import pytest

from ringlet._collectives.all_gather import circulate
from ringlet._collectives.all_reduce import reduce_everywhere
from ringlet._collectives.all_to_all import pairwise
from ringlet._collectives.barrier import meet
from ringlet._collectives.broadcast import chain, confirmed_chain
from ringlet._collectives.doubling import doubling
from ringlet._collectives.forms import Reduction, Section
from ringlet._collectives.one_machine import add_in_place
from ringlet._collectives.plan import (
    INBOUND,
    INPUT,
    INSTRUCTION,
    OUTBOUND,
    RESULT,
    SEGMENT,
    SEND,
    Builder,
    Place,
    extra,
)
from ringlet._collectives.reduce import reduce_along
from ringlet._collectives.reduce_scatter import reduce_chunks
from ringlet._collectives.ring import ring
from ringlet._collectives.two_hosts import exchange
from tests.collectives.symbolic import interpret

every_size = pytest.mark.parametrize("size", range(1, 10))


def form(nbytes):
    """Two sections, so that some segments need two kernels."""
    middle = nbytes // 8 * 4
    return Reduction((Section(0, middle, np.dtype("f4")), Section(middle, nbytes, np.dtype("u1"))), "sum")


def build(place, schedule, *arguments):
    builder = Builder(place)
    schedule(builder, *arguments)
    return builder.finish()


def plans(size, schedule, *arguments, both_ways=False, machines=()):
    order = tuple(random.Random(size).sample(range(size), size))
    return [
        build(Place(rank, order, 64, 2, both_ways, machines), schedule, *arguments) for rank in range(size)
    ]


def outcomes(plans):
    for seed, buffered in enumerate((False, True, True)):
        yield from interpret(plans, buffered=buffered, seed=seed)


def summed(size, start, nbytes):
    return [tuple((rank, at) for rank in range(size)) for at in range(start, start + nbytes)]


def copied(rank, start, nbytes):
    return [((rank, at),) for at in range(start, start + nbytes)]


@every_size
def test_all_reduce_counts_each_member_once(size):
    cases = [(doubling, nbytes) for nbytes in (0, 1, 64)]
    for nbytes in (0, 1, size - 1, size + 1, 64 * size + 1, 64 * size * 4 + 70):
        cases += [(reduce_everywhere, nbytes)] + [(ring, nbytes)] * (size > 1 and nbytes < 64)
        cases += [(exchange, nbytes), (ring, nbytes)] * (size == 2)
    for schedule, nbytes in cases:
        for member in outcomes(plans(size, schedule, form(nbytes))):
            assert member.read(RESULT, nbytes) == summed(size, 0, nbytes)


@pytest.mark.parametrize("size", range(2, 8))
def test_on_one_machine_none_finishes_before_the_common_memory_has_every_sum(size):
    for nbytes in (1, 64 * size + 1, 64 * size * 4 + 70):
        every_plan = plans(size, add_in_place, form(nbytes))
        assert not any(step.amount for plan in every_plan for step in plan.lane(OUTBOUND))
        for seed in range(6):
            for member in interpret(every_plan, buffered=seed > 0, seed=seed, common={}):
                assert [member.common_at_end[extra(0) + at] for at in range(nbytes)] == summed(
                    size, 0, nbytes
                )


@pytest.mark.parametrize("size", range(3, 8))
def test_a_ring_in_both_directions_gives_each_neighbour_half(size):
    for nbytes in (1, 64 * size + 1, 64 * size * 4 + 70, 64 * size * 6):
        every_plan = plans(size, ring, form(nbytes), both_ways=True)
        for member in outcomes(every_plan):
            assert member.read(RESULT, nbytes) == summed(size, 0, nbytes)
    for plan in every_plan:
        sends = [step for step in plan.lane(OUTBOUND) if step.action == SEND]
        sent = [sum(step.amount for step in sends if step.target == peer) for peer in plan.peers]
        assert sent == [nbytes * (size - 1) // size] * 2


@pytest.mark.parametrize(
    "machines",
    [
        ((0, 2), (1,)),
        ((3, 0), (1, 2)),
        ((0,), (4, 1, 2, 3)),
        ((0, 1, 5), (2,), (3, 4)),
        ((0,), (1,), (2,), (3, 4)),
    ],
)
def test_only_one_sum_from_each_machine_crosses_the_network(machines):
    size, count = sum(map(len, machines)), len(machines)
    for nbytes in (0, 1, 64 * count + 1, 64 * count * 4 + 70, 64 * count * 7):
        every_plan = plans(size, ring, form(nbytes), machines=machines)
        for member in outcomes(every_plan):
            assert member.read(RESULT, nbytes) == summed(size, 0, nbytes)
    for ranks in machines:
        sends = [step for rank in ranks for step in every_plan[rank].lane(OUTBOUND) if step.action == SEND]
        assert (
            sum(step.amount for step in sends if step.target not in ranks)
            == 2 * nbytes * (count - 1) // count
        )


@every_size
@pytest.mark.parametrize("nbytes", [0, 1, 270])
def test_the_other_collectives(size, nbytes):
    for root in range(size):
        for member in outcomes(plans(size, chain, nbytes, root)):
            assert member.read(RESULT, nbytes) == copied(root, 0, nbytes)
        for member in outcomes(plans(size, confirmed_chain, nbytes, root, False)):
            assert member.rank == root or member.read(RESULT, nbytes) == copied(root, 0, nbytes)
        for member in outcomes(plans(size, reduce_along, form(nbytes), root)):
            assert member.rank != root or member.read(extra(0), nbytes) == summed(size, 0, nbytes)
    for member in outcomes(plans(size, circulate, nbytes)):
        assert all(member.read(RESULT + r * nbytes, nbytes) == copied(r, 0, nbytes) for r in range(size))
    for member in outcomes(plans(size, reduce_chunks, form(nbytes))):
        assert member.read(extra(0), nbytes) == summed(size, member.rank * nbytes, nbytes)
    for member in outcomes(plans(size, pairwise, ((nbytes,),) * size, ((nbytes,),) * size)):
        start = member.rank * nbytes
        assert all(member.read(extra(rank), nbytes) == copied(rank, start, nbytes) for rank in range(size))


@pytest.mark.parametrize("size", [33, 64])
def test_the_largest_groups(size):
    assert interpret(plans(size, meet), buffered=False)[0].memory == {}
    assert interpret(plans(size, doubling, form(9)), buffered=False)[-1].read(RESULT, 9) == summed(size, 0, 9)


def test_over_4_gib_takes_bounded_staging_and_the_fewest_bytes():
    nbytes = (5 << 30) // (4 * SEGMENT) * 4 * SEGMENT
    plan = build(Place(1, (0, 1, 2, 3)), reduce_everywhere, form(nbytes))
    assert plan.result_bytes == nbytes
    assert plan.staging_bytes <= 4 << 20
    assert sum(step.amount for step in plan.lane(OUTBOUND) if step.action == SEND) == nbytes * 3 // 2


def test_a_window_of_segments_leaves_before_any_answer():
    plan = build(Place(0, (0, 1, 2), 64, 5), ring, form(64 * 3 * 5))
    assert [step.after > 0 for step in plan.lane(OUTBOUND)][:6] == [False] * 5 + [True]


def early_write(plan):
    plan.copy(INBOUND, RESULT, INPUT, 8)
    meet(plan)


def one_hop(plan):
    plan.send(plan.place.neighbour(1), INPUT, 0)
    plan.receive(plan.place.neighbour(-1), plan.slot(0), 0)


def receive_over_the_send(plan):
    slot = plan.slot(8)
    plan.copy(OUTBOUND, slot, INPUT, 8)
    plan.send(plan.place.neighbour(1), slot, 8)
    plan.receive(plan.place.neighbour(-1), slot, 8)


@pytest.mark.parametrize(
    ("schedule", "complaint"),
    [
        (early_write, "RESULT without proof"),
        (one_hop, "finished without"),
        (receive_over_the_send, "deadlock"),
    ],
)
def test_the_interpreter_catches_bad_schedules(schedule, complaint):
    with pytest.raises(AssertionError, match=complaint):
        interpret(plans(3, schedule), buffered=False)


def test_the_interpreter_catches_lanes_that_do_not_wait():
    def hasty(plan):
        outbound = b"".join(INSTRUCTION.pack(*step._replace(after=0)) for step in plan.lane(OUTBOUND))
        return replace(plan, outbound=outbound)

    with pytest.raises(AssertionError, match=r"never written|without proof"):
        interpret([hasty(plan) for plan in plans(3, ring, form(500))], buffered=True)
