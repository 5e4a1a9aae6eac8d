"""The safetensors files of a folder. It needs neither transformers nor the hub's client."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from ringlet._models import files, tensors
from ringlet._models.tensors import Tensor
from ringlet._text import printable

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@contextlib.contextmanager
def naming(model: object) -> Iterator[None]:
    """Make a sentence of the clause that a `Folder` raises."""
    try:
        yield
    except (ValueError, OSError) as error:
        cause = printable(" ".join(str(error).split()), 2000).rstrip(".")
        raise ValueError(f"Cannot use the model {model}: {cause}.") from None


class Folder:
    """Or one such file. Its methods raise `ValueError` with a clause, such as "it has no tokenizer"."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise ValueError("there is no such folder")
        self.folder, self._single = (path.parent, path.name) if path.is_file() else (path, _SINGLE)

    @functools.cached_property
    def listed(self) -> list[Tensor]:
        """By name, from the files' headers."""
        return sorted((t for shard in self._shards() for t in self._list(shard)), key=lambda t: t.name)

    def tensors(self) -> list[Tensor]:
        """Those that are `listed`, with their digests."""

        def hashed(tensor: Tensor) -> Tensor:
            digest = tensors.digest_of(self.folder / tensor.shard, tensor.offset, tensor.nbytes)
            return msgspec.structs.replace(tensor, digest=digest)

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(hashed, self.listed))

    def former_digest(self) -> str:
        """What checkpoints of release 0.1.0's `Pipeline` call these weights: a hash of each one's start."""
        starts = []
        for tensor in self.listed:
            with (self.folder / tensor.shard).open("rb", buffering=0) as file:
                starts.append((tensor.name, os.pread(file.fileno(), min(tensor.nbytes, 1024), tensor.offset)))
        return hashlib.sha256(repr(starts).encode()).hexdigest()[:16]

    def _file(self, name: str) -> Path | None:
        return path if (path := self.folder / name).is_file() else None

    def _shards(self) -> list[str]:
        if self._file(self._single):
            return [self._single]
        if (index := self._file(_INDEX)) is None:
            raise ValueError(
                "it has no safetensors weights. Pickled weights are not loaded, as they can run code: "
                "convert them with `save_pretrained`"
            )
        names = sorted(
            set(map(str, files.settings(_INDEX, index.read_bytes()).get("weight_map", {}).values()))
        )
        for name in names:
            if not (re.match(tensors.SHARD_NAME, name) and self._file(name)):
                raise ValueError(f"it lacks '{name}', which {_INDEX} names")
        return names

    def _list(self, shard: str) -> list[Tensor]:
        with (self.folder / shard).open("rb") as file:
            try:
                found = tensors.listed(shard, functools.partial(os.pread, file.fileno()))
                size = max((tensor.offset + tensor.nbytes for tensor in found), default=None)
                if size not in (None, actual := file.seek(0, os.SEEK_END)):
                    raise ValueError(f"it has {actual:,} bytes instead of {size:,}")
            except ValueError as error:
                raise ValueError(f"{shard} is damaged, or was not downloaded whole: {error}") from None
        return found
