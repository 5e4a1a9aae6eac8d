"""Every collective over real sockets, with segments so small that short inputs cross every boundary."""

import numpy as np
import pytest

from ringlet import _collectives as collectives
from ringlet._collectives import Missing
from ringlet._dtypes import BFLOAT16
from ringlet._errors import MismatchError
from tests.collectives.harness import EXECUTORS, Cluster

LONE = ("",)
GROUPS = [(size, EXECUTORS, size != 4) for size in (1, 2, 3, 4, 5, 8)]
GROUPS += [(size, [name], encrypt) for name in EXECUTORS for size, encrypt in ((2, False), (3, True))]


@pytest.fixture(params=GROUPS, ids=lambda g: f"{g[0]}-{'+'.join(g[1])}-{'sealed' if g[2] else 'clear'}")
def cluster(request):
    size, executors, encrypt = request.param
    order = np.random.default_rng(size).permutation(size).tolist()
    with Cluster(size, order=order, executors=executors, encrypt=encrypt, segment=256, window=3) as cluster:
        yield cluster


def values(cluster, shape, dtype, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.integers(0, 3, shape)).astype(dtype) for _ in cluster.members]


def layout_of(tree):
    return tuple(f"[{index}]" for index in range(len(tree)))


def reduce_trees(cluster, trees, op, weights=None):
    weights = weights or [None] * len(trees)
    pairs = zip(trees, weights, strict=True)
    cluster.run([collectives.AllReduce(tree, tree, layout_of(tree), op, weight) for tree, weight in pairs])


def reduce(cluster, arrays, op, weights=None):
    reduce_trees(cluster, [[array] for array in arrays], op, weights)


def awkward_tree(seed):
    def fresh(shape, dtype):
        return np.asarray(rng.integers(0, 9, shape)).astype(dtype)

    rng = np.random.default_rng(seed)
    unaligned = np.frombuffer(bytearray(8 * 40 + 1), np.float64, offset=1)
    unaligned[:] = fresh(40, "f8")
    return [
        fresh(7, "i1"),
        fresh((9, 31), "f4").T,
        fresh((), "f8"),
        fresh((6, 5, 14), "f2")[::-1, 1:4, ::3],
        fresh((0, 3), "f4"),
        fresh((12, 40), "i8")[::2, 3:33],
        unaligned,
        fresh(101, "c8")[::-2],
        *(fresh(3, "f4") for _ in range(40)),
    ]


def test_sums_of_every_length(cluster):
    size = len(cluster.members)
    for length in (0, 1, size - 1, size + 1, 64, 65, 64 * size + 1, 2500):
        arrays = values(cluster, length, "f4", length)
        expected = np.sum(arrays, axis=0)
        reduce(cluster, arrays, "sum")
        assert all(np.array_equal(array, expected) for array in arrays)


def test_reductions_and_types(cluster):
    cases = [("sum", np.add, "f2 f8 i1 u8 c16"), ("prod", np.multiply, "f4 i4"), ("min", np.minimum, "f2 i2")]
    cases += [("max", np.maximum, "f8 u1 ?"), ("band", np.bitwise_and, "i4"), ("bor", np.bitwise_or, "u2 ?")]
    for op, function, dtypes in [*cases, ("bxor", np.bitwise_xor, "i8")]:
        for dtype in dtypes.split():
            arrays = values(cluster, 150, dtype)
            expected = function.reduce(arrays, dtype=dtype)
            reduce(cluster, arrays, op)
            assert np.array_equal(arrays[-1], expected), (op, dtype)


@pytest.mark.parametrize("length", [20, 700])
def test_means(cluster, length):
    rng = np.random.default_rng(length)
    for dtype, scale, tolerance in (("f4", 1, 1e-6), ("f8", 1, 1e-14), ("c8", 1, 1e-6), ("f2", 65000, 3e-3)):
        arrays = [(scale * rng.uniform(0.9, 1, length)).astype(dtype) for _ in cluster.members]
        expected = np.mean(arrays, axis=0, dtype="c16")
        reduce(cluster, arrays, "mean")
        np.testing.assert_allclose(arrays[0], expected, rtol=tolerance)

    def widen(array):
        return (array.view("u2").astype("u4") << 16).view("f4")

    wide = [(3e38 * rng.uniform(0.5, 1, length)).astype("f4") for _ in cluster.members]
    arrays = [(array.view("u4") >> 16).astype("u2").view(BFLOAT16) for array in wide]
    expected = np.mean([widen(array) for array in arrays], axis=0, dtype="f8")
    reduce(cluster, arrays, "mean")
    np.testing.assert_allclose(widen(arrays[0]), expected, rtol=2e-2)


