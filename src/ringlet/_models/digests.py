"""Digests of the parts of a model's files, kept from run to run so that each part is hashed once."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

import msgspec

from ringlet._errors import RingletError
from ringlet._network.security.home import home, write_private

_CHUNK = 1 << 20
# By the file's name, the offset and the size: the file's stamp at the time, and the digest.
_Known = dict[tuple[str, int, int], tuple[tuple[int, ...], bytes]]


class Digests:
    """Those of one model's folder. Any thread may call it. If ringlet's home fails, it only costs time."""

    def __init__(self, folder: Path) -> None:
        self._name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
        self._known: _Known = {}
        with contextlib.suppress(RingletError, OSError, msgspec.DecodeError):
            self._known = msgspec.msgpack.decode((home() / "digests" / self._name).read_bytes(), type=_Known)

    def of(self, path: Path, offset: int, nbytes: int) -> bytes:
        """The `entry_digest` of a part of the file as it is now. Raises `OSError`."""
        status = path.stat()
        stamp, digest = self._known.get((path.name, offset, nbytes), ((), b""))
        if stamp != _stamp(status):
            # A write in the same tick of the file system's clock as the last one would not change the stamp.
            tick = 0.02 if status.st_ctime_ns % 10**9 else 2.0
            if 0 <= (age := time.time() - status.st_ctime) < tick:
                time.sleep(tick - age)
            digest = _hash(path, offset, nbytes)
            self._known[path.name, offset, nbytes] = _stamp(status), digest
        return digest

    def note(self, path: Path, digest: bytes) -> None:
        """Of a whole file that this process has just written."""
        os.utime(path, (time.time(), time.time() - 2))  # So that even a write in this tick changes the stamp.
        status = path.stat()
        self._known[path.name, 0, status.st_size] = _stamp(status), digest

    def save(self) -> None:
        with contextlib.suppress(RingletError):
            write_private(home() / "digests" / self._name, msgspec.msgpack.encode(self._known), replace=True)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """A program can set a file's modification time back, but not its change time."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(path: Path, offset: int, nbytes: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(offset)
        for start in range(0, nbytes, _CHUNK):
            digest.update(file.read(min(_CHUNK, nbytes - start)))
    return digest.digest()
