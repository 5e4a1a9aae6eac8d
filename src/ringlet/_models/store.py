"""The tensors of one model that are on this machine's disk."""

import contextlib
import hashlib
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ringlet._dtypes import Array
from ringlet._errors import RingletError
from ringlet._models.tensors import Tensor, digest_of
from ringlet._network.security.records import BadRecord
from ringlet._transfer import Entry

# A part that has not grown for this many seconds was left by a process that was killed.
_ABANDONED = 86_400


@dataclass
class _Part:
    path: Path
    digest: "hashlib._Hash"
    received: int = 0


class Store:
    """A tensor is in one of the model's own files, or else in `folder`, named by its digest.

    Any thread may read. One at a time may receive, through `received` and `append`.
    """

    def __init__(
        self, tensors: Sequence[Tensor], folder: Path | None, shards: Mapping[str, Path], *, hashed: bool
    ) -> None:
        """`shards` are the model's files that are here. They are checked before use, unless just `hashed`."""
        self._folder = folder
        self._parts: dict[bytes, _Part] = {}
        self._places = {t.digest: (shards[t.shard], t.offset) for t in tensors if t.shard in shards}
        self._checked = set(self._places) if hashed else set()
        self._stamps = {path: _stamp(path) for path in shards.values()}
        if folder is None:
            return
        for tensor in tensors:
            if (path := folder / tensor.digest.hex()).is_file() and tensor.digest not in self._checked:
                self._places[tensor.digest] = path, 0
        for part in folder.glob("*.part"):
            with contextlib.suppress(OSError):
                if time.time() - part.stat().st_mtime > _ABANDONED:
                    part.unlink()

    def close(self) -> None:
        for part in self._parts.values():
            part.path.unlink(missing_ok=True)

    def lists(self, tensor: Tensor) -> bool:
        """Whether it seems to be here. A peer checks for itself what it receives."""
        return tensor.digest in self._places

    def holds(self, tensor: Tensor) -> bool:
        """Whether it is here and matches its digest. A damaged copy is forgotten."""
        if (place := self._places.get(tensor.digest)) is None:
            return False
        with contextlib.suppress(OSError):
            stamp = _stamp(place[0])
            unchanged = tensor.digest in self._checked and stamp == self._stamps.get(place[0], stamp)
            if (stamp and unchanged) or digest_of(*place, tensor.nbytes) == tensor.digest:
                self._checked.add(tensor.digest)
                return True
        self._places.pop(tensor.digest, None)
        return False

    def read(self, tensor: Tensor, *, mapped: bool = False) -> Array:
        """Its bytes. Raises `OSError`."""
        if not tensor.nbytes:
            return np.empty(1, np.uint8)[:0]  # torch can give this one another type.
        if not self.holds(tensor):
            raise FileNotFoundError(f"the file that held {tensor.name} has changed or gone")
        path, offset = self._places[tensor.digest]
        if mapped:
            return np.memmap(path, np.uint8, "r", offset, tensor.nbytes)
        return np.fromfile(path, np.uint8, tensor.nbytes, offset=offset)

    def received(self, entry: Entry) -> int:
        if entry.digest in self._places:
            return entry.nbytes
        return part.received if (part := self._parts.get(entry.digest)) else 0

    def append(self, entry: Entry, data: memoryview) -> None:
        """Raises `BadRecord`, and forgets the tensor, if `data` completes it with the wrong digest."""
        assert self._folder is not None
        path = self._folder / entry.digest.hex()
        if (part := self._parts.get(entry.digest)) is None:
            part = self._parts[entry.digest] = _Part(
                path.with_suffix(f".{secrets.token_hex(4)}.part"), hashlib.sha256()
            )
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            with part.path.open("ab") as file:
                file.write(data)
            part.digest.update(data)
            part.received += len(data)
            if part.received < entry.nbytes:
                return
            del self._parts[entry.digest]
            if part.digest.digest() == entry.digest:
                os.replace(part.path, path)
                self._checked.add(entry.digest)
                self._places[entry.digest] = path, 0
                return
            part.path.unlink()
        raise BadRecord(f"{entry.name!r} does not match its digest")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """To a caller an `OSError` is the sender's fault, so this disk's own become another error."""
        try:
            yield
        except OSError as error:
            raise RingletError(
                f"Cannot keep the model's weights in {self._folder}: {error.strerror}. "
                "Make room, or make that folder a link to another disk."
            ) from None


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
