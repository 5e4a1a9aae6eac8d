"""The tensors of one model that are on this machine's disk."""

import contextlib
import hashlib
import mmap
import os
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ringlet._dtypes import Array
from ringlet._errors import RingletError
from ringlet._models.digests import Digests
from ringlet._models.tensors import Tensor
from ringlet._network.security.home import home
from ringlet._network.security.records import BadRecord
from ringlet._transfer import Entry

# A part that has not grown for this many seconds was left by a process that was killed.
_ABANDONED = 86_400


def folder_of(model_digest: str) -> Path:
    return home() / "models" / model_digest[:16]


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
        self, tensors: Sequence[Tensor], shards: Mapping[str, Path], digests: Digests, folder: Path | None
    ) -> None:
        """`shards` are the model's files that are here. Without a `folder`, nothing can be received."""
        self.shards, self.digests, self._folder = shards, digests, folder
        self._parts: dict[bytes, _Part] = {}
        #: A clause on the latest file that no longer holds what it did.
        self.trouble = ""
        self._places = {t.digest: [(shards[t.shard], t.offset)] for t in tensors if t.shard in shards}
        if folder is None:
            return
        for digest in {tensor.digest for tensor in tensors}:
            if (path := folder / digest.hex()).is_file():
                self._places.setdefault(digest, []).append((path, 0))
        for part in folder.glob("*.part"):
            with contextlib.suppress(OSError):
                if time.time() - part.stat().st_mtime > _ABANDONED:
                    part.unlink()

    def close(self) -> None:
        for part in self._parts.values():
            part.path.unlink(missing_ok=True)
        self.digests.save()

    def lists(self, tensor: Tensor) -> bool:
        """Whether it seems to be here. A peer checks for itself what it receives."""
        return bool(self._places.get(tensor.digest))

    def holds(self, tensor: Tensor) -> bool:
        """Whether it is here and matches its digest. A damaged copy is forgotten."""
        return self._place(tensor) is not None

    def read(self, tensor: Tensor, *, mapped: bool = False) -> Array:
        """Its bytes. Raises `OSError`."""
        if not tensor.nbytes:
            return np.empty(1, np.uint8)[:0]  # torch can give this one another type.
        while place := self._place(tensor):
            if mapped:
                return np.memmap(place[0], np.uint8, "c", place[1], tensor.nbytes)
            data = np.fromfile(place[0], np.uint8, tensor.nbytes, offset=place[1])
            if self._place(tensor) == place:  # Or else the file changed while it was read.
                return data
        raise OSError(self.trouble or f"{tensor.name} is not on this machine")

    def speed(self, tensors: Iterable[Tensor], nbytes: int) -> float | None:
        """The bytes a second at which the largest of those that are here is mapped from the disk."""
        largest = max(filter(self.lists, tensors), key=lambda tensor: tensor.nbytes, default=None)
        if not (largest and (place := self._place(largest))):
            return None
        with place[0].open("rb") as file, contextlib.suppress(AttributeError):  # macOS lacks it.
            os.posix_fadvise(file.fileno(), place[1], nbytes, os.POSIX_FADV_DONTNEED)
        data, started = self.read(largest, mapped=True)[:nbytes], time.perf_counter()
        data[:: mmap.PAGESIZE].sum()
        return len(data) / (time.perf_counter() - started)

    def received(self, entry: Entry) -> int:
        if self._places.get(entry.digest):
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
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with part.path.open("ab") as file:
                file.write(data)
                if file.tell() == entry.nbytes:  # Its digest is noted, so it must outlast a power cut.
                    file.flush()
                    os.fsync(file.fileno())
            part.digest.update(data)
            part.received += len(data)
            if part.received < entry.nbytes:
                return
            del self._parts[entry.digest]
            if part.digest.digest() == entry.digest:
                os.replace(part.path, path)
                self.digests.note(path, entry.digest)
                self._places[entry.digest] = [(path, 0)]
                return
            part.path.unlink()
        except OSError as error:  # To a caller that is the sender's fault, so this disk's own become another.
            raise RingletError(
                f"Cannot keep the model's weights in {self._folder}: {error.strerror}. "
                "Make room, or make that folder a link to another disk."
            ) from None
        raise BadRecord(f"{entry.name!r} does not match its digest")

    def _place(self, tensor: Tensor) -> tuple[Path, int] | None:
        for path, offset in (places := self._places.get(tensor.digest, [])):
            try:
                if self.digests.of(path, offset, tensor.nbytes) == tensor.digest:
                    return path, offset
                self.trouble = f"{path} was changed or replaced after the job began"
            except OSError as error:
                self.trouble = f"{path} can no longer be read: {error.strerror}"
        places.clear()
        return None
