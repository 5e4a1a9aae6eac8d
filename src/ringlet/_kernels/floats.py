"""How the NumPy twin reads, rounds and writes floats, so that it gets the bits that the C kernels get."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from ringlet._dtypes import Array

FLOAT_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def load(raw: Array, name: str, precision: Any = np.float32) -> Array:
    """The elements in the bytes `raw`. May share memory with them."""
    if name == "bfloat16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(name).astype(precision, copy=False)


def store(raw: Array, name: str, values: Array) -> None:
    """Rounds to nearest even, and writes every NaN as the positive quiet one."""
    values = np.where(np.isnan(values), values.dtype.type(np.nan), values)
    if name == "bfloat16":
        bits = values.view(np.uint32)
        raw.view(np.uint16)[:] = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    else:
        raw.view(name)[:] = values


def _flushes_to_zero(smallest: float = sys.float_info.min) -> bool:
    return smallest / 2 == 0


@contextlib.contextmanager
def standard_mode() -> Iterator[None]:
    """Silences NumPy's warnings, and keeps subnormals even after `torch.set_flush_denormal(True)`."""
    with np.errstate(all="ignore"), contextlib.ExitStack() as stack:
        if _flushes_to_zero():
            libc = ctypes.CDLL(None)
            saved = (ctypes.c_uint64 * 16)()
            libc.fegetenv(saved)
            stack.callback(libc.fesetenv, saved)
            # FE_DFL_ENV is a symbol on macOS, and the address -1 in glibc and musl.
            libc.fesetenv(libc["_FE_DFL_ENV"] if sys.platform == "darwin" else ctypes.c_void_p(-1))
        yield
