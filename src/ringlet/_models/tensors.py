"""The tensors of a model: what each is, where it lies in the model's safetensors files, and its digest."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from ringlet._safetensors import DTYPES, ITEM_SIZES, read_header
from ringlet._transfer import Entry
from ringlet._wire import Count, Packed

# A peer names a tensor's file, so it can only be a plain name.
SHARD_NAME = r"^\w[\w.-]{0,200}\.safetensors\Z"


class Tensor(Packed, frozen=True):
    name: str
    dtype: str
    shape: tuple[Count, ...]
    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]
    shard: Annotated[str, Meta(pattern=SHARD_NAME)]
    offset: Count

    def __post_init__(self) -> None:
        if self.dtype not in ITEM_SIZES:
            raise ValueError(f"{self.name} has the type {self.dtype}, which cannot be trained")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def entry(self) -> Entry:
        return Entry(self.name, self.digest, self.nbytes, frozen=True)


def listed(shard: str, read: Callable[[int, int], bytes]) -> list[Tensor]:
    """From the file's header, so with no digests. `read` is as `os.pread`. Raises `ValueError`."""
    places, _, start = read_header(read)
    return [
        Tensor(name, p.dtype, p.shape, b"", shard, start + p.data_offsets[0]) for name, p in places.items()
    ]


def model_digest(tensors: Iterable[Tensor], config: bytes = b"") -> str:
    """The same wherever the model lies, and however its tensors are spread over files."""
    contents = [config, [(t.name, t.dtype, t.shape, t.digest) for t in tensors]]
    return hashlib.sha256(msgspec.msgpack.encode(contents)).hexdigest()


def stored_dtype(tensors: Sequence[Tensor]) -> str:
    """torch's name for the type that the weights are kept in, which is float32 unless they have 16 bits."""
    largest = max((t for t in tensors if t.dtype != "U8"), key=lambda tensor: tensor.nbytes, default=None)
    return DTYPES[largest.dtype] if largest and largest.dtype in ("BF16", "F16") else "float32"