@pytest.mark.parametrize("length", [0, 20, 700])
def test_weighted_means(cluster, length):
    size = len(cluster.members)
    weights = [1e307 * (rank % 3) for rank in range(size - 1)] + [1.5e308]
    arrays = values(cluster, length, "f4")
    expected = np.average(arrays, axis=0, weights=np.array(weights) / 1e308) if length else []
    for array, weight in zip(arrays, weights, strict=True):
        if not weight:
            array[:] = np.nan
    reduce(cluster, arrays, "mean", weights)
    np.testing.assert_allclose(arrays[0], expected, rtol=1e-5)

    arrays = values(cluster, length, "f4")
    operations = [collectives.AllReduce([x], [x], LONE, "mean", 0) for x in arrays]
    for operation, result in zip(operations, cluster.execute(operations), strict=True):
        with pytest.raises(ValueError, match="weight is 0"):
            operation.deliver(result, cluster.members)
    assert np.array_equal(arrays, values(cluster, length, "f4"))


def test_a_tree_of_any_strides_is_untouched_until_delivery(cluster):
    ranks = range(len(cluster.members))
    trees = [awkward_tree(rank) for rank in ranks]
    operations = [collectives.AllReduce(tree, tree, layout_of(tree), "sum") for tree in trees]
    results = cluster.execute(operations)
    originals = [awkward_tree(rank) for rank in ranks]
    for tree, original, operation in zip(trees, originals, operations, strict=True):
        assert all(map(np.array_equal, tree, original))
        operation.deliver(results[0], cluster.members)  # as if fetched from another member
        assert all(map(np.array_equal, tree, map(sum, zip(*originals, strict=True))))


def test_repeated_sources_and_separate_targets(cluster):
    rows = values(cluster, (1, 50), "i4")
    targets = [np.empty((9, 50), "i4", order="F") for _ in rows]
    sources = [np.broadcast_to(row, (9, 50)) for row in rows]
    cluster.run([collectives.AllReduce([s], [t], LONE, "sum") for s, t in zip(sources, targets, strict=True)])
    assert np.array_equal(targets[-1], sum(sources))


def odd_tree(seed):
    text = np.array([f"{seed} and {index}" * 40 for index in range(5)])[::-2]
    return [*awkward_tree(seed)[:8], text, np.arange(seed, seed + 4).astype("M8[s]"), np.array(seed, ">i4")]


def test_broadcast_and_all_gather_move_any_plain_type(cluster):
    ranks = range(len(cluster.members))
    for root in {0, ranks[-1]}:
        trees = [odd_tree(rank) for rank in ranks]
        cluster.run([collectives.Broadcast(tree, tree, layout_of(tree), root) for tree in trees])
        assert all(all(map(np.array_equal, tree, odd_tree(root))) for tree in trees)
    trees = [odd_tree(rank) for rank in ranks]
    for stacks in cluster.run([collectives.AllGather(tree, layout_of(tree)) for tree in trees]):
        assert all(map(np.array_equal, stacks, map(np.stack, zip(*trees, strict=True))))
    empty = np.empty((0, 2))
    cluster.run([collectives.Broadcast([empty], [empty], LONE, 0) for _ in ranks])
    assert cluster.run([collectives.AllGather([empty], LONE) for _ in ranks])[0][0].shape == (
        len(ranks),
        0,
        2,
    )
    cluster.run([collectives.Barrier() for _ in ranks])


def test_results_that_differ_by_rank(cluster):
    size = len(cluster.members)
    shapes = [((size, 3), "i1"), ((2 * size, 131), "f4"), ((0,), "f4"), ((size,), "f8")]
    leaves = [[x[::-1] for x in values(cluster, shape, dtype)] for shape, dtype in shapes]
    trees = list(zip(*leaves, strict=True))
    reduced = cluster.run([collectives.ReduceScatter(tree, layout_of(tree), "sum", size) for tree in trees])
    traded = cluster.run([collectives.AllToAll(tree, layout_of(tree), size) for tree in trees])
    for rank in range(size):
        for index, leaf in enumerate(leaves):
            parts = [np.split(array, size)[rank] for array in leaf]
            assert np.array_equal(reduced[rank][index], sum(parts))
            assert np.array_equal(traded[rank][index], np.concatenate(parts))
    means = cluster.run([collectives.ReduceScatter([x], LONE, "mean", size) for x in leaves[1]])
    np.testing.assert_allclose(np.concatenate([mean for (mean,) in means]), np.mean(leaves[1], axis=0))


