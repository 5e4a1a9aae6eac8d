"""The header of a safetensors file. The library hides where a tensor lies, and writes only all at once."""

import math
from collections.abc import Callable, Mapping, Sequence

import msgspec

from ringlet._text import printable
from ringlet._wire import Count

MAX_HEADER_BYTES = 100_000_000  # The library's limit.
_METADATA = "__metadata__"
# What numpy and torch call each type, and its size.
_TYPES = {
    "BOOL": ("bool", 1),
    "BF16": ("bfloat16", 2),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
DTYPES = {code: name for code, (name, _) in _TYPES.items()}
ITEM_SIZES = {code: size for code, (_, size) in _TYPES.items()}


class Place(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    #: Counted from the end of the header.
    data_offsets: tuple[Count, Count]


def read_header(read: Callable[[int, int], bytes]) -> tuple[dict[str, Place], dict[str, str], int]:
    """The tensors, the metadata and the header's size. `read` is as `os.pread`. Raises `ValueError`."""
    length = int.from_bytes(read(8, 0), "little")
    if not 0 < length <= MAX_HEADER_BYTES or len(text := read(length, 8)) < length:
        raise ValueError("its header is cut short")
    try:
        table = msgspec.json.decode(text)
        metadata = msgspec.convert(table.pop(_METADATA, None) or {}, dict[str, str])
        return msgspec.convert(table, dict[str, Place]), metadata, 8 + length
    except (AttributeError, TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ValueError(f"its header cannot be read ({printable(str(error))})") from None


def lay_out(kinds: Mapping[str, tuple[str, Sequence[int]]]) -> dict[str, Place]:
    """Takes each tensor's type and shape. There is no padding, so wider types go first and stay aligned."""
    places, end = {}, 0
    for name, (dtype, shape) in sorted(kinds.items(), key=lambda item: -ITEM_SIZES[item[1][0]]):
        start, end = end, end + math.prod(shape) * ITEM_SIZES[dtype]
        places[name] = Place(dtype, tuple(shape), (start, end))
    return places


def write_header(places: Mapping[str, Place], metadata: Mapping[str, str]) -> bytes:
    text = msgspec.json.encode({_METADATA: metadata, **places})
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
