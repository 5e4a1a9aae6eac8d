"""The small forms of float32 values, and the NumPy twins of the kernels that write and read them.

`bf16` and `fp16` are the values rounded to nearest even. `int8` is a run of blocks, each a float32 scale and
then up to 256 signed codes; a value is code * |scale|. The scale is the block's largest magnitude / 127, and
at least the smallest normal float32. A block that holds a NaN or an infinity has a negative scale: there the
finite values use the codes up to 126, and 127, -127 and -128 mean +inf, -inf and NaN. All are little-endian.

| kind        | effect                                                                    |
|-------------|---------------------------------------------------------------------------|
| pack_FORM   | out = the small form of a; aux = what that lost. aux may be a             |
| add_FORM    | out = the values of a, plus b                                             |
| unpack_FORM | out = the values of a, in any float type; aux[0] = 1 if one is not finite |
"""

from typing import Any

import numpy as np

from ringlet._dtypes import Array
from ringlet._kernels.floats import load, store

BLOCK = 256
_NARROW_TYPES = {"bf16": "bfloat16", "fp16": "float16"}
# Keeps the top code from decoding to infinity.
_LARGEST = np.float32(float.fromhex("0x1.FFFFF0p127"))


def packed_bytes(form: str, count: int) -> int:
    return 2 * count if form in _NARROW_TYPES else count + -(-count // BLOCK) * 4


def _in_rows(flat: Array, width: int) -> Array:
    return np.pad(flat, (0, -flat.size % width)).reshape(-1, width)


def _encode(form: str, packed: Array, values: Array) -> None:
    if form in _NARROW_TYPES:
        store(packed, _NARROW_TYPES[form], values)
        return
    blocks = _in_rows(values, BLOCK)
    finite = np.isfinite(blocks)
    special = ~finite.all(axis=1, keepdims=True)
    largest = np.minimum(np.where(finite, np.abs(blocks), 0).max(axis=1, keepdims=True), _LARGEST)
    scales = np.maximum(largest / (127 - special).astype(np.float32), np.finfo(np.float32).tiny)
    codes = np.nan_to_num(np.rint(blocks / scales), nan=-128, posinf=127, neginf=-127).astype(np.int8)
    rows = np.hstack([np.where(special, -scales, scales).view(np.uint8), codes.view(np.uint8)])
    packed[:] = rows.reshape(-1)[: packed.size]


def _decode(form: str, packed: Array) -> Array:
    if form in _NARROW_TYPES:
        return load(packed, _NARROW_TYPES[form])
    rows = _in_rows(packed, 4 + BLOCK)
    scales, codes = rows[:, :4].copy().view(np.float32), rows[:, 4:].view(np.int8)
    values: Array = codes * np.abs(scales)
    if np.signbit(scales).any():
        for code, meaning in ((127, np.inf), (-127, -np.inf), (-128, np.nan)):
            values[np.signbit(scales) & (codes == code)] = meaning
    return values.reshape(-1)[: packed.size - 4 * len(rows)]


def pack(form: str, out: Array, a: Array, b: Array, aux: Array, *_: Any) -> None:
    values = load(a, "float32")
    _encode(form, out, values)
    store(aux, "float32", values - _decode(form, out))


def add(form: str, out: Array, a: Array, b: Array, *_: Any) -> None:
    store(out, "float32", _decode(form, a) + load(b, "float32"))


def unpack(form: str, name: str, out: Array, a: Array, b: Array, aux: Array, *_: Any) -> None:
    values = _decode(form, a)
    if not np.isfinite(values).all():
        aux[0] = 1
    store(out, name, values)
