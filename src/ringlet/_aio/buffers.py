"""Raw byte buffers, which the asyncio interface reads as float32."""

import array
import mmap

import numpy as np

from ringlet._dtypes import Array


def as_array(buffer: object) -> Array | None:
    """A view of `buffer` if it is raw memory, or None if it should be an array already."""
    if not isinstance(buffer, bytes | bytearray | memoryview | mmap.mmap | array.array):
        return None
    view = memoryview(buffer)
    if view.readonly:
        raise TypeError(f"all_reduce works in place, and this {type(buffer).__name__} is read-only")
    if view.format not in ("B", "b", "c"):
        return np.asarray(view)
    if not view.c_contiguous:
        raise ValueError("a byte buffer is read as float32, so it must be contiguous")
    if view.nbytes % 4:
        raise ValueError(
            f"a byte buffer is read as float32, but its length, {view.nbytes}, is no multiple of 4"
        )
    floats = np.frombuffer(view, np.float32)
    if not floats.flags.aligned:
        raise ValueError("a byte buffer is read as float32, but this one is misaligned (not aligned to 4)")
    return floats
