"""Moving bytes between the caller's arrays, whatever their strides, and flat buffers."""

import operator
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, repeat

import numpy as np

from ringlet import _kernels
from ringlet._dtypes import Array


def byte_view(array: Array) -> Array:
    """The same memory, with one more axis that runs over the bytes of an element."""
    return array[..., None].view(np.uint8)


class Concatenation:
    """Arrays laid end to end in C order, without copying them."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._leaves = [byte_view(array) for array in arrays if array.nbytes]
        self._starts = [0, *accumulate(leaf.size for leaf in self._leaves)]

    def read(self, start: int, nbytes: int) -> memoryview:
        """A range of bytes: in place if they are contiguous, otherwise a copy."""
        if start + nbytes > self._starts[-1]:
            raise ValueError("the plan does not fit its buffers")
        index = bisect_right(self._starts, start) - 1
        start -= self._starts[index]
        leaf = self._leaves[index]
        if leaf.flags.c_contiguous and start + nbytes <= leaf.size:
            return leaf.reshape(-1)[start : start + nbytes].data
        whole = out = np.empty(nbytes, np.uint8)
        while out.size:
            count = min(out.size, self._leaves[index].size - start)
            _gather(self._leaves[index], start, out[:count])
            index, start, out = index + 1, 0, out[count:]
        return whole.data


def _gather(leaf: Array, start: int, out: Array) -> None:
    """Copy from byte `start` on: part of a row, then whole rows at once, then part of a row."""
    row_size = leaf.size // len(leaf)
    while out.size:
        row, within = divmod(start, row_size)
        if within or out.size < row_size:
            count = min(out.size, row_size - within)
            _gather(leaf[row], within, out[:count])
        else:
            rows = leaf[row : row + out.size // row_size]
            count = rows.size
            out[:count].reshape(rows.shape)[...] = rows
        start, out = start + count, out[count:]


def scatter_with_numpy(flat: memoryview, targets: Sequence[Array]) -> None:
    """Fill `targets` from the start of `flat`. Ctrl-C finds either all of them written or none."""
    leaves = [byte_view(target) for target in targets if target.nbytes]
    starts = accumulate((leaf.size for leaf in leaves), initial=0)
    values = [
        np.frombuffer(flat, np.uint8, leaf.size, start).reshape(leaf.shape)
        for leaf, start in zip(leaves, starts, strict=False)
    ]
    assign: Callable[..., None] = operator.setitem
    # No bytecode runs during this call, so no signal handler does.
    deque(map(assign, leaves, repeat(...), values), maxlen=0)


scatter: Callable[[memoryview, Sequence[Array]], None] = getattr(
    _kernels.native, "scatter", scatter_with_numpy
)
