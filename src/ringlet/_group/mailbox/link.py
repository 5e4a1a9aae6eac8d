"""A connection that carries messages, as records, and never waits. `_PythonLink` has a twin in C."""

import select
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType

from ringlet import _kernels
from ringlet._collectives.leaves import Concatenation
from ringlet._dtypes import Array
from ringlet._network import platform
from ringlet._network.security.aead import Bytes
from ringlet._network.security.records import HEADER, SNUG_PAYLOAD, BadRecord, payload_length
from ringlet._network.security.session import Session
from ringlet._network.sockets import receive_some, send_some

# A call moves about this many bytes at most, so that other links and Ctrl-C get their turn.
BURST = 4 << 20


class Link(ABC):
    """Encrypted, or in shared memory. One thread uses it at a time, and after any exception only closes it.

    A **note** is a record that holds a `Header` or a `Receipt`. Calls raise `OSError` if the link is broken.
    """

    def __init__(self, session: Session) -> None:
        self.sock = session.sock
        # Bytes that are sealed, and that the socket has yet to take.
        self.unsent = 0
        self._sent = self._notes = 0

    @abstractmethod
    def write(self, note: bytes | None = None, content: Sequence[Array] = (), start: int = 0) -> int:
        """Send what is unsent, the note, and the content from byte `start`. Returns how far it is sealed."""

    @abstractmethod
    def read_note(self) -> Bytes | None: ...

    @abstractmethod
    def read(self, out: Array, start: int) -> int:
        """Open records into flat bytes from `start` on, and return how far those are filled."""

    def expect(self, events: int) -> int:
        """What to poll the socket for, so as to wake once the link has one of these `events`."""
        return events

    def progress(self) -> object:
        """A value that changes while bytes arrive at the peer, or it answers. Any thread may ask."""
        return self._sent, self._notes, platform.unacknowledged(self.sock)

    def close(self) -> None:
        self.sock.close()


class _NativeLink(Link):
    def __init__(self, session: Session, native: ModuleType) -> None:
        super().__init__(session)
        self._native, self._shared = native, session.shared is not None
        self._state = native.new_link(session.for_c(), SNUG_PAYLOAD, BURST, BadRecord)

    def expect(self, events: int) -> int:
        if not self._shared:
            return events
        ready = self._native.link_expect(
            self._state, self.sock.fileno(), events & select.POLLOUT, events & select.POLLIN
        )
        return select.POLLIN | select.POLLOUT if ready else select.POLLIN  # The socket always has room.

    def write(self, note: bytes | None = None, content: Sequence[Array] = (), start: int = 0) -> int:
        fd = self.sock.fileno()
        outcome: tuple[int, int, int] = self._native.link_write(self._state, fd, note, content, start)
        sealed, self.unsent, self._sent = outcome
        return sealed

    def read_note(self) -> Bytes | None:
        note: bytes | None = self._native.link_read_note(self._state, self.sock.fileno())
        self._notes += note is not None
        return note

    def read(self, out: Array, start: int) -> int:
        filled: int = self._native.link_read(self._state, self.sock.fileno(), out, start)
        return filled


class _PythonLink(Link):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._sealer, self._opener = session.ciphers()
        self._outgoing = bytearray()
        self._incoming, self._arrived = memoryview(bytearray(HEADER.size)), 0

    def write(self, note: bytes | None = None, content: Sequence[Array] = (), start: int = 0) -> int:
        source, nbytes, stop = Concatenation(content), sum(each.nbytes for each in content), start + BURST
        if note is not None:
            self._outgoing += self._sealer.seal(note)
        while True:
            if start < min(nbytes, stop) and len(self._outgoing) < SNUG_PAYLOAD:
                size = min(nbytes - start, SNUG_PAYLOAD)
                self._outgoing += self._sealer.seal(source.read(start, size))
                start += size
            if not (self._outgoing and (count := send_some(self.sock, memoryview(self._outgoing)))):
                self.unsent = len(self._outgoing)
                return start
            del self._outgoing[:count]
            self._sent += count

    def read_note(self) -> Bytes | None:
        if (size := self._fetch()) is None:
            return None
        self._open(memoryview(note := bytearray(size)))
        self._notes += 1
        return note

    def read(self, out: Array, start: int) -> int:
        stop = min(out.size, start + BURST)
        while start < stop and (size := self._fetch()) is not None:
            if not 0 < size <= out.size - start:
                raise BadRecord("a record does not fit its message")
            self._open(out.data[start : start + size])
            start += size
        return start

    def _fetch(self) -> int | None:
        """The length of the next record's payload, once all of the record is here."""
        while self._arrived < len(self._incoming):
            if (count := receive_some(self.sock, self._incoming[self._arrived :])) is None:
                return None
            self._arrived += count
            if self._arrived == HEADER.size:
                rest = payload_length(self._incoming, SNUG_PAYLOAD) + self._opener.tag_size
                self._incoming = memoryview(bytearray(self._incoming) + bytes(rest))
        return payload_length(self._incoming)

    def _open(self, out: memoryview) -> None:
        record = self._incoming
        self._incoming, self._arrived = memoryview(bytearray(HEADER.size)), 0
        self._opener.open_into(record[: HEADER.size], record[HEADER.size :], out)


def new_link(session: Session) -> Link:
    """It takes over the session's socket and secrets."""
    return _PythonLink(session) if _kernels.native is None else _NativeLink(session, _kernels.native)
