"""A connection for bulk transfers outside the ring: state, and repaired results."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgspec

from ringlet._network import platform
from ringlet._network.security.aead import Bytes
from ringlet._network.security.records import HEADER, BadRecord, decode, payload_length
from ringlet._network.security.session import Session
from ringlet._wire import Count

RECORD_SIZE = 256 << 10

T = TypeVar("T")


class Stream(contextlib.AbstractContextManager["Stream"]):
    """Always encrypted. A call raises `OSError` once no byte has moved either way for `patience` seconds.

    While `suspect` says that the connection is probably dead, it raises after a second of that.
    """

    def __init__(
        self, session: Session, patience: float, suspect: Callable[[], bool] = lambda: False
    ) -> None:
        self._sock = session.sock
        self._sealer, self._opener = session.ciphers()
        self._patience, self._suspect = patience, suspect
        self._sent = self._received = 0
        self._loop = asyncio.get_running_loop()

    def __exit__(self, *_: object) -> None:
        self._sock.close()

    def progress(self) -> tuple[int, int]:
        """A value that changes while bytes arrive at the peer. Any thread may ask."""
        return self._sent, platform.unacknowledged(self._sock)

    async def send(self, payload: Bytes) -> None:
        async with self._while_moving():
            await self._loop.sock_sendall(self._sock, self._sealer.seal(payload))
        self._sent += 1
        await asyncio.sleep(0)  # On a fast link nothing else would get to run.

    async def send_value(self, value: object) -> None:
        await self.send(msgspec.msgpack.encode(value))

    async def receive_value(self, kind: type[T]) -> T:
        value: T = decode(await self._receive(lambda size: memoryview(bytearray(size))), kind)
        return value

    async def receive_into(self, buffer: memoryview) -> None:
        """Take records until they have filled `buffer` exactly."""

        def place(size: int) -> memoryview:
            if not 0 < size <= len(buffer):
                raise BadRecord(f"a record has {size} bytes where {len(buffer)} were due")
            return buffer[:size]

        while buffer:
            await asyncio.sleep(0)
            buffer = buffer[len(await self._receive(place)) :]

    async def send_sized(self, data: Bytes) -> None:
        """Flat bytes of any length: a record with that, and then the records that hold them."""
        await self.send_value(len(data))
        for start in range(0, len(data), RECORD_SIZE):
            await self.send(memoryview(data)[start : start + RECORD_SIZE])

    async def receive_length(self) -> int:
        """A sender that is still hashing or reading says None now and then, to show that it is at work."""
        length: int | None = None
        while length is None:
            length = await self.receive_value(Count | None)  # type: ignore[arg-type]
        return length

    async def receive_sized(self, kind: type[T], limit: int) -> T:
        """The message that the peer has encoded and given to `send_sized`."""
        if (length := await self.receive_length()) > limit:
            raise BadRecord(f"a message has {length} bytes, which is over the limit")
        await self.receive_into(data := memoryview(bytearray(length)))
        message: T = decode(data, kind)
        return message

    @contextlib.asynccontextmanager
    async def _while_moving(self) -> AsyncIterator[None]:
        """A slow link takes long to empty the kernel's buffer, during which no call here returns."""
        patience = self._patience
        interval = min(patience / 4, 0.5)
        timer: asyncio.TimerHandle

        def look(before: object) -> None:
            nonlocal timer
            if limit.expired():
                return
            if (now := (self._received, self.progress())) != before:
                limit.reschedule(self._loop.time() + patience)
            elif self._suspect():
                limit.reschedule(self._loop.time())
            timer = self._loop.call_later(interval, look, now)

        async with asyncio.timeout(patience) as limit:
            timer = self._loop.call_later(interval, look, None)
            try:
                yield
            finally:
                timer.cancel()

    async def _receive(self, place: Callable[[int], memoryview]) -> memoryview:
        async with self._while_moving():
            header = await self._read(HEADER.size)
            out = place(payload_length(header))
            self._opener.open_into(header, await self._read(len(out) + self._opener.tag_size), out)
        return out

    async def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := await self._loop.sock_recv_into(self._sock, rest)):
                raise ConnectionError("the peer closed the connection")
            rest, self._received = rest[count:], self._received + count
        return data
