"""Arguments, signatures, and the memory around a run."""

import signal
import sys

import numpy as np
import psutil
import pytest

from ringlet import _collectives as collectives
from ringlet._collectives import AllReduce, Broadcast, Workspace, communicator, leaves
from ringlet._dtypes import BFLOAT16
from tests.collectives.harness import Cluster

LONE = ("",)
X = np.zeros((4, 2), "f4")


def reduce(array, op="sum", weight=None, layout=LONE):
    return AllReduce([array], [array], layout, op, weight)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "use op='sum'", lambda: reduce(X.astype("i4"), "mean")),
        (TypeError, "newbyteorder", lambda: reduce(X.astype(">f4"))),
        (TypeError, "not supported for complex64", lambda: reduce(X.astype("c8"), "max")),
        (TypeError, "not supported for float32", lambda: reduce(X, "band")),
        (TypeError, "not supported for datetime", lambda: reduce(np.zeros(2, "M8[s]"))),
        (TypeError, "references", lambda: collectives.AllGather([X.astype(object)], LONE)),
        (TypeError, "a number", lambda: reduce(X, "mean", "1")),
        (TypeError, "a rank", lambda: Broadcast([X], [X], LONE, 0.0)),
        (TypeError, "uint8", lambda: collectives.AllToAllBytes([X], [X])),
        (ValueError, "one of sum", lambda: reduce(X, "avg")),
        (ValueError, "only to op='mean'", lambda: reduce(X, "sum", 1)),
        (ValueError, "finite", lambda: reduce(X, "mean", -1)),
        (ValueError, "finite", lambda: reduce(X, "mean", np.nan)),
        (ValueError, "read-only", lambda: reduce(np.broadcast_to(X, X.shape))),
        (ValueError, "shape or dtype", lambda: AllReduce([X], [X.T], LONE, "sum")),
        (ValueError, "a rank", lambda: Broadcast([X], [X], LONE, -1)),
        (ValueError, "from 0 to 1", lambda: Broadcast([X], [X], LONE, 2).begin("ab")),
        (ValueError, "cannot split", lambda: collectives.ReduceScatter([X], LONE, "sum", 3)),
        (ValueError, "cannot split", lambda: collectives.AllToAll([np.array(1)], LONE, 1)),
        (ValueError, "the group has 3", lambda: collectives.AllToAll([X], LONE, 2).begin("abc")),
        (ValueError, "for each rank", lambda: collectives.AllToAllBytes([X.view("u1")], [])),
    ],
)
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_different_calls_have_different_signatures():
    operations = [
        *(reduce(x) for x in (X, X.T, X.ravel(), X.view("i4"), X.astype("f2"), X.astype("u2"))),
        reduce(X.astype("u2").view(BFLOAT16)),
        reduce(X, "mean"),
        reduce(X, "mean", 1),
        reduce(X, layout=("['a']",)),
        *(Broadcast([X], [X], LONE, root) for root in (0, 1)),
        collectives.AllGather([X], LONE),
        *(collectives.ReduceScatter([X], LONE, op, 2) for op in ("sum", "max")),
        collectives.AllToAll([X], LONE, 2),
        collectives.AllToAllBytes([X.view("u1")], [X]),
        collectives.Barrier(),
    ]
    assert len({operation.signature for operation in operations}) == len(operations)
    assert reduce(np.asfortranarray(X), "mean", 1).signature == reduce(X, "mean", 2).signature


def test_a_call_describes_itself():
    assert (reduce(X).kind, reduce(X).nbytes) == ("all_reduce", 32)
    assert reduce(X).call == "all_reduce(float32[4, 2], op=sum)"
    tree = AllReduce([X] * 1000, [X] * 1000, tuple(f"[{index}]" for index in range(1000)), "max")
    assert tree.call == "all_reduce(1000 arrays of 32000 bytes in all, op=max)"
    assert tree.leaves[7] == "[7]: float32[4, 2]"


def test_the_cache_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(communicator, "CACHED_PLANS", 2)
    built = []

    def schedule(builder, name):
        built.append(name)

    with Cluster(1) as cluster:
        for name in "aabaca":
            cluster.comms[0].plan(schedule, name)
    assert built == list("abca")


def test_the_result_survives_growth():
    workspace = Workspace()
    expected = np.random.default_rng(0).bytes(20 << 20)
    for nbytes in (0, 5, 5000, 20 << 20):
        workspace.result(nbytes)[:] = expected[:nbytes]
        assert len(workspace.result(3 * nbytes + 1)) == 3 * nbytes + 1
        assert workspace.read(0, nbytes) == expected[:nbytes]
    with pytest.raises(ValueError, match="the result has"):
        workspace.read(61 << 20, 1)
    workspace.close()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere released pages stay resident until needed")
def test_growth_releases_the_old_buffer_even_if_a_view_is_kept():
    workspace, nbytes = Workspace(), 64 << 20
    old = np.frombuffer(workspace.result(nbytes), "u1")
    old[:] = 1
    before = psutil.Process().memory_info().rss
    assert np.frombuffer(workspace.result(4 * nbytes), "u1")[:nbytes].min() == 1
    assert psutil.Process().memory_info().rss - before < nbytes / 2


@pytest.mark.parametrize("scatter", list(dict.fromkeys([leaves.scatter, leaves.scatter_with_numpy])))
def test_scatter_is_all_or_nothing(scatter):
    grid = np.zeros((300, 40, 50), "i4")
    targets = [plane.T[::-1] for plane in grid]
    flat = np.arange(1, grid.size + 1, dtype="i4")
    with pytest.raises(ValueError):
        scatter(flat[:-1].data.cast("B"), targets)
    assert not grid.any()

    # A handler runs wherever Ctrl-C could be raised. The clock is CPU time, as pytest-timeout has the other.
    seen = []
    previous = signal.signal(signal.SIGVTALRM, lambda *_: seen.append((grid[0].all(), grid[-1].all())))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        while seen.count((True, True)) < 10:
            grid.fill(0)
            scatter(flat.data.cast("B"), targets)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert (True, False) not in seen
    assert np.array_equal(np.ravel(targets), flat)
