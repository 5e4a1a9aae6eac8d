"""Sockets that a forked child neither holds nor disturbs.

A child that kept a copy of a connection would hide its parent's death from the peers, and one that tidied
up the event loop at exit would unregister the parent's sockets from the selector that they share. So in a
child every tracked descriptor is pointed at /dev/null. Its number stays taken, which keeps the objects
that own it from closing something else later.
"""

import asyncio
import contextlib
import os
import socket
import threading
import weakref
from typing import Any, Protocol


class HasFileno(Protocol):
    def fileno(self) -> int: ...


# Held across every fork. Hold it from making a descriptor until it is tracked.
no_fork = threading.RLock()
_tracked: weakref.WeakValueDictionary[int, HasFileno] = weakref.WeakValueDictionary()


class _Socket(socket.socket):
    def close(self) -> None:
        # A closing socket forgets its number just before the kernel does.
        with no_fork:
            super().close()


def track(owner: HasFileno) -> None:
    """Keep `owner`'s descriptor from forked children, for as long as it is open."""
    with no_fork:
        _tracked[id(owner)] = owner


def track_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Track a selector loop's selector and wake-up pair, for which asyncio has no public names."""
    for name in "_selector", "_ssock", "_csock":
        part = getattr(loop, name, None)
        if part is not None and hasattr(part, "fileno"):
            track(part)


def new_loop() -> asyncio.AbstractEventLoop:
    """A tracked event loop, whatever loop policy the host program has set."""
    with no_fork:
        loop = asyncio.SelectorEventLoop()
        track_loop(loop)
    return loop


def new_socket(family: int, kind: int = socket.SOCK_STREAM, fileno: int | None = None) -> socket.socket:
    """A tracked, non-blocking socket."""
    with no_fork:
        sock = _Socket(family, kind, fileno=fileno)
        track(sock)
    sock.setblocking(False)
    return sock


async def accept(listener: socket.socket) -> tuple[socket.socket, Any]:
    """The next connection, tracked and non-blocking. Cancel this before closing `listener`."""
    while True:
        await _readable(listener)
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError), no_fork:
            plain, address = listener.accept()
            return new_socket(listener.family, fileno=plain.detach()), address


async def _readable(sock: socket.socket) -> None:
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


async def receive_exactly(sock: socket.socket, size: int) -> bytes:
    """Read `size` bytes and no more. Raises `ConnectionError` if the peer hangs up first."""
    loop, data = asyncio.get_running_loop(), bytearray()
    while len(data) < size:
        part = await loop.sock_recv(sock, size - len(data))
        if not part:
            raise ConnectionError("the peer closed the connection")
        data += part
    return bytes(data)


def _disown_in_child() -> None:
    try:
        descriptors = set()
        for owner in list(_tracked.values()):
            with contextlib.suppress(OSError, ValueError):  # a closed selector or file
                descriptors.add(owner.fileno())
        _tracked.clear()
        descriptors.discard(-1)
        if not descriptors:
            return
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in descriptors - {null}:
            os.dup2(null, descriptor, inheritable=False)
        # A kqueue is not inherited, so /dev/null may have been given its number.
        if null not in descriptors:
            os.close(null)
    finally:
        no_fork.release()


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_disown_in_child)
