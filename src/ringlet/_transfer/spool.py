"""Where entries wait between their arrival and their use."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from ringlet._errors import RingletError
from ringlet._network.security.records import BadRecord
from ringlet._transfer.entry import Entry, new_digest


@dataclass
class _Slot:
    start: int
    digest: "hashlib._Hash"
    received: int = 0


class Spool(contextlib.AbstractContextManager["Spool"]):
    """Entries by digest, whole or in part, in an unnamed temporary file. For one thread at a time.

    Nothing is loaded until all has arrived and been checked, and yet no second copy is held in memory.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._slots: dict[bytes, _Slot] = {}
        self._end = 0

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.clear()

    def clear(self) -> None:
        file, self._file, self._slots, self._end = self._file, None, {}, 0
        if file:
            with contextlib.suppress(OSError):  # What a full disk refused is not wanted any more.
                file.close()

    def received(self, entry: Entry) -> int:
        return slot.received if (slot := self._slots.get(entry.digest)) else 0

    def append(self, entry: Entry, data: memoryview) -> None:
        """Raises `BadRecord`, and forgets the entry, if `data` completes it with the wrong digest."""
        if (slot := self._slots.get(entry.digest)) is None:
            slot = self._slots[entry.digest] = _Slot(self._end, new_digest(entry.kind))
            self._end += entry.nbytes
        with self._at(slot.start + slot.received) as file:
            file.write(data)
        slot.digest.update(data)
        slot.received += len(data)
        if slot.received == entry.nbytes and slot.digest.digest() != entry.digest:
            del self._slots[entry.digest]
            raise BadRecord(f"{entry.name!r} does not match its digest")

    def read_into(self, entry: Entry, buffer: memoryview) -> None:
        """Fill `buffer` with an entry that has arrived whole."""
        if not self.received(entry) == entry.nbytes == buffer.nbytes:
            raise RingletError(f"{entry.name!r} has not arrived with the size that it is listed with.")
        if entry.nbytes:
            with self._at(self._slots[entry.digest].start) as file:
                file.readinto(buffer)  # type: ignore[attr-defined]

    def read(self, entry: Entry) -> bytes:
        self.read_into(entry, buffer := memoryview(bytearray(entry.nbytes)))
        return bytes(buffer)

    @contextlib.contextmanager
    def _at(self, offset: int) -> Iterator[IO[bytes]]:
        """To a caller an `OSError` is the donor's fault, so this disk's own become another error."""
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.seek(offset)
            yield self._file
        except OSError as error:
            folder = f"the temporary folder {tempfile.tempdir}" if tempfile.tempdir else "a temporary folder"
            raise RingletError(
                f"What another machine sends cannot be written to {folder}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from None
