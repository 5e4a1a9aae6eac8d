"""Memory for members on one machine.

It has no name, so only a process that is given its descriptor can map it, and it ends with the last of them.
The descriptor travels over a Unix socket, whose address and password come from a secret.
"""

import asyncio
import contextlib
import hmac
import mmap
import os
import socket
from collections.abc import Iterable, Iterator

from ringlet._log import log
from ringlet._network import platform
from ringlet._network.security.session import Segment, Session
from ringlet._network.sockets import new_socket, receive_exactly

# For each direction, a page of counters and a ring buffer.
SEGMENT_BYTES = 2 * (4096 + (2 << 20))
# Datagrams from strangers that are read past.
MOST_STRAYS = 64
# An address of 16 bytes, and a password.
SECRET_SIZE = 48


class Letterbox(contextlib.ExitStack):
    """A socket to which one that knows the secret can `hand_out` memory, until the block ends."""

    def __init__(self, secret: bytes) -> None:
        super().__init__()
        self.sock: socket.socket | None = None
        with _or_else_without():
            address, self._password = _meeting_point(secret)
            sock = self.enter_context(new_socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            sock.bind(address)
            if not address.startswith("\0"):
                self.callback(os.unlink, address)
            self.sock = sock

    def take(self, nbytes: int) -> mmap.mmap | None:
        """What has been handed out, if any. Anyone on the machine can see the address, and send to it."""
        if self.sock is None:
            return None
        with _or_else_without():
            for _ in range(MOST_STRAYS):
                given, descriptors, _, _ = socket.recv_fds(self.sock, len(self._password), 1)
                for descriptor in descriptors:
                    self.callback(os.close, descriptor)
                if descriptors and hmac.compare_digest(given, self._password):
                    return mmap.mmap(descriptors[0], nbytes)
        return None


def hand_out(nbytes: int, secrets: Iterable[bytes]) -> mmap.mmap | None:
    """New memory, sent to each letterbox. Write to it only once all have said that they have it."""
    with contextlib.ExitStack() as stack, _or_else_without():
        stack.callback(os.close, descriptor := platform.nameless_memory())
        os.ftruncate(descriptor, nbytes)
        memory = mmap.mmap(descriptor, nbytes)
        for address, password in map(_meeting_point, secrets):
            with new_socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.connect(address)
                socket.send_fds(sock, [password], [descriptor])
        return memory
    return None


async def offer(session: Session) -> Segment | None:
    """At one end, while the other calls `take`. None at both if either cannot. Raises `OSError`."""
    memory = hand_out(SEGMENT_BYTES, [_secret_of(session)]) if await _hear(session) else None
    await _say(session, memory is not None)
    return Segment(memory, 0) if await _hear(session) and memory else None


async def take(session: Session) -> Segment | None:
    with Letterbox(_secret_of(session)) as letterbox:
        await _say(session, letterbox.sock is not None)
        memory = letterbox.take(SEGMENT_BYTES) if await _hear(session) else None
    await _say(session, memory is not None)
    return None if memory is None else Segment(memory, 1)


def _secret_of(session: Session) -> bytes:
    return session.digest(b"ringlet segment address")[:16] + session.digest(b"ringlet segment password")


def _meeting_point(secret: bytes) -> tuple[str, bytes]:
    return platform.unix_address(f"ringlet-{secret[:16].hex()}"), secret[16:]


@contextlib.contextmanager
def _or_else_without() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        log.info("cannot share memory with a process on this machine, so more is copied: %s", error)


async def _say(session: Session, yes: bool) -> None:
    await asyncio.get_running_loop().sock_sendall(session.sock, bytes([yes]))


async def _hear(session: Session) -> bool:
    return await receive_exactly(session.sock, 1) == b"\1"
