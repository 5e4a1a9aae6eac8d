"""NumPy stand-ins for the element types that NumPy lacks.

Such a type is a record with one unsigned field that bears its name, so a plain array can carry it.
"""

import functools
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


def stand_in(name: str, itemsize: int) -> np.dtype[Any]:
    return np.dtype([(name, f"<u{itemsize}")])


BFLOAT16 = stand_in("bfloat16", 2)
# The width in bytes and the bits of infinity. Without the sign, any larger pattern is a NaN.
INFINITY = {
    "float8_e5m2": (1, 0x7C),
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    **dict.fromkeys(("float32", "complex64"), (4, 0x7F8 << 20)),
    **dict.fromkeys(("float64", "complex128"), (8, 0x7FF << 52)),
}


@functools.lru_cache(maxsize=256)  # NumPy takes microseconds to spell a type.
def dtype_name(dtype: np.dtype[Any]) -> str:
    """The name that members compare and messages show, such as `float32` or `bfloat16`."""
    if dtype.names is not None and len(dtype.names) == 1 and dtype.names[0].startswith(("bfloat", "float")):
        return dtype.names[0]
    return str(dtype)
