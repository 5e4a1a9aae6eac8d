"""The tensors of a model: what each is, and where it lies in the model's safetensors files."""

import hashlib
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import safetensors
from msgspec import Meta

from ringlet._transfer import Entry
from ringlet._wire import Count, Packed

# By the names that safetensors gives to types.
ITEM_SIZES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "U8": 1, "BOOL": 1}
_CHUNK = 1 << 20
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
            raise ValueError(f"{self.name} has the type {self.dtype}, and quantised models cannot be trained")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def entry(self) -> Entry:
        return Entry(self.name, self.digest, self.nbytes, frozen=True)


def index(shards: list[Path]) -> list[Tensor]:
    """List and hash the tensors of these files. Raises `ValueError` if one is damaged."""

    def describe(shard: Path, name: str, fields: dict[str, Any], data_start: int) -> Tensor:
        start, end = (data_start + offset for offset in fields["data_offsets"])
        digest = digest_of(shard, start, end - start)
        return Tensor(name, fields["dtype"], tuple(fields["shape"]), digest, shard.name, start)

    work = []
    for shard in shards:
        try:
            with safetensors.safe_open(shard, "numpy"), shard.open("rb") as file:  # The first checks it.
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{shard.name} is damaged, or was not downloaded whole: {error}") from None
        work += [
            (shard, name, fields, 8 + length) for name, fields in header.items() if name != "__metadata__"
        ]
    with ThreadPoolExecutor(4) as pool:
        return sorted(pool.map(lambda item: describe(*item), work), key=lambda tensor: tensor.name)


def digest_of(path: Path, offset: int, nbytes: int) -> bytes:
    """The `entry_digest` of a part of a file, without holding the part in memory."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(offset)
        for start in range(0, nbytes, _CHUNK):
            digest.update(file.read(min(_CHUNK, nbytes - start)))
    return digest.digest()
