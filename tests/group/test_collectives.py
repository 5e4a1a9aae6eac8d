"""Collectives between real processes on hosts that find each other by multicast."""

import hashlib

import numpy as np
import pytest

import ringlet
from lab import results

DTYPES = ["float16", "float32", "float64", "int16", "uint32", "int64"]
REFERENCES = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "prod": np.prod}


def contribution(rank, length, dtype):
    """Small enough that every sum and product of up to eight is exact, in whatever order."""
    values = np.random.default_rng([rank, length]).integers(1, 3, length)
    return (values if np.dtype(dtype).kind == "u" else values * (-1) ** rank).astype(dtype)


def everything(size):
    with ringlet.join(size=size) as group:
        rank, ranks = group.rank, range(size)
        for length in 0, 1, size - 1, size + 1, 1000, 300_001:
            for dtype in DTYPES if length in (1000, size + 1) else DTYPES[:2]:
                stack = np.stack([contribution(r, length, dtype) for r in ranks]).astype(np.float64)
                for op in REFERENCES if length < 2000 else ["sum"]:
                    if op == "mean" and "int" in dtype:
                        continue
                    x = contribution(rank, length, dtype)
                    assert group.all_reduce(x, op) is x
                    tolerance = 4 * np.finfo(dtype).eps if op == "mean" else 0
                    np.testing.assert_allclose(x, REFERENCES[op](stack, axis=0), rtol=0, atol=tolerance)

        noise = [np.random.default_rng(r).standard_normal(500_000, np.float32) for r in ranks]
        mean = group.all_reduce(noise[rank].copy(), ringlet.ReduceOp.MEAN)
        np.testing.assert_allclose(mean, np.mean(noise, axis=0, dtype=np.float64), atol=1e-5)
        weighted = group.all_reduce(noise[rank].copy(), "mean", weight=rank + 1)
        np.testing.assert_allclose(
            weighted, np.average(noise, axis=0, weights=np.arange(size) + 1), atol=1e-5
        )
        with pytest.raises(ValueError, match="weight is 0"):
            group.all_reduce(np.ones(3), "mean", weight=0)
        assert (group.all_reduce(np.full(70_000, 60_000, np.float16), "mean") == 60_000).all()

        base = np.arange(24.0).reshape(4, 6) * (rank + 1)
        tree = {"strided": base[::-1, ::2], "list": [np.array(rank), np.ones(5, np.float32)]}
        group.all_reduce(dict(reversed(tree.items())) if rank else tree)
        total = size * (size + 1) // 2
        np.testing.assert_array_equal(base, np.arange(24.0).reshape(4, 6) * np.tile([total, rank + 1], 3))
        assert tree["list"][0] == total - size and (tree["list"][1] == size).all()

        words = group.broadcast(np.array([f"from {rank}"] * 3), root=size - 1)
        assert list(words) == [f"from {size - 1}"] * 3
        assert group.all_gather(np.array([[rank, -rank]])).tolist() == [[[r, -r]] for r in ranks]
        parts = np.arange(2 * size) + 100 * rank
        expected = size * np.arange(2 * rank, 2 * rank + 2) + 100 * (total - size)
        np.testing.assert_array_equal(group.reduce_scatter(parts), expected)
        assert group.all_to_all(parts).tolist() == [100 * r + 2 * rank + i for r in ranks for i in (0, 1)]

        futures = [group.all_reduce_async(np.full(10**i, i + rank)) for i in range(6)]
        group.barrier()
        assert [future.result(0)[0] for future in futures] == [size * i + total - size for i in range(6)]
        assert futures[0].members == group.members

        metrics = group.metrics_snapshot()
        assert metrics.sent_bytes > mean.nbytes and metrics.input_bytes > 2 * mean.nbytes
        return rank, [member.name for member in group.members], hashlib.sha256(mean).hexdigest()


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_every_collective_matches_an_independent_result(lab, size):
    hosts = lab.hosts(size)
    ranks, names, digests = zip(*results([host.start(everything, size) for host in hosts]), strict=True)
    assert sorted(ranks) == list(range(size))
    assert all(listed == names[0] for listed in names) and len(set(digests)) == 1
    assert [names[0][rank] for rank in ranks] == [host.name for host in hosts]


