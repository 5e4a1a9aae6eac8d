"""A small all-reduce that has run before takes a shorter way, and keeps every guarantee."""

import contextlib
import itertools
import json
import threading
import weakref

import numpy as np
import pytest

import ringlet
from lab import listen, needs_module, report, results
from ringlet._group.dispatcher import Dispatcher
from ringlet._group.runner import Runner
from tests.group.test_faults import await_progress


def count_repeats():
    """A list that gains an entry for each call that took the shorter way."""
    taken, repeat = [], Dispatcher.repeat

    def counted(*arguments):
        done = repeat(*arguments)
        taken.extend([None] * done)
        return done

    Dispatcher.repeat = counted
    return taken


def repeat_in_many_ways(size):
    taken, total = count_repeats(), size * (size + 1) // 2
    with ringlet.join(size=size) as group:
        own = group.rank + 1
        for turn in range(4):
            for shape, dtype in ((), "f8"), (6, "f4"), (6, "i4"), ((2, 3), "f4"), (0, "f4"), (5000, "f2"):
                for op, expected in ("sum", total * turn), (ringlet.ReduceOp.MAX, size * turn):
                    x = np.full(shape, own * turn, dtype)
                    assert group.all_reduce(x, op) is x and (x == expected).all()
            # The result buffer moves, and the ring is settled.
            assert (group.all_reduce(np.ones(100_000 << turn)) == size).all()
        assert len(taken) == 3 * 12

        # One member's call is prepared, and the others' are not.
        x = np.full(6, own, "f4")
        group.all_reduce_async(x).result() if group.rank else group.all_reduce(x)
        assert (x == total).all()
        wide = np.full(12, own, "f4")
        group.all_reduce(wide[::2])
        assert wide.tolist() == [total, own] * 6

        # It keeps its place behind a queued call, which would otherwise meet it on another member.
        first, second = np.full(6, own, "f4"), np.full(6, 10 * own, "f4")
        future = group.all_reduce_async(first)
        group.all_reduce(second)
        assert future.done() and (first == total).all() and (second == 10 * total).all()

        x.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            group.all_reduce(x)
        x = np.ones(6, "f4" if group.rank else "i4")
        with pytest.raises(ringlet.MismatchError, match=r"int32\[6\]"):
            group.all_reduce(x)
        assert (x == 1).all()

        group.all_reduce(np.ones(6))
        before, count = group.metrics_snapshot(), len(taken)
        kept = [weakref.ref(group.all_reduce(np.ones(6))) for _ in range(3)]
        after = group.metrics_snapshot()
        assert len(taken) == count + 3 and not any(each() for each in kept)
        assert (after.operations - before.operations, after.input_bytes - before.input_bytes) == (3, 144)
    with pytest.raises(ringlet.RingletError, match="closed"):
        group.all_reduce(np.ones(6))
    return True


@pytest.mark.parametrize(("size", "kernels"), [(2, ""), (3, "numpy")])
def test_repeated_calls_give_what_first_calls_do(local, size, kernels):
    environments = [{"RINGLET_KERNELS": kernels} if kernels and not rank else {} for rank in range(size)]
    assert all(results([local.start(repeat_in_many_ways, size, env=env) for env in environments]))


def test_a_repeated_call_on_a_tensor_counts_as_a_change_to_it(monkeypatch):
    needs_module("torch")
    import torch

    monkeypatch.setattr(Dispatcher, "repeat", Dispatcher.repeat)
    taken = count_repeats()
    with ringlet.join(size=1) as group:
        for _ in range(3):
            weight = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
            loss = (weight * weight).sum()
            assert group.all_reduce(weight) is weight
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert len(taken) == 2


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("signal", ["interrupt", "close"])
def test_a_signal_just_after_the_commit_gives_the_result_or_an_error(monkeypatch, repeated, signal):
    complete = Runner.complete

    def signalled(*arguments):
        result = complete(*arguments)
        if signal == "interrupt":
            raise KeyboardInterrupt
        group.close()
        return result

    with ringlet.join(size=1) as group:
        group.all_reduce(np.zeros(3 if repeated else 4))
        monkeypatch.setattr(Runner, "complete", signalled)
        x = np.ones(3)
        with contextlib.suppress(KeyboardInterrupt, ringlet.RingletError):
            group.all_reduce(x)
        assert (x == 1).all()
        with pytest.raises(ringlet.RingletError, match=r"cut an operation short|closed"):
            group.all_reduce(x)


def test_each_repeated_call_is_traced(monkeypatch, tmp_path):
    monkeypatch.setenv("RINGLET_TRACE", str(tmp_path / "trace.json"))
    with ringlet.join(size=1) as group:
        for _ in range(3):
            group.all_reduce(np.ones(3))
    events = json.loads((tmp_path / "trace.json").read_text())
    assert [event["name"] for event in events].count("all_reduce") == 3


def repeat_until_told():
    taken, told = count_repeats(), threading.Event()
    threading.Thread(target=lambda: (listen(), told.set()), daemon=True).start()
    with ringlet.join(size=3, elastic=True) as group:
        for turn in itertools.count():
            x = np.array([turn, 1, told.is_set()])
            group.all_reduce(x)
            assert x[:2].tolist() == [turn * group.size, group.size]
            if x[2]:
                return turn, group.size, len(taken) > 0.9 * turn
            if turn % 100 == 0:
                report("round", group.metrics_snapshot().view_changes)


def test_a_repeated_call_goes_on_through_resets_and_a_kill(lab):
    hosts = lab.hosts(3)
    processes = [host.start(repeat_until_told) for host in hosts]
    changes = await_progress(processes[0])
    for turn in range(6):
        assert hosts[turn % 3].reset_connections()
        changes = await_progress(processes[0], changes + 1)
    processes.pop().kill()
    await_progress(processes[0], changes + 1)
    processes[0].tell()
    first, second = results(processes)
    assert first == second and list(first[1:]) == [2, True]
