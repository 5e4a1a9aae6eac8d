"""Sockets that a forked child neither holds nor disturbs.

A child that kept a copy of a connection would hide its parent's death from the peers, and one that tidied
up the event loop at exit would unregister the parent's sockets from the selector that they share. So in a
child every tracked descriptor is pointed at /dev/null. Its number stays taken, which keeps the objects
that own it from closing something else later.
"""

import asyncio
import contextlib
import errno
import os
import socket
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from ringlet._log import log
from ringlet._network import platform
from ringlet._network.tasks import Tasks

Answer = Callable[[socket.socket, str], Coroutine[Any, Any, None]]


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


def new_loop() -> asyncio.AbstractEventLoop:
    """A tracked event loop, whatever loop policy the host program has set."""
    with no_fork:
        loop = asyncio.SelectorEventLoop()
        # asyncio has no public names for its selector and its wake-up pair.
        for name in "_selector", "_ssock", "_csock":
            if hasattr(part := getattr(loop, name, None), "fileno"):
                track(part)  # type: ignore[arg-type]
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
    reported = None
    while True:
        await _readable(listener)
        try:
            with contextlib.suppress(BlockingIOError, ConnectionAbortedError), no_fork:
                plain, address = listener.accept()
                return new_socket(listener.family, fileno=plain.detach()), address
        except OSError as error:  # out of descriptors, for now
            if error.errno != reported:
                reported, advice = error.errno, platform.descriptor_advice(str(error))
                log.warning("cannot accept a connection: %s. %s", error.strerror, advice)
            await asyncio.sleep(1)


async def serve(listener: socket.socket, tasks: Tasks, answer: Answer, most: int) -> None:
    """Call `answer` with each connection and its address, then close that. Cancelling closes `listener`.

    Past `most` connections the oldest is dropped, so that silent callers keep nobody out.
    """
    callers: dict[asyncio.Task[None], socket.socket] = {}
    with listener:
        while True:
            sock, address = await accept(listener)
            if len(callers) >= most:
                next(iter(callers)).cancel()
            callers[task := tasks.start(answer(sock, address[0]))] = sock
            task.add_done_callback(lambda done: callers.pop(done).close())


async def _readable(sock: socket.socket) -> None:
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


async def receive_into(sock: socket.socket, rest: memoryview) -> None:
    """Fill the buffer, and read no more. Raises `ConnectionError` if the peer hangs up first."""
    while rest:
        if not (count := await asyncio.get_running_loop().sock_recv_into(sock, rest)):
            raise ConnectionError("the peer closed the connection")
        rest = rest[count:]


async def receive_exactly(sock: socket.socket, size: int) -> bytes:
    await receive_into(sock, memoryview(data := bytearray(size)))
    return bytes(data)


def send_some(sock: socket.socket, data: memoryview) -> int | None:
    """How many bytes a non-blocking socket took, or None if it takes none now."""
    try:
        return sock.send(data, platform.send_flags())
    except OSError as error:
        # macOS says ENOBUFS when it is briefly short of packet buffers.
        if error.errno not in (errno.EAGAIN, errno.ENOBUFS):
            raise
        return None


def receive_some(sock: socket.socket, out: memoryview) -> int | None:
    """How many bytes had arrived, or None if none has. Raises `ConnectionError` once the peer has hung up."""
    with contextlib.suppress(BlockingIOError):
        if not (count := sock.recv_into(out)):
            raise ConnectionError("the peer closed the connection")
        return count
    return None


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
