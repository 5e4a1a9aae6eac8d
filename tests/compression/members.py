"""Compressed calls on a cluster of threads and real sockets."""

import ml_dtypes
import numpy as np

from ringlet._collectives.compression import CompressedAllReduce, Compression
from ringlet._dtypes import BFLOAT16

METHODS = {"bf16": {}, "fp16": {}, "int8": {}, "topk": {"ratio": 0.25}, "powersgd": {"rank": 4}}
METHODS |= {"int4": {}, "sparse": {"ratio": 0.5}}


def fresh(method, count):
    return [Compression(method, **METHODS[method]) for _ in range(count)]


def operation(compression, tree, op="sum", weight=None):
    """In place, on an array or a list of them."""
    leaves = tree if isinstance(tree, list) else [tree]
    layout = tuple(f"[{index}]" for index in range(len(leaves))) if leaves is tree else ("",)
    return CompressedAllReduce(compression, leaves, leaves, layout, op, weight)


def reduce_in_place(cluster, compressions, trees, op="sum", weights=None):
    arguments = zip(compressions, trees, weights or [None] * len(trees), strict=True)
    cluster.run([operation(compression, tree, op, weight) for compression, tree, weight in arguments])


def reduce(cluster, compressions, arrays, op="sum", weights=None):
    """The result, once it is known to be the same on every member. `arrays` are left alone."""
    copies = [array.copy() for array in arrays]
    reduce_in_place(cluster, compressions, copies, op, weights)
    assert len({copy.tobytes() for copy in copies}) == 1
    return copies[0]


def gradients(seed, count, shape=(40, 50)):
    return np.random.default_rng(seed).standard_normal((count, *shape), np.float32)


def as_type(values, dtype):
    return values.astype(ml_dtypes.bfloat16).view(BFLOAT16) if dtype == BFLOAT16 else values.astype(dtype)


def as_float64(array):
    return (array.view(ml_dtypes.bfloat16) if array.dtype == BFLOAT16 else array).astype(np.float64)


def drain(cluster, compressions, shape=(40, 50), calls=14):
    """The sum of the residuals, found as a user would find it: by reducing zeros."""
    zeros = np.zeros((len(compressions), *shape), np.float32)
    return sum(reduce(cluster, compressions, zeros).astype(np.float64) for _ in range(calls))
