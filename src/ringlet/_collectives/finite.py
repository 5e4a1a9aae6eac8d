"""Whether arrays hold NaN or infinities, cheaply enough to ask of every sum in a training step."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ringlet import _kernels
from ringlet._dtypes import INFINITY, Array, dtype_name


def exponent_masks(dtypes: Iterable[np.dtype[Any]]) -> bytes:
    """The exponent bits in eight bytes of each type. They are all ones in a NaN and in an infinity."""
    found = (INFINITY.get(dtype_name(dtype) if dtype.isnative else "", (8, 0)) for dtype in dtypes)
    return b"".join(bits.to_bytes(width, sys.byteorder) * (8 // width) for width, bits in found)


def all_finite_with_numpy(arrays: Sequence[Array], masks: bytes) -> bool:
    for array, mask in zip(arrays, np.frombuffer(masks, np.uint64).tolist(), strict=False):
        if mask and array.itemsize == 2:  # NumPy lacks bfloat16, and is slow at float16.
            if ((array.view(np.uint16) & (mask & 0xFFFF)) == mask & 0xFFFF).any():
                return False
        elif mask and not np.isfinite(array).all():
            return False
    return True


#: `masks` is what `exponent_masks` gives for the arrays' types.
all_finite: Callable[[Sequence[Array], bytes], bool] = getattr(
    _kernels.native, "all_finite", all_finite_with_numpy
)
