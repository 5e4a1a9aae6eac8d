"""What is said on a transfer's connection: one request, and the documents that answer it."""

from typing import TypeVar

import msgspec

from ringlet._network.security.records import BadRecord, decode
from ringlet._network.transport.stream import Stream, pieces
from ringlet._transfer.entry import Entry
from ringlet._wire import Count, Packed

MAX_DOCUMENT_BYTES = 256 << 20

T = TypeVar("T")


class DownloadRequest(Packed, frozen=True):
    """The digests of the wanted entries, each with the offset to start at. None asks for the `Listing`."""

    wanted: list[tuple[bytes, Count]] | None


class Listing(Packed, frozen=True):
    manifest: bytes
    entries: list[Entry]


async def send_bytes(stream: Stream, data: memoryview) -> None:
    await stream.send_value(len(data))
    for piece in pieces([data]):
        await stream.send(piece)


async def receive_length(stream: Stream) -> int:
    """A sender that is still hashing or reading says None now and then, to show that it is at work."""
    length: int | None = None
    while length is None:
        length = await stream.receive_value(Count | None)  # type: ignore[arg-type]
    return length


async def send_document(stream: Stream, document: DownloadRequest | Listing) -> None:
    await send_bytes(stream, memoryview(msgspec.msgpack.encode(document)))


async def receive_document(stream: Stream, kind: type[T]) -> T:
    if (length := await receive_length(stream)) > MAX_DOCUMENT_BYTES:
        raise BadRecord(f"a list of entries has {length} bytes, which is over the limit")
    data = memoryview(bytearray(length))
    await stream.receive_into(data)
    document: T = decode(data, kind)
    return document
