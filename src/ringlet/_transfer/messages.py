"""What is said on a transfer's connection: one request, and the documents that answer it."""

from ringlet._transfer.entry import Entry
from ringlet._wire import Count, Packed

MAX_DOCUMENT_BYTES = 256 << 20


class DownloadRequest(Packed, frozen=True):
    """The digests of the wanted entries, each with the offset to start at. None asks for the `Listing`."""

    wanted: list[tuple[bytes, Count]] | None


class Listing(Packed, frozen=True):
    manifest: bytes
    entries: list[Entry]
