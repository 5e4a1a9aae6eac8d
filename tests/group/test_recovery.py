"""Result repair, and what the program's own threads, handlers and signals can do to a group."""

import contextlib
import logging
import random
import signal
import threading

import numpy as np
import pytest

import ringlet
from lab import listen, report, results, wait_until
from ringlet._collectives import LinkBroken
from ringlet._group.data_links import DataLinks


def fall_behind():
    with ringlet.join(size=2, elastic=True) as group:
        group.barrier()
        report("linked")
        listen()
        x = np.arange(500.0) * (group.rank + 1)
        group.all_reduce(x)
        assert x.tolist() == list(range(0, 1500, 3))
        x[:] = -1
        report("returned")
        assert (group.all_reduce(np.ones(100_000)) == 2).all()
        return group._dispatcher.engine.stats.repairs > 0


def test_a_member_that_missed_a_result_fetches_it_from_one_that_has_moved_on(lab):
    hosts = lab.hosts(2)
    ahead, behind = processes = [host.start(fall_behind) for host in hosts]
    for process in processes:
        process.expect("linked")
    hosts[1].firewall("meta length > 1000 drop")
    behind.tell()
    ahead.tell()
    ahead.expect("returned")
    hosts[1].reset_connections()
    hosts[1].firewall()
    assert results(processes) == [False, True]


def miss_the_end(call):
    execute, values = DataLinks.execute, np.arange(1 << 19)

    def break_at_the_end(*arguments):
        DataLinks.execute = execute
        execute(*arguments)
        listen()
        raise LinkBroken(0, "as planned")

    with ringlet.join(size=2) as group:
        report("rank", group.rank)
        if group.rank:
            DataLinks.execute = break_at_the_end
        x = getattr(group, call)(values * (1 - group.rank))
        assert np.array_equal(x, values)
        x[:] = -1
        report("returned")
        assert (getattr(group, call)(x + group.rank) == -1).all()
        return group._dispatcher.engine.stats.repairs


@pytest.mark.parametrize("call", ["broadcast", "all_reduce"])
def test_a_large_result_on_one_machine_is_repaired_though_no_member_keeps_a_copy(local, call):
    processes = [local.start(miss_the_end, call) for _ in range(2)]
    root, behind = sorted(processes, key=lambda process: process.expect("rank"))
    root.expect("returned")
    behind.tell()
    assert results([root, behind]) == [0, 1]


def close_twice(late):
    with ringlet.join(size=2) as group:
        if late:
            listen()
            return group.all_reduce(np.ones(1))[0]
        future = group.all_reduce_async(np.ones(1))
        threading.Thread(target=group.close, daemon=True).start()
        wait_until(lambda: "closed" in repr(group))
        report("closing")
    return future.result(0)[0]


def test_a_second_close_waits_for_the_first(local):
    early, late = processes = [local.start(close_twice, late) for late in (False, True)]
    early.expect("closing")
    late.tell()
    assert results(processes) == [2, 2]


def log_badly(victim):
    class Handler(logging.Handler):
        def emit(self, record):
            if "has died" in record.getMessage():
                report("nodes", len(group._dispatcher.engine.topology().nodes))
            raise OSError("the disk is full")

    with ringlet.join(size=2, elastic=True) as group:
        logging.getLogger("ringlet").addHandler(Handler())
        group.barrier()
        if victim:
            report("ready")
            listen()
        return group.all_reduce(np.ones(1))[0]


def test_a_log_handler_may_ask_about_the_group_and_may_fail(local):
    survivor, victim = [local.start(log_badly, victim) for victim in (False, True)]
    victim.expect("ready")
    victim.kill()
    assert survivor.expect("nodes", 20) and survivor.result() == 1


def interrupt_everywhere():
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    moments = random.Random(1)
    with ringlet.join(size=1) as group:
        node = group._dispatcher.engine.node
        for _ in range(1500):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 4e-4))
                # Python drops an interrupt that lands in a finalizer, so this may end without one.
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    node.call(lambda: None)
                    node.wait(lambda: True)
                signal.setitimer(signal.ITIMER_REAL, 0)
        return node.call(lambda: "alive")


def test_ctrl_c_at_any_point_of_a_wait_leaves_no_lock_held(local):
    assert local.start(interrupt_everywhere).result(30) == "alive"
