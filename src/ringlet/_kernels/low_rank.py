"""The products of PowerSGD, with their NumPy twins.

All arrays are float32, contiguous and writable. `matrix` is rows x columns, `left` is rank x rows and `right`
is rank x columns.

Every member repeats EXPAND and ORTHONORMALIZE, so those give the same bits in every implementation. The
others touch one member's data only, and may round differently.
"""

import enum

import numpy as np

from ringlet import _kernels
from ringlet._dtypes import Array
from ringlet._kernels.floats import standard_mode


class Product(enum.IntEnum):
    FIND_LEFT = 0
    """left = right @ matrix.T"""
    FIND_RIGHT = 1
    """right = left @ matrix"""
    EXPAND = 2
    """matrix = left.T @ right"""
    SUBTRACT = 3
    """matrix -= left.T @ right"""


_ORTHONORMALIZE = 4


def multiply(product: Product, matrix: Array, left: Array, right: Array) -> None:
    if _kernels.native is not None:
        _kernels.native.low_rank(product, matrix, left, right, *matrix.shape, len(left))
        return
    with standard_mode():
        if product == Product.FIND_LEFT:
            np.matmul(right, matrix.T, out=left)
        elif product == Product.FIND_RIGHT:
            np.matmul(left, matrix, out=right)
        elif product == Product.SUBTRACT:
            matrix -= left.T @ right
        else:
            matrix[:] = 0
            for weights, vector in zip(left, right, strict=True):
                matrix += weights[:, None] * vector
            matrix[np.isnan(matrix)] = np.nan


def _ordered_dot(x: Array, y: Array) -> np.float64:
    products = np.pad(x.astype(np.float64) * y, (8, -x.size % 8)).reshape(-1, 8)
    return np.float64(products.cumsum(axis=0)[-1].cumsum()[-1])


def orthonormalize(factor: Array) -> None:
    """Gram-Schmidt on the rows, twice over, as once leaves nearly parallel rows far from orthogonal.

    A row that the earlier ones already span becomes zero. One that is not finite becomes NaN.
    """
    rank, length = factor.shape
    if _kernels.native is not None:
        _kernels.native.low_rank(_ORTHONORMALIZE, factor, factor, factor, length, 0, rank)
        return
    with standard_mode():
        for number, row in enumerate(factor):
            before = _ordered_dot(row, row)
            for earlier in [*factor[:number]] * 2:
                row[:] = row - _ordered_dot(row, earlier) * earlier.astype(np.float64)
            after = _ordered_dot(row, row)
            if np.isfinite(after):
                row[:] = row.astype(np.float64) * (1 / np.sqrt(after) if after > before * 1e-12 else 0)
            else:
                row[:] = np.nan