def mismatches():
    with ringlet.join(size=3) as group:
        odd = group.rank == 1
        many = {f"layer{i}": np.ones(3 if odd and i == 7 else 2) for i in range(20)}
        calls = [
            (np.ones(8, np.int32 if odd else np.float32), group.all_reduce),
            (np.ones(2_000_000 if odd else 8), group.all_reduce),
            (np.ones((2, 4) if odd else (4, 2)), group.all_reduce),
            (np.ones(8), lambda x: group.all_reduce(x, "max" if odd else "sum")),
            (np.ones(8), group.broadcast if odd else group.all_reduce),
            (np.ones(8), lambda x: group.broadcast(x, root=int(odd))),
            (np.ones(8), lambda x: group.all_reduce({"b" if odd else "a": x})),
            (many["layer0"], lambda x: group.all_reduce(many)),
        ]
        messages = []
        for x, call in calls:
            with pytest.raises(ringlet.MismatchError) as caught:
                call(x)
            assert (x == 1).all()
            messages.append(str(caught.value))
            assert group.all_reduce(np.array([group.rank])) == 3, "the group goes on"
        return group.members[1].name, messages


def test_members_that_differ_all_get_an_error_that_names_both_calls(lab):
    hosts = lab.hosts(3)
    telling = [
        ("int32[8]", "float32[8]"),
        ("[2000000]", "[8]"),
        ("[2, 4]", "[4, 2]"),
        ("op=max", "op=sum"),
        ("broadcast(", "all_reduce("),
        ("root=1", "root=0"),
        ("['b']", "['a']"),
        ("['layer7']: float64[3]", "['layer7']: float64[2]"),
    ]
    for odd_one, messages in results([host.start(mismatches) for host in hosts]):
        for message, (odd_call, common_call) in zip(messages, telling, strict=True):
            assert odd_call in message and common_call in message and odd_one in message
            assert sum(host.name in message for host in hosts) >= 2


def messages():
    with ringlet.join(size=3) as group:
        rank = group.rank
        after, before = (rank + 1) % 3, (rank - 1) % 3
        for tag in 5, 5, 9:
            group.send({"tag": np.array(tag), "from": np.full((2, 3), rank).T}, after, tag=tag)
        for tag in 9, 5, 5:
            got = group.recv({"tag": np.array(0), "from": np.empty((3, 2), int)}, before, tag=tag)
            assert got["tag"] == tag and (got["from"] == before).all()

        # More than a receiver will hold unclaimed.
        if rank == 0:
            group.send_async(np.arange(9_000_000), 1).result()
            group.send(np.ones(3), 2)
        elif rank == 1:
            future = group.recv_async(np.empty(9_000_000, int), None)
            assert (future.result() == np.arange(9_000_000)).all() and future.members == group.members[:1]
        else:
            x = np.zeros(4)
            with pytest.raises(ringlet.MismatchError, match=r"sent \(float64\[3\]\).*float64\[4\]"):
                group.recv(x, 0)
            assert not x.any()
        group.barrier()

        # Two members can go on talking after the third has left.
        if rank < 2:
            with pytest.raises(ringlet.PeerLost, match="no longer in the group"):
                group.recv(np.zeros(1), 2)
            group.send(np.array([rank]), 1 - rank)
            assert group.recv(np.array([-1]), 1 - rank) == 1 - rank
        return rank


def test_send_and_recv(local):
    assert sorted(results([local.start(messages) for _ in range(3)])) == [0, 1, 2]


def callback_that_waits():
    with ringlet.join(size=2) as group:
        outcome = ringlet.Future(lambda job: job())

        def follow_up(future):
            outcome.set_result(group.all_reduce_async(future.result()).result())

        group.all_reduce_async(np.ones(1_000_000)).add_done_callback(follow_up)
        return outcome.result(30)[0]


def test_a_callback_may_start_an_operation_and_wait_for_it(local):
    assert results([local.start(callback_that_waits) for _ in range(2)]) == [4, 4]


def test_a_group_of_one_needs_no_network_and_no_keys(ringlet_home):
    with ringlet.join(size=1) as group:
        assert (group.rank, group.size) == (0, 1)
        assert group.all_reduce(np.arange(3.0), "mean").tolist() == [0, 1, 2]
        assert group.all_gather(np.arange(2)).tolist() == [[0, 1]]
        for call, error in [
            (lambda: group.all_reduce(np.ones(1), "median"), ValueError),
            (lambda: group.all_reduce([1.0]), TypeError),
            (lambda: group.all_reduce(np.ones(1), compression="int8"), TypeError),
            (lambda: group.broadcast(np.ones(1), root=1), ValueError),
            (lambda: group.send(np.ones(1), 0), ValueError),
            (lambda: group.steps(-1), ValueError),
        ]:
            with pytest.raises(error):
                call()
        group.barrier()
    with pytest.raises(ringlet.RingletError, match="closed"):
        group.barrier_async()
    assert not ringlet_home.exists() or not list(ringlet_home.iterdir())
