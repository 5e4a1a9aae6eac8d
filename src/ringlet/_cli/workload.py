"""Arrays to time an all-reduce with, and the sum that they must give."""

import re

import click
import numpy as np

from ringlet._dtypes import BFLOAT16, Array

DTYPES: dict[str, np.dtype[np.generic]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
    "float64": np.dtype(np.float64),
    "int32": np.dtype(np.int32),
}
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_PERIOD = 65_521  # a prime, so that a chunk or segment in the wrong place gives a wrong sum


def parse_bytes(text: str) -> int:
    """Read a size such as `512`, `64K`, `25MiB` or `1.5G`. The units are powers of 1024."""
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMG])I?)?B?", text.strip().upper())):
        raise click.BadParameter(f"{text!r} is not a size such as 512, 64K, 25M or 1G")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def format_bytes(count: int) -> str:
    for unit in "GMK":
        if count >= _UNITS[unit]:
            return f"{count / _UNITS[unit]:.4g} {unit}iB"
    return f"{count} B"


def fill(array: Array, rank: int) -> None:
    """Write this rank's input into a flat array."""
    pattern = _encode(_pattern(rank), array.dtype)
    for start in range(0, len(array), _PERIOD):
        array[start : start + _PERIOD] = pattern[: len(array) - start]


def count_wrong(array: Array, size: int) -> int:
    """How many elements differ from the sum of the inputs of `size` ranks."""
    bits = f"u{array.itemsize}"
    expected = _encode(np.sum([_pattern(rank) for rank in range(size)], axis=0), array.dtype).view(bits)
    return sum(
        int(np.count_nonzero(array[start : start + _PERIOD].view(bits) != expected[: len(array) - start]))
        for start in range(0, len(array), _PERIOD)
    )


def _pattern(rank: int) -> Array:
    # Integers from 1 to 4: the sum of 64 of them is exact in any order, even in bfloat16. They are hashed
    # here because NumPy's generators may differ between the members' versions.
    mixed = (np.arange(_PERIOD, dtype=np.uint64) + np.uint64(rank * _PERIOD)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(mixed >> np.uint64(62), np.int32) + 1


def _encode(values: Array, dtype: np.dtype[np.generic]) -> Array:
    if dtype == BFLOAT16:
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
    return values.astype(dtype)
