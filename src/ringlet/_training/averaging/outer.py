"""DiLoCo's outer optimiser, for one fragment of the weights.

It works on the host in NumPy, whose sums and products round alike on every processor. So members whose
devices differ still hold the same bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ringlet import _kernels
from ringlet._arrays import flatten
from ringlet._dtypes import Array


def _convert(kind: str, dtype: np.dtype[Any], out: Array, values: Array) -> None:
    _kernels.run(_kernels.code(kind, dtype), out, np.ascontiguousarray(values), None, None, values.size)


def _widened(array: Array) -> Array:
    if array.itemsize >= 4:
        return array.copy()
    wide = np.empty(array.shape, np.float32)
    _convert("to_float32", array.dtype, wide, array)
    return wide


def read(leaves: Sequence[Any]) -> list[Array]:
    """Copies on the host, in float32 or wider."""
    tree = flatten(list(leaves), write=False)
    try:
        return [_widened(source) for source in tree.sources]
    finally:
        tree.release()


def write(leaves: Sequence[Any], values: Sequence[Array]) -> list[Any]:
    """The leaves with these values: in place, or else as new arrays."""
    tree = flatten(list(leaves), write=True)
    for target, value in zip(tree.targets, values, strict=True):
        if target.itemsize < 4:
            wide, value = value, np.empty(target.shape, target.dtype)
            _convert("from_float32", target.dtype, value, wide)
        target[...] = value
    return list(tree.finish())


def split(sizes: Sequence[int], count: int) -> list[list[int]]:
    """The indices of `sizes` in at most `count` fragments of about equal total."""
    fragments: list[list[int]] = [[] for _ in range(min(count, len(sizes)))]
    totals = [0] * len(fragments)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = totals.index(min(totals))
        fragments[lightest].append(index)
        totals[lightest] += sizes[index]
    return [sorted(fragment) for fragment in fragments if fragment]


def nesterov(weights: Array, velocity: Array | None, change: Array, lr: float, momentum: float) -> None:
    """Move `weights` along the members' mean `change`, which is used up."""
    if velocity is not None:
        velocity *= momentum
        velocity += change
        change += momentum * velocity
    change *= lr
    weights += change
