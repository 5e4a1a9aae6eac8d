"""A connection for small messages, on which sending never waits."""

import asyncio
import contextlib
import errno
import socket
from array import array
from collections.abc import Callable

from ringlet._log import log
from ringlet._network import platform
from ringlet._network.security.records import HEADER, BadRecord, payload_length
from ringlet._network.transport.transport import Connection

# A peer that lets this much pile up has stopped reading.
MAX_BACKLOG = 16 << 20
SHORTAGE_PAUSE = 0.01


class HungUp(ConnectionError):
    """The peer's process has ended the link, and all that it sent has arrived."""


class ControlLink:
    """Owns a connection's socket, on the loop that made it.

    `on_message` gets each topic and payload. `BadRecord` from it ends the link; other exceptions are logged.

    A link is reset if a live node gives it up, or if the process ends with a record unsent. So an orderly end
    means that the peer's process has ended, and that nothing it said is missing.
    """

    def __init__(
        self,
        connection: Connection,
        on_message: Callable[["ControlLink", int, bytearray], None],
        on_lost: Callable[["ControlLink", OSError], None],
    ) -> None:
        self.connection = connection
        session = connection.session
        self.sock = session.sock
        self.name = session.digest(b"ringlet link name").hex()[:16]
        self.closed = asyncio.Event()
        self._on_message, self._on_lost = on_message, on_lost
        self._sealer, self._opener = session.ciphers()
        self._incoming, self._backlog = bytearray(), bytearray()
        self._finishing = self._resets = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.sock.fileno(), self._read)

    @property
    def backlogged(self) -> bool:
        return bool(self._backlog)

    def send(self, topic: int, payload: bytes) -> None:
        if self.closed.is_set() or self._finishing:
            return
        idle = not self._backlog
        self._backlog += self._sealer.seal(payload, topic)
        if len(self._backlog) > MAX_BACKLOG:
            self._finishing = True
            self._loop.call_soon(self.fail, ConnectionError("the peer has stopped reading"))
        elif idle:
            self._write()

    def finish(self) -> None:
        """Hang up once everything is sent. The link closes when the peer has hung up too."""
        self._finishing = True
        if not self._backlog:
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_WR)

    def fail(self, error: OSError) -> None:
        if not self.closed.is_set():
            try:
                self._on_lost(self, error)
            finally:
                self.abort()

    def abort(self) -> None:
        self._reset_when_closed(True)
        self.close()

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._loop.remove_reader(self.sock.fileno())
            self._loop.remove_writer(self.sock.fileno())
            self.sock.close()

    def _reset_when_closed(self, wanted: bool) -> None:
        if wanted != self._resets:
            self._resets = wanted
            with contextlib.suppress(OSError):
                self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes(array("i", [wanted, 0])))

    def _write(self) -> None:
        if self.closed.is_set():
            return
        self._loop.remove_writer(self.sock.fileno())
        try:
            del self._backlog[: self.sock.send(self._backlog, platform.send_flags())]
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno in (errno.ENOBUFS, errno.ENOMEM):
                # The socket still counts as writable, so waiting for that would spin.
                self._loop.call_later(SHORTAGE_PAUSE, self._write)
                return
            # No record may follow a lost one. Reading reports the end, after what the peer said before it.
            self._finishing = True
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_RD)
            return
        finally:
            self._reset_when_closed(bool(self._backlog))
        if self._backlog:
            self._loop.add_writer(self.sock.fileno(), self._write)
        elif self._finishing:
            self.finish()

    def _read(self) -> None:
        try:
            data = self.sock.recv(1 << 16)
            if not data:
                # A write that failed may have taken the error of a reset, which then reads as an end.
                raise (ConnectionError if self._finishing else HungUp)("the peer closed the connection")
            self._incoming += data
            self._deliver()
        except BlockingIOError:
            pass
        except OSError as error:
            self.fail(error)

    def _deliver(self) -> None:
        incoming = self._incoming
        while len(incoming) >= HEADER.size and not self.closed.is_set():
            header = bytes(incoming[: HEADER.size])
            length = payload_length(header)
            end = HEADER.size + length + self._opener.tag_size
            if len(incoming) < end:
                return
            payload = bytearray(length)
            self._opener.open_into(header, incoming[HEADER.size : end], memoryview(payload))
            del incoming[:end]
            try:
                self._on_message(self, HEADER.unpack(header)[1], payload)
            except BadRecord:
                raise
            except Exception:
                log.exception(
                    "a bug in ringlet: handling a message from %s failed", self.connection.remote_host
                )
