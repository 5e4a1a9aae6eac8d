"""The unit of a transfer, how it is asked for, what offers it and what takes it."""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

from ringlet._wire import Count, Packed

MAX_DOCUMENT_BYTES = 256 << 20


class Entry(Packed, frozen=True):
    """One array or file. A tied array is one entry, with its other names as `aliases`."""

    name: str
    digest: bytes  # As `entry_digest` gives it.
    nbytes: Count
    frozen: bool
    kind: str = ""  # An array's type and shape, as in `float32[2, 3]`.
    aliases: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases


class DownloadRequest(Packed, frozen=True):
    """The digests of the wanted entries, each with the offset to start at. None asks for the `Listing`."""

    wanted: list[tuple[bytes, Count]] | None


class Listing(Packed, frozen=True):
    manifest: bytes
    entries: list[Entry]


def new_digest(kind: str) -> "hashlib._Hash":
    """An entry's digest is SHA-256 of its `kind`, and then of its bytes."""
    return hashlib.sha256(kind.encode())


def entry_digest(kind: str, data: Any) -> bytes:
    digest = new_digest(kind)
    digest.update(data)
    return digest.digest()


class Source(Protocol):
    """What a node serves. `entries` and `read` are used on a worker thread, and may take long."""

    @property
    def manifest(self) -> bytes:
        """Whatever else the receiver needs to put the entries to use."""

    @property
    def entries(self) -> Sequence[Entry]: ...

    def read(self, entry: Entry) -> Any:
        """The entry's bytes, as a contiguous buffer."""


class Sink(Protocol):
    """Where a receiver keeps what arrives, such as a `Spool`."""

    def received(self, entry: Entry) -> int:
        """How many of the entry's bytes are here."""

    def append(self, entry: Entry, data: memoryview) -> None:
        """Raises `BadRecord`, and forgets the entry, if `data` completes it with the wrong digest."""
