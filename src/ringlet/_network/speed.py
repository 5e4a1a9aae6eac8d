"""Measuring the speed of one route to a linked peer.

The receiver asks for filler in rounds, and times each from its request to its last byte, so a busy machine
can only make a route look slower. The rounds grow until one lasts long enough, which gets TCP out of slow
start and empties a shaper's bucket. The best of the rounds after that one counts.
"""

import asyncio
import contextlib
import os
import socket
import struct
import time
from typing import NamedTuple

from ringlet._network.channels import Channels
from ringlet._network.peer import Peer
from ringlet._network.routes import Route
from ringlet._network.sockets import receive_exactly
from ringlet._network.switchboard import Line

KIND = "speed"
ROUND_SECONDS = 0.012
SMALLEST_ROUND = 32 << 10
LARGEST_ROUND = 2 << 20
COUNTED_ROUNDS = 2
MOST_ROUNDS = 12
# A slow or distant route is judged by what it has shown after this long.
ENOUGH_SECONDS = 0.4
# A round that takes longer has stalled, as it does where large packets vanish.
PATIENCE = 1.5

# Bytes wanted next, or else zero and the bits per second that were measured.
_REQUEST = struct.Struct("!IQ")
_PIECE = 256 << 10


class Speed(NamedTuple):
    """Bits per second, to the peer and from it, and the addresses between which they went."""

    out: int
    back: int
    local_host: str
    remote_host: str


def serve(channels: Channels) -> None:
    async def answer(line: Line) -> None:
        with contextlib.closing(line), contextlib.suppress(OSError):
            await _supply(line.connection.sock)
            await _demand(line.connection.sock)

    channels.serve(KIND, answer)


async def measure(channels: Channels, peer: Peer, route: Route | None = None) -> Speed:
    """By `route` alone, or else by whatever a data link would take. Raises `OSError` if it carries nothing."""
    assert peer.card is not None
    line = await (channels.dial(peer, KIND, "", route) if route else channels.open(peer.card.id, KIND, ""))
    with contextlib.closing(line):
        try:
            back = await _demand(line.connection.sock)
            out = await _supply(line.connection.sock)
        except TimeoutError:
            raise TimeoutError("it connects, but data stalls. Does the path drop large packets?") from None
    return Speed(out, back, line.local_host, line.remote_host)


async def _demand(sock: socket.socket) -> int:
    loop, sink = asyncio.get_running_loop(), memoryview(bytearray(_PIECE))
    size, began = SMALLEST_ROUND, time.perf_counter()
    warm, rate = False, 0.0
    counted: list[float] = []
    for _ in range(MOST_ROUNDS):
        started, due = time.perf_counter(), size
        async with asyncio.timeout(PATIENCE):
            await loop.sock_sendall(sock, _REQUEST.pack(size, 0))
            while due:
                if not (count := await loop.sock_recv_into(sock, sink[:due])):
                    raise ConnectionError("the peer closed the connection")
                due -= count
        now = time.perf_counter()
        rate = size / (now - started)
        if warm:
            counted.append(rate)
        if len(counted) == COUNTED_ROUNDS or now - began > ENOUGH_SECONDS:
            break
        # The first round is also the one that waits for the peer to wake.
        warm = warm or size == LARGEST_ROUND or (size > SMALLEST_ROUND and now - started >= ROUND_SECONDS)
        if not warm:
            size = min(size * 3, LARGEST_ROUND)
    bits = round(8 * max(counted, default=rate))
    await loop.sock_sendall(sock, _REQUEST.pack(0, bits))
    return bits


async def _supply(sock: socket.socket) -> int:
    # Random, as some tunnels compress.
    loop, filler = asyncio.get_running_loop(), memoryview(os.urandom(_PIECE // 4) * 4)
    for _ in range(MOST_ROUNDS + 1):
        async with asyncio.timeout(2 * PATIENCE):
            size, bits = _REQUEST.unpack(await receive_exactly(sock, _REQUEST.size))
            if not size:
                return int(bits)
            if size > LARGEST_ROUND:
                break
            for sent in range(0, size, _PIECE):
                await loop.sock_sendall(sock, filler[: size - sent])
    raise ConnectionError("the peer asked for too much filler")
