"""The loop of `steps` in programs that do not take the straight path through it."""

import gc
import logging
import time

import numpy as np
import pytest

import ringlet
from lab import listen, report, results, wait_until
from lab.trainer import await_members, finish, train
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._membership.core import MAX_ENDED_SUBGROUPS
from ringlet._training.loop import admission


def test_a_newcomer_with_another_schedule_does_not_break_the_group(lab):
    hosts = lab.hosts(2)
    loop = {"checkpoint": hosts[0].directory / "saved", "checkpoint_every": 3, "drift_every": 2}
    member = hosts[0].start(train, size=1, length=10, loop=loop)
    member.expect("step")
    newcomer = hosts[1].start(train, length=10, loop={"drift_every": 5})
    first = await_members(newcomer, *hosts)["index"]
    while newcomer.expect("step")["index"] < first + 10:
        pass
    finish(member, newcomer)


def come_twice():
    with ringlet.join(elastic=True, timeout=15, stall_timeout=15) as group:
        with pytest.raises(ringlet.MismatchError):
            next(group.steps(1, {"weights": np.zeros(3)}))
        state = {"weights": np.zeros(64), "ballast": np.zeros(0, np.uint8)}
        return next(group.steps(10**9, state)).index


def test_a_newcomer_that_was_refused_can_try_again(local):
    member = local.start(train, size=1, length=10)
    member.expect("step")
    assert local.start(come_twice).result() > 0
    finish(member)


def dawdle():
    admission.REPORT_AFTER = 0.3
    logging.basicConfig()
    with ringlet.join(size=2, elastic=True) as group:
        for step in group.steps(2):
            with step:
                group._dispatcher.runner("")._scope._wishes |= step.index == 0  # As if a newcomer had come.
                group.barrier()
                if step.index == 0:
                    report("rank", group.rank)
                    if group.rank == 1:
                        listen()


def test_a_long_pause_names_the_member_that_has_not_ended_its_step(local):
    processes = [local.start(dawdle) for _ in range(2)]
    leader, dawdler = sorted(processes, key=lambda process: process.expect("rank"))
    leader.expect_output("to end the step")
    dawdler.tell()
    results(processes)


def alone(directory):
    with ringlet.join(size=1, elastic=True) as group:
        with pytest.raises(ringlet.Evicted):
            for step in group.steps(2):
                with step:
                    raise ringlet.Evicted("from another group")

        abandoned = group.steps(5)
        next(abandoned)
        for _ in group.steps(1, {"w": np.zeros(2)}, checkpoint=directory):
            del abandoned
            gc.collect()
            assert group._dispatcher.node.call(lambda: group._dispatcher.node._core.schema)

        with pytest.raises(ringlet.MismatchError, match=r"checkpoint of step 1.*'w'.*another directory"):
            next(group.steps(2, {"w": np.zeros(3)}, checkpoint=directory))


def test_a_foreign_eviction_an_abandoned_loop_and_a_checkpoint_that_does_not_fit(local, tmp_path):
    local.start(alone, tmp_path / "saved").result()


def queue_behind_a_loss():
    with ringlet.join(size=3, elastic=True) as group:
        group.barrier()
        report("rank", rank := group.rank)
        if rank != 0:
            listen()
        if rank == 2:
            return None
        first = group.barrier_async()
        if rank == 1:
            first.result()  # So this member calls knowing of the loss, and the other does not.
        parts = [group.reduce_scatter_async(np.full(6, value)) for value in (1.0, 10.0)]
        report("queued")
        return [part.result(20).tolist() for part in parts]


def test_queued_operations_are_cut_for_the_size_at_their_turn(local):
    processes = [local.start(queue_behind_a_loss) for _ in range(3)]
    early, late, leaver = sorted(processes, key=lambda process: process.expect("rank"))
    early.expect("queued")
    leaver.tell()
    late.tell()
    assert results([early, late]) == [[[2] * 3, [20] * 3]] * 2


def pass_notes():
    """In step 1 the notes to and from the member that is cut off go unclaimed."""
    note = np.zeros(1)
    with ringlet.join(size=3, elastic=True, silence_timeout=1.5) as group:
        for step in group.steps(10**9, drift_every=None):
            with step:
                group.barrier()
                if step.index and group.size == 3:
                    peers = [rank for rank in range(3) if rank != group.rank]
                    for peer in peers:
                        group.send(np.full(1, float(step.index)), peer)
                    if step.index > 1:
                        return [group.recv(note, peer)[0] - step.index for peer in peers]
                    group.barrier()
                    report("sent")
                    listen()
                    group.barrier()
                    group.recv(note, 1 - group.rank)
                    report("went on")
                time.sleep(0.02)


def test_messages_from_before_an_eviction_are_not_received_after_it(lab):
    hosts = lab.hosts(3)
    processes = [host.start(pass_notes) for host in hosts]
    for process in processes:
        process.expect("sent")
    hosts[2].cut()
    for process in processes:
        process.tell()
    processes[0].expect("went on")
    hosts[2].heal()
    assert results(processes) == [[0, 0]] * 3


def await_any_sender():
    with ringlet.join(size=1, elastic=True) as group:
        future = group.recv_async(np.zeros(1), None) if group.admitted else None
        report("started")
        for step in group.steps(10**9):
            with step:
                group.barrier()
                if group.size == 2:
                    return future.result(30)[0] if future else group.send(np.full(1, 7.0), 0)
                time.sleep(0.02)


def test_a_receive_from_anyone_takes_a_later_newcomers_message(local):
    first = local.start(await_any_sender)
    first.expect("started")
    assert results([first, local.start(await_any_sender)]) == [7, None]


def make_subgroups():
    with ringlet.join(size=2) as group:
        dispatcher = dispatcher_of(group)
        for number in range(40):
            subgroup = dispatcher.subgroup(str(number), [0, 1])
            assert Collectives(subgroup).all_reduce(np.ones(1)) == 2
            subgroup.leave(10)
            wait_until(lambda: subgroup.runner("").membership.ended)  # noqa: B023
        return len(dispatcher._subgroups), len(dispatcher.engine._links), len(dispatcher.node._core.subgroups)


def test_subgroups_that_were_left_are_freed(local):
    assert results([local.start(make_subgroups) for _ in range(2)]) == [[1, 2, MAX_ENDED_SUBGROUPS + 1]] * 2
