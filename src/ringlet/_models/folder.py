"""The safetensors files of a folder. It needs neither transformers nor the hub's client."""

import contextlib
import functools
import hashlib
import operator
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from ringlet._models import files, tensors
from ringlet._models.digests import Digests
from ringlet._models.tensors import Tensor
from ringlet._text import printable

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_name = operator.attrgetter("name")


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
        self.digests = Digests(self.folder)
        #: What config.json holds, if this is a language model.
        self.settings: dict[str, Any] = {}

    @functools.cached_property
    def listed(self) -> list[Tensor]:
        """By name, from the files' headers. They have no digests, and no weights are downloaded for them."""
        with ThreadPoolExecutor(8) as pool:
            return sorted((t for each in pool.map(self._list, self._shards) for t in each), key=_name)

    def file(self, name: str) -> Path | None:
        return self.folder / name if self._has(name, download=True) else None

    def read(self, shard: str, nbytes: int, offset: int) -> bytes:
        with (self.folder / shard).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), nbytes, offset)

    @contextlib.contextmanager
    def hashing(self) -> Iterator[Callable[[], list[Tensor]]]:
        """Hashes the files that are on this disk while the block does other work.

        The function that it gives gets the other files, and returns the tensors with their digests.
        """
        begun: dict[str, list[Future[Tensor]]] = {}

        def begin(shard: str) -> list[Future[Tensor]]:
            if shard not in begun:
                self.file(shard)
                begun[shard] = [pool.submit(self._hashed, tensor) for tensor in self._list(shard)]
            return begun[shard]

        def finish() -> list[Tensor]:
            tensors = [tensor for shard in self._shards for tensor in begin(shard)]
            return sorted((tensor.result() for tensor in tensors), key=_name)

        pool = ThreadPoolExecutor(4, "ringlet-hashing")
        try:
            with contextlib.suppress(ValueError, OSError):  # `finish` reports it.
                for shard in self._shards:
                    if (self.folder / shard).is_file():
                        begin(shard)
            yield finish
        finally:
            pool.shutdown(cancel_futures=True)
            self.digests.save()

    def former_digest(self, tensors: list[Tensor]) -> str:
        """What checkpoints of release 0.1.0's `Pipeline` call these weights: a hash of each one's start."""
        starts = [(t.name, self.read(t.shard, min(t.nbytes, 1024), t.offset)) for t in tensors]
        return hashlib.sha256(repr(starts).encode()).hexdigest()[:16]

    def _has(self, name: str, *, download: bool = False) -> bool:
        return (self.folder / name).is_file()

    def _lack(self, clause: str) -> ValueError:
        return ValueError(clause)

    @functools.cached_property
    def _shards(self) -> list[str]:
        if self._has(self._single):
            return [self._single]
        if (index := self.file(_INDEX)) is None:
            raise self._lack(
                "it has no safetensors weights. Pickled weights are not loaded, as they can run code: "
                "convert them with `save_pretrained`"
            )
        weight_map = files.settings(_INDEX, index.read_bytes()).get("weight_map", {})
        for name in (names := sorted(set(map(str, weight_map.values())))):
            if not (re.match(tensors.SHARD_NAME, name) and self._has(name)):
                raise self._lack(f"it lacks '{name}', which {_INDEX} names")
        return names

    def _list(self, shard: str) -> list[Tensor]:
        try:
            found = tensors.listed(shard, functools.partial(self.read, shard))
            size = max((tensor.offset + tensor.nbytes for tensor in found), default=None)
            if (path := self.folder / shard).exists() and size not in (None, path.stat().st_size):
                raise ValueError(f"it has {path.stat().st_size:,} bytes instead of {size:,}")
        except ValueError as error:
            raise ValueError(f"{shard} is damaged, or was not downloaded whole: {error}") from None
        return found

    def _hashed(self, tensor: Tensor) -> Tensor:
        digest = self.digests.of(self.folder / tensor.shard, tensor.offset, tensor.nbytes)
        return msgspec.structs.replace(tensor, digest=digest)
