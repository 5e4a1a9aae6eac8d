"""A shuffle that takes no memory, and is the same on every platform and in every release.

Checkpoints hold positions in this order, so it must never change.
"""

import hashlib
import math

import numpy as np

from ringlet._dtypes import Array

_ROUNDS = 12


def _mix(x: Array) -> Array:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = x ^ (x >> np.uint64(31))
    return mixed


def permute(positions: Array, length: int, key: bytes) -> Array:
    """The items at `positions` in the order that `key` gives to `range(length)`.

    A Feistel network shuffles the cells of a grid that just holds `length`. The few results that fall beyond
    `length` go through it again, which keeps it one to one.
    """
    round_keys = np.frombuffer(hashlib.shake_128(key).digest(8 * _ROUNDS), "<u8")
    # Even sides allow odd permutations too.
    side = np.uint64((math.isqrt(length - 1) + 2) // 2 * 2)
    items = positions.astype(np.uint64)
    pending = np.arange(len(items))
    while len(pending):
        row, column = np.divmod(items[pending], side)
        for round_key in round_keys:
            row, column = column, (row + _mix(column ^ round_key) % side) % side
        items[pending] = row * side + column
        pending = pending[items[pending] >= np.uint64(length)]
    return items.astype(np.int64)
