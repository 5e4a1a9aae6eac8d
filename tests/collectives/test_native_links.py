"""What only the C executor has: shared memory, and stripes over several sockets."""

import itertools
import mmap
import socket

import numpy as np
import pytest

from lab import wait_until
from ringlet import _collectives as collectives
from ringlet._collectives.compression import CompressedAllReduce, Compression
from ringlet._collectives.leaves import scatter
from ringlet._network import shared_memory
from ringlet._network.security import records
from ringlet._network.security.session import Segment
from ringlet._network.shared_memory import SEGMENT_BYTES
from tests.collectives.harness import EXECUTORS, Cluster, connection_pair

pytestmark = pytest.mark.skipif("c" not in EXECUTORS, reason="the C extension is not built")


class NativeCluster(Cluster):
    """Members with the same letter in `machines` share memory. The others have `paths` sockets."""

    def __init__(self, machines, paths=1, **options):
        super().__init__(len(machines), executors=["c"], **options)
        self.machines, self.paths = machines, paths
        for comm, machine in zip(self.comms, machines, strict=True):
            comm.machine = machine
        for rank in range(len(machines)):
            for peer in range(rank):
                ends = self.session(rank, peer), self.session(peer, rank)
                if machines[rank] == machines[peer]:
                    memory = mmap.mmap(-1, SEGMENT_BYTES)
                    ends[0].shared, ends[1].shared = Segment(memory, 0), Segment(memory, 1)
                    continue
                for path in range(1, paths):
                    for end, further in zip(ends, connection_pair(), strict=True):
                        end.further += (further.sock,)
                        self._sessions[id(end), path] = further


def check_collectives(cluster, count):
    size = len(cluster.members)
    inputs = np.random.default_rng(0).integers(-99, 99, (size, count)).astype("f4")
    for length in count, 1, count // 7:
        sums = inputs[:, :length].copy()
        cluster.run([collectives.AllReduce([row], [row], ("",), "sum") for row in sums])
        assert (sums == inputs[:, :length].sum(0)).all()
    means, weights = inputs.copy(), np.arange(size) + 1.0
    cluster.run(
        [collectives.AllReduce([x], [x], ("",), "mean", w) for x, w in zip(means, weights, strict=True)]
    )
    assert np.allclose(means, np.average(inputs, 0, weights), atol=1e-4)
    rough = inputs.copy()
    cluster.run([CompressedAllReduce(Compression("int8"), [row], [row], ("",), "sum") for row in rough])
    assert np.abs(rough - inputs.sum(0)).max() < size * size / 2
    gathered = cluster.run([collectives.AllGather([row], ("",)) for row in inputs])
    assert all(np.array_equal(stack, inputs) for [stack] in gathered)


@pytest.mark.parametrize(("machines", "paths"), [("aa", 1), ("aaa", 1), ("abab", 1), ("abaca", 2), ("ab", 3)])
@pytest.mark.parametrize("encrypt", [True, False])
def test_collectives_over_shared_memory_and_stripes(machines, paths, encrypt):
    with NativeCluster(machines, paths, encrypt=encrypt) as cluster:
        check_collectives(cluster, 1_300_003)


@pytest.mark.parametrize("lacks", ["memory", "a letterbox", None])
def test_members_on_one_machine_add_in_common_memory_only_if_all_have_it(monkeypatch, lacks):
    if lacks == "memory":
        monkeypatch.setattr(shared_memory, "hand_out", lambda *_: None)
    elif lacks:
        take, turns = shared_memory.Letterbox.take, itertools.count()
        monkeypatch.setattr(
            shared_memory.Letterbox, "take", lambda *given: take(*given) if next(turns) else None
        )
    with NativeCluster("aaaaa") as cluster:
        for count in 140_000, 700_001:
            inputs = np.random.default_rng(count).integers(-99, 99, (5, 3, count))
            trees = [[row[0].astype("f2"), row[1].astype("i8")[::-1]] for row in inputs]
            cluster.run([collectives.AllReduce(tree, tree, ("[0]", "[1]"), "sum") for tree in trees])
            total = inputs.sum(0)
            assert all((half == total[0]).all() and (whole == total[1, ::-1]).all() for half, whole in trees)
        assert {comm.common is None for comm in cluster.comms} == {bool(lacks)}
        assert (cluster.comms[0].sent(1) > 1 << 20) == bool(lacks)


def test_what_was_written_to_shared_memory_before_a_hang_up_is_read_and_then_the_link_breaks():
    with NativeCluster("aa") as cluster:
        first, second = (collectives.Barrier() for _ in range(2))
        waiting = cluster.start(0, first)
        wait_until(lambda: cluster.comms[0].awaited() == 1)
        cluster.start(1, second).result()
        cluster.session(1, 0).sock.close()
        waiting.result()
        with pytest.raises(collectives.LinkBroken, match="rank 1 broke"):
            cluster.start(0, collectives.Barrier()).result()


def test_small_operations_use_only_the_first_path():
    with NativeCluster("ab", 2) as cluster:
        cluster.session(0, 1).further[0].shutdown(socket.SHUT_RDWR)
        for x in np.ones((8, 2, 10_000), "f4"):
            cluster.run([collectives.AllReduce([row], [row], ("",), "sum") for row in x])
            assert (x == 2).all()
        with pytest.raises(collectives.LinkBroken):
            cluster.run([collectives.AllReduce([row], [row], ("",), "sum") for row in np.ones((2, 50_000))])


@pytest.mark.parametrize(("machines", "paths"), [("ab", 1), ("abc", 1), ("abcd", 2)])
def test_long_plans_give_the_same_results_across_changes_of_key(monkeypatch, machines, paths):
    monkeypatch.setattr(records, "RECORDS_PER_KEY", 50)
    with NativeCluster(machines, paths, segment=4096) as cluster:
        check_collectives(cluster, 200_003)


def test_a_link_that_takes_no_more_is_named():
    with NativeCluster("ab", segment=4096) as cluster:
        cluster.run([collectives.Barrier() for _ in range(2)])
        cluster.session(0, 1).sock.shutdown(socket.SHUT_WR)
        x = np.ones(1 << 20, "f4")
        with pytest.raises(collectives.LinkBroken, match="rank 1 broke: Broken pipe"):
            cluster.start(0, collectives.AllReduce([x], [x], ("",), "sum")).result()


@pytest.mark.parametrize("nbytes", [(8 << 20) + 1, (21 << 20) + 77])
def test_a_long_final_copy_is_whole(nbytes):
    flat, room = np.random.default_rng(0).bytes(nbytes + 5000), np.zeros(nbytes + 5010, np.uint8)
    with NativeCluster("a"):
        scatter(memoryview(flat), [room[3 : 3 + nbytes], room[3 + nbytes : -7]])
    assert room.tobytes() == bytes(3) + flat + bytes(7)
