"""Arithmetic on buffers: in C without the GIL, or in NumPy where the extension could not be built.

A kernel is called by number, as `run(code, out, a, b, aux, count, coefficients)`; kernels.h has the contract.

| kind                     | types           | out                                |
|--------------------------|-----------------|------------------------------------|
| sum, min, max, prod      | all             | a (op) b; integers wrap            |
| band, bor, bxor          | integers, bool  | a (op) b                           |
| blend                    | floats          | (c[0] * a + c[1] * b) / c[2]       |
| to_float32, from_float32 | floats          | a, converted                       |
| stage                    | floats          | c[0] * a + b; b and out in float32 |

packing.py, selection.py, sparse.py and low_rank.py describe the kernels of compression.

RINGLET_KERNELS=numpy or scalar forces an implementation. All of them give the same bits.
"""

import importlib
import os
from types import ModuleType
from typing import Any

import numpy as np

from ringlet._dtypes import dtype_name
from ringlet._kernels import twin
from ringlet._kernels.twin import operand_bytes
from ringlet._log import log

__all__ = ["code", "implementation", "native", "operand_bytes", "run"]

_CODES = {kernel.name: number for number, kernel in enumerate(twin.KERNELS)}


def _load(wanted: str | None) -> tuple[ModuleType | None, str]:
    if wanted == "numpy":
        return None, "numpy"
    try:
        module = importlib.import_module("ringlet._native.extension")
    except ImportError as error:
        log.info("The C kernels are missing (%s), so the slower NumPy ones run.", error)
        return None, "numpy"
    if module.names() != list(_CODES):
        log.warning("The C kernels were built from other sources, so the NumPy ones run. Reinstall ringlet.")
        return None, "numpy"
    chosen = module.select(wanted)
    if chosen is None:
        chosen = module.select(None)
        log.warning("RINGLET_KERNELS=%a is ignored: this machine runs %s, scalar or numpy.", wanted, chosen)
    return module, chosen


# Which kernels run: "avx2", "neon", "scalar" or "numpy".
native, implementation = _load(os.environ.get("RINGLET_KERNELS", "").strip().lower() or None)
run = twin.run if native is None else native.run


def code(kind: str, dtype: np.dtype[Any]) -> int:
    """The number of a kernel. Raises TypeError if there is none of that kind for `dtype`."""
    name = dtype_name(np.dtype(dtype))
    number = _CODES.get(f"{kind}_{'boolean' if name == 'bool' else name}")
    if number is None:
        raise TypeError(f"{kind} does not support {name}")
    return number
