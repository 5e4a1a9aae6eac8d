"""What one compressed call returns, and how many bytes it sends."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from ringlet import _kernels
from ringlet._collectives import AllReduce, SignatureDiffers
from ringlet._collectives.compression import Compression
from ringlet._dtypes import BFLOAT16
from ringlet._kernels import twin
from tests.collectives.harness import Cluster
from tests.compression.members import (
    METHODS,
    as_float64,
    as_type,
    fresh,
    gradients,
    operation,
    reduce,
    reduce_in_place,
)

# The most that one hop's rounding may lose, as a fraction of the largest value.
STEP = {"bf16": 2**-8, "fp16": 2**-11, "int8": 1 / 254, "int4": 1 / 14}


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_packed_methods_lose_only_their_rounding(size):
    order = np.random.default_rng(size).permutation(size).tolist()
    with Cluster(size, order=order, segment=512, window=2) as cluster:
        for method, length in itertools.product(STEP, [0, 1, size + 1, 256, 257, 9001]):
            inputs, weights = gradients(length, size, (length,)), list(range(1, size + 1))
            bound = size * STEP[method] * 1.01 * np.abs(inputs).sum(0).max(initial=0)
            for arguments, exact in [
                (("sum",), inputs.sum(0, np.float64)),
                (("mean",), inputs.mean(0, np.float64)),
                (("mean", weights), np.tensordot(weights, inputs, 1) / sum(weights)),
            ]:
                found = reduce(cluster, fresh(method, size), inputs, *arguments)
                np.testing.assert_allclose(found, exact, rtol=0, atol=bound)


@pytest.mark.parametrize(("method", "narrow"), [("bf16", ml_dtypes.bfloat16), ("fp16", np.float16)])
def test_each_hop_adds_in_float32_and_rounds_once(method, narrow):
    a, b = inputs = gradients(0, 2, (200_000,))
    with Cluster(2) as cluster:
        found = reduce(cluster, fresh(method, 2), inputs)
    one_way, other_way = (
        (x.astype(narrow).astype(np.float32) + y).astype(narrow) for x, y in ((a, b), (b, a))
    )
    assert ((found == one_way.astype(np.float32)) | (found == other_way.astype(np.float32))).all()


@pytest.mark.parametrize(("size", "length"), [(1, 10), (2, 1), (2, 330_000), (3, 1000), (5, 200_000)])
def test_top_k_sums_the_largest_of_each_span(size, length):
    inputs, wanted = gradients(0, size, (length,)), np.zeros(length, np.float32)
    for values, start in itertools.product(inputs, range(0, length, 65536)):
        span = values[start : start + 65536]
        chosen = np.argsort(-np.abs(span), kind="stable")[: max(1, round(0.05 * span.size))]
        wanted[start + chosen] += span[chosen]
    with Cluster(size, order=list(range(size))[::-1], window=2) as cluster:
        found = reduce(cluster, [Compression("topk", ratio=0.05) for _ in range(size)], inputs)
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(("size", "ratio"), [(1, 1), (2, 0.05), (3, 0.001), (5, 0.05)])
def test_sparse_sums_the_largest_of_each_tile_of_each_leaf(size, ratio):
    # A leaf of tiny values keeps its share, and its precision, between leaves of large ones.
    scales = {1: 1, 4097: 1e6, 100: 1e-6, 4096: 1e6, 330_000: 1}
    inputs = [gradients(length, size, (length,)) * np.float32(scale) for length, scale in scales.items()]
    trees = [[leaf[rank].copy() for leaf in inputs] for rank in range(size)]
    with Cluster(size, order=list(range(size))[::-1], segment=2048, window=2) as cluster:
        reduce_in_place(cluster, [Compression("sparse", ratio=ratio) for _ in trees], trees)
    for members, found, *others in zip(inputs, *trees, strict=True):
        wanted, bound = np.zeros((2, found.size))
        for values, start in itertools.product(members, range(0, found.size, 4096)):
            tile = values[start : start + 4096]
            chosen = np.argsort(-np.abs(tile), kind="stable")[: max(1, round(ratio * tile.size))]
            wanted[start + chosen] += tile[chosen]
            bound[start + chosen] += np.abs(tile).max() * STEP["int4"] * 1.001
        assert (np.abs(found - wanted) <= bound).all()
        assert all(other.tobytes() == found.tobytes() for other in others)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("true_rank", [0, 1, 4])
def test_power_sgd_is_exact_up_to_its_rank(size, true_rank):
    inputs = gradients(0, size, (60, true_rank)) @ gradients(1, 1, (true_rank, 70))
    with Cluster(size) as cluster:
        found = reduce(cluster, fresh("powersgd", size), inputs.reshape(size, 1, 60, 7, 10), "mean")
    np.testing.assert_allclose(found.reshape(60, 70), inputs.mean(0), atol=2e-3)


def test_power_sgd_starts_from_the_directions_that_it_found_last():
    inputs = gradients(0, 1, (60, 4)) @ gradients(1, 1, (4, 70))
    noisy = inputs + 0.3 * gradients(2, 1, (60, 70))
    best = np.linalg.norm(np.linalg.svd(noisy[0], compute_uv=False)[4:])
    with Cluster(1) as cluster:
        warm = fresh("powersgd", 1)
        reduce(cluster, warm, inputs)
        errors = [np.linalg.norm(reduce(cluster, c, noisy) - noisy[0]) for c in (warm, fresh("powersgd", 1))]
    assert errors[0] < 1.02 * best < errors[1]


@pytest.mark.parametrize("method", METHODS)
def test_a_tree_of_every_type_and_stride(method):
    def tree(rank):
        low_rank = np.outer(gradients(rank, 1, (48,)), np.linspace(1, 2, 64))
        unaligned = np.zeros(low_rank.size * 4 + 1, np.uint8)[1:].view(np.float32).reshape(48, 64)
        unaligned[:] = low_rank
        return [
            np.array([2**60 + rank]),
            *(as_type(low_rank, dtype) for dtype in (np.float16, BFLOAT16, np.float64)),
            np.array([rank == 1, False]),
            np.asfortranarray(low_rank, np.float32)[::-1],
            np.empty((0, 3), np.float32),
            np.array(rank + 0.5, np.float32),
            np.arange(12, dtype=np.int32)[::2],
            as_type(low_rank, BFLOAT16)[::2, 1:],
            unaligned,
        ]

    trees = [tree(rank) for rank in range(3)]
    exact = [sum(map(as_float64, leaves)) for leaves in zip(*trees, strict=True)]
    everything = method in ("topk", "sparse")
    compressions = [Compression(method, ratio=1) for _ in trees] if everything else fresh(method, 3)
    # With four bits, each of the three members may lose half a step of a seventh of the largest value.
    coarse = method in ("int4", "sparse")
    with Cluster(3, segment=1024) as cluster:
        reduce_in_place(cluster, compressions, trees)
    for wanted, *leaves in zip(exact, *trees, strict=True):
        assert len({leaf.tobytes() for leaf in leaves}) == 1
        if leaves[0].dtype != bool:
            np.testing.assert_allclose(as_float64(leaves[0]), wanted, atol=1.5 if coarse else 0.15)
    assert [trees[0][leaf].tolist() for leaf in (0, 4)] == [[3 * 2**60 + 3], [True, False]]


@pytest.mark.parametrize("method", METHODS)
def test_the_numpy_twin_gets_the_same_results(method, monkeypatch):
    def two_steps(**options):
        compressions = fresh(method, 3)
        with Cluster(3, **options) as cluster:
            return [
                reduce(cluster, compressions, gradients(step, 3, (300, 301)), "mean") for step in range(2)
            ]

    wanted = two_steps()
    monkeypatch.setattr(_kernels, "native", None)
    monkeypatch.setattr(_kernels, "run", twin.run)
    # PowerSGD's local products may round differently. What members repeat may not, and has its own tests.
    np.testing.assert_allclose(
        two_steps(executors=["python"]), wanted, rtol=0, atol=1e-4 * (method == "powersgd")
    )


@pytest.mark.parametrize("method", ["int8", "int4"])
def test_each_leaf_has_its_own_scale(method):
    trees = [[np.full(100, 1e6, np.float32), np.full(100, 1e-6, np.float32)] for _ in range(2)]
    with Cluster(2) as cluster:
        reduce_in_place(cluster, fresh(method, 2), trees, "mean")
    np.testing.assert_allclose(trees[0], [[1e6] * 100, [1e-6] * 100], rtol=1e-5)


def test_an_fp16_mean_does_not_overflow_on_the_way():
    inputs = np.full((3, 10), 60000, np.float16)
    with Cluster(3) as cluster:
        for weights in (None, [4096, 1e300, 1e300]):
            np.testing.assert_allclose(
                reduce(cluster, fresh("fp16", 3), inputs, "mean", weights), 60000, rtol=1e-3
            )


@pytest.mark.parametrize("method", METHODS)
def test_weights_of_zero(method):
    inputs = gradients(0, 2)
    inputs[1] = np.nan
    with Cluster(2) as cluster, Cluster(1) as alone:
        found = reduce(cluster, fresh(method, 2), inputs, "mean", [3, 0])
        np.testing.assert_allclose(found, reduce(alone, fresh(method, 1), inputs[:1]), atol=1e-5)
        before = inputs.tobytes()
        with pytest.raises(ValueError, match="every member's weight is 0"):
            reduce_in_place(cluster, fresh(method, 2), inputs, "mean", [0, 0])
    assert inputs.tobytes() == before


@pytest.mark.parametrize(
    ("method", "options", "saving"),
    [
        ("bf16", {}, 1.99),
        ("fp16", {}, 1.99),
        ("int8", {}, 3.9),
        ("int4", {}, 7.7),
        ("sparse", {"ratio": 0.05}, 60),
        ("topk", {"ratio": 0.05}, 13),
        ("powersgd", {}, 60),
    ],
)
def test_the_wire_carries_the_small_form(method, options, saving):
    inputs = gradients(0, 2, (512, 512))
    with Cluster(2) as cluster, Cluster(2) as plain:
        reduce(cluster, [Compression(method, **options) for _ in range(2)], inputs)
        plain.run([AllReduce([x], [x], ("",), "sum") for x in inputs])
        assert plain.comms[0].sent(1) >= saving * cluster.comms[0].sent(1) > 0


def test_different_settings_are_different_calls():
    x = np.ones((40, 50), np.float32)
    others = [Compression("topk", ratio=0.2500001), Compression("powersgd", rank=3)]
    compressions = [*(fresh(method, 1)[0] for method in METHODS), *others]
    calls = [operation(c, x, *rest) for c in compressions for rest in (["sum"], ["mean"], ["mean", 1])]
    calls.append(AllReduce([x], [x], ("",), "sum"))
    assert len({call.signature for call in calls}) == len({call.call for call in calls}) == len(calls)
    for first, second in itertools.combinations(METHODS, 2):
        with Cluster(2) as cluster, pytest.raises(SignatureDiffers):
            reduce_in_place(cluster, fresh(first, 1) + fresh(second, 1), [x, x])
    assert (x == 1).all()
