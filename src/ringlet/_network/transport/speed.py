"""Measuring the speed of one route to a linked peer.

The receiver asks for filler in bursts, and times each from its request to its last byte, so a busy machine
can only make a route look slower. The bursts grow until one lasts long enough, which gets TCP out of slow
start and empties a shaper's bucket. The best of the bursts after that one counts.
"""

import asyncio
import contextlib
import math
import os
import socket
import struct
import time
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

from ringlet._network.routes import Route
from ringlet._network.sockets import receive_exactly, receive_into
from ringlet._network.transport.connector import Connector
from ringlet._network.transport.peer import Peer
from ringlet._network.transport.transport import Connection
from ringlet._wire import ConnectionKind

BURST_SECONDS = 0.008
SMALLEST_BURST = 32 << 10
LARGEST_BURST = 2 << 20
COUNTED_BURSTS = 2
MOST_BURSTS = 12
# From here up, a brief probe shows how busy the processors are more than it shows the link.
CEILING = 3e9
# A slow or distant route keeps the speed that it has shown after this long.
ENOUGH_SECONDS = 0.3
# A burst that takes longer has stalled, as it does where large packets vanish.
BURST_TIMEOUT = 1.5

# How long a path is busy in one burst of `measure_together`.
DUPLEX_SECONDS = 0.016

# Bytes wanted next and the bytes that come meanwhile, or else zero and the bits per second as measured.
_REQUEST = struct.Struct("!IQ")


class Speed(NamedTuple):
    """Bits per second, to the peer and from it, and the addresses between which they went."""

    out: int
    back: int
    local_host: str
    remote_host: str

    @property
    def slower(self) -> int:
        return min(self.out, self.back)


def serve(connector: Connector) -> None:
    async def answer(connection: Connection) -> None:
        with contextlib.closing(connection), contextlib.suppress(OSError):
            await follow(connection)

    connector.serve(ConnectionKind.SPEED, answer)


async def measure(
    connector: Connector, peer: Peer, route: Route | None = None, *, both: bool = True
) -> Speed:
    """By `route` alone, or else as a data link would go. Raises `OSError` if that carries nothing."""
    assert peer.info is not None
    connection = await (
        connector.dial(peer, ConnectionKind.SPEED, "", route)
        if route
        else connector.open(peer.info.id, ConnectionKind.SPEED, "")
    )
    with contextlib.closing(connection):
        return await lead(connection, both=both)


async def measure_together(connector: Connector, peer: Peer, routes: Sequence[Route], bits: int) -> float:
    """The bits per second with equal shares on all routes, in both directions at once, as in a collective.

    Routes may share a bottleneck, and a radio cannot send while it receives. `bits` is one route's speed.
    """
    size = min(max(int(bits / 8 * DUPLEX_SECONDS), SMALLEST_BURST), LARGEST_BURST)
    loop, filler, sink = asyncio.get_running_loop(), _filler()[:size], memoryview(bytearray(size))
    request = _REQUEST.pack(size, size) + filler
    with contextlib.ExitStack() as stack:
        socks = []
        for route in routes:
            connection = await connector.dial(peer, ConnectionKind.SPEED, "", route)
            socks.append(stack.enter_context(contextlib.closing(connection)).session.sock)
        ends = []
        # A burst is answered only once the last one has arrived, so a slow way out shows in the next.
        for _ in range(2 + 2 * COUNTED_BURSTS):
            async with asyncio.timeout(BURST_TIMEOUT):
                await _all(
                    *(loop.sock_sendall(sock, request) for sock in socks),
                    *(receive_into(sock, sink) for sock in socks),
                )
            ends.append(time.perf_counter())
    two_bursts = min(later - earlier for earlier, later in zip(ends[1:], ends[3:], strict=False))
    return 2 * 8 * size * len(routes) / two_bursts


async def lead(connection: Connection, *, both: bool = True) -> Speed:
    """Measure on a connection whose other end calls `follow`. Without `both`, only roughly, and inbound."""
    try:
        back = await _download(connection.session.sock, math.inf if both else CEILING)
        out = await _upload(connection.session.sock) if both else back
    except TimeoutError:
        raise TimeoutError("it connects, but data stalls. Does the path drop large packets?") from None
    return Speed(out, back, connection.local_host, connection.remote_host)


async def follow(connection: Connection) -> Speed:
    out = await _upload(connection.session.sock)
    return Speed(out, await _download(connection.session.sock), connection.local_host, connection.remote_host)


async def _download(sock: socket.socket, enough: float = math.inf) -> int:
    """Stops early on a route that shows `enough` bits per second."""
    sink, began = memoryview(bytearray(LARGEST_BURST)), time.perf_counter()
    # A burst must dwarf the delay, which is that of a distant peer, or of one whose program holds the GIL.
    delay = min([await _burst(sock, sink[:1]), await _burst(sock, sink[:1])])
    size, long_enough = SMALLEST_BURST, max(BURST_SECONDS, 4 * delay)
    while (seconds := await _burst(sock, sink[:size])) < long_enough or size == SMALLEST_BURST:
        if size == LARGEST_BURST or time.perf_counter() - began > ENOUGH_SECONDS:
            break
        size = min(size * 4, LARGEST_BURST)
    rates = [size / seconds] * COUNTED_BURSTS if 8 * size / seconds > enough else []
    while len(rates) < COUNTED_BURSTS and time.perf_counter() - began < ENOUGH_SECONDS:
        rates.append(size / await _burst(sock, sink[:size]))
    bits = round(8 * max(rates, default=size / seconds))
    await asyncio.get_running_loop().sock_sendall(sock, _REQUEST.pack(0, bits))
    return bits


async def _burst(sock: socket.socket, sink: memoryview) -> float:
    loop, started = asyncio.get_running_loop(), time.perf_counter()
    async with asyncio.timeout(BURST_TIMEOUT):
        await loop.sock_sendall(sock, _REQUEST.pack(len(sink), 0))
        await receive_into(sock, sink)
    return time.perf_counter() - started


async def _upload(sock: socket.socket) -> int:
    loop, filler = asyncio.get_running_loop(), _filler()
    for _ in range(MOST_BURSTS):
        async with asyncio.timeout(2 * BURST_TIMEOUT):
            size, other = _REQUEST.unpack(await receive_exactly(sock, _REQUEST.size))
            if not size:
                return int(other)
            sink = memoryview(bytearray(min(other, LARGEST_BURST)))
            await _all(loop.sock_sendall(sock, filler[:size]), receive_into(sock, sink))
    raise ConnectionError("the peer asked for too much filler")


def _filler() -> memoryview:
    """Random, as some tunnels compress."""
    return memoryview(os.urandom(SMALLEST_BURST) * (LARGEST_BURST // SMALLEST_BURST))


async def _all(*transfers: Coroutine[Any, Any, None]) -> None:
    """Side by side. None outlives a failure, after which its socket is closed."""
    try:
        async with asyncio.TaskGroup() as group:
            for transfer in transfers:
                group.create_task(transfer)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