@pytest.mark.parametrize(("op", "independent"), [("sum", np.sum), ("mean", np.mean), ("max", np.max)])
def test_reduce_gives_the_root_alone_the_result(cluster, op, independent):
    arrays, size = values(cluster, (700,), "f4"), len(cluster.members)
    for root in range(size):
        out = np.empty(700, "f4")
        cluster.run(
            [collectives.Reduce(x, out if r == root else None, op, root, size) for r, x in enumerate(arrays)]
        )
        np.testing.assert_allclose(out, independent(arrays, axis=0), rtol=1e-6)


def empty_bytes(sizes):
    return [np.empty(nbytes, "u1") for nbytes in sizes]


def test_blocks_can_be_traded_in_place(cluster):
    size = len(cluster.members)
    before = np.arange(size * size * 3, dtype="u1").reshape(size, size, 3)
    after = before.copy()
    cluster.run([collectives.AllToAllBytes(list(rows), list(rows)) for rows in after])
    assert np.array_equal(after, before.transpose(1, 0, 2))


def test_uneven_blocks(cluster):
    ranks = range(len(cluster.members))
    rng = np.random.default_rng(1)
    sizes = rng.choice([0, 1, 700], (len(ranks), len(ranks)))
    blocks = [[rng.integers(0, 256, nbytes, "u1") for nbytes in row] for row in sizes]
    received = [empty_bytes(sizes[:, rank]) for rank in ranks]
    cluster.run([collectives.AllToAllBytes(blocks[rank], received[rank]) for rank in ranks])
    assert all(np.array_equal(received[to][by], blocks[by][to]) for to in ranks for by in ranks)

    sizes[-1, 0] += 1
    operations = [collectives.AllToAllBytes(blocks[rank], empty_bytes(sizes[:, rank])) for rank in ranks]
    for operation in operations:
        operation.begin(cluster.members)
    for operation, result in zip(operations, cluster.execute(operations), strict=True):
        with pytest.raises(MismatchError, match=f"rank {ranks[-1]} sends .* to rank 0, which expects"):
            operation.deliver(result, cluster.members)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("encrypt", [True, False])
def test_full_size_segments(size, encrypt):
    with Cluster(size, encrypt=encrypt) as cluster:
        for length in (200_000, 700_001):
            arrays = values(cluster, length, "f4")
            expected = sum(arrays)
            reduce(cluster, arrays, "sum")
            assert np.array_equal(arrays[0], expected)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_large_broadcast(in_place):
    with Cluster(3) as cluster:
        arrays = values(cluster, 600_001, "f4")
        expected, outs = arrays[1].copy(), arrays if in_place else [np.empty_like(x) for x in arrays]
        cluster.run([collectives.Broadcast([x], [out], LONE, 1) for x, out in zip(arrays, outs, strict=True)])
        assert all(np.array_equal(out, expected) for out in outs)


def test_operations_after_a_member_has_gone():
    before, after = ["a", "b", "c"], ["c", "b"]

    def rerun(make):
        operations = [make(np.full(3, float(before.index(member)))) for member in after]
        for operation in operations:
            operation.begin(before)
        return operations[1].deliver(cluster.execute(operations)[1], after)

    with Cluster(2, members=after) as cluster:
        out = np.empty(3)
        rerun(lambda x: collectives.Broadcast([x], [out], LONE, 2))
        assert out.tolist() == [2, 2, 2]
        rerun(lambda x: collectives.AllReduce([x], [out], LONE, "mean"))
        assert out.tolist() == [1.5, 1.5, 1.5]
        for make in (
            lambda x: collectives.Broadcast([x], [x], LONE, 0),
            lambda x: collectives.ReduceScatter([x], LONE, "sum", 3),
            lambda x: collectives.AllToAll([x], LONE, 3),
            lambda x: collectives.AllToAllBytes([x.view("u1")] * 3, empty_bytes([24] * 3)),
        ):
            with pytest.raises(Missing) as raised:
                rerun(make)
            assert raised.value.members == ("a",)


def test_blocks_follow_members_whose_ranks_have_changed():
    with Cluster(2, members=["b", "a"]) as cluster:
        operations = [collectives.AllToAll([np.array(x)], LONE, 2) for x in (["ba", "bb"], ["aa", "ab"])]
        for operation in operations:
            operation.begin(["a", "b"])
        result = cluster.execute(operations)[0]
        assert operations[0].deliver(result, cluster.members)[0].tolist() == ["ab", "bb"]
