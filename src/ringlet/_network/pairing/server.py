"""The side of pairing that has the key: shows a code, and gives the key to the one machine that knows it."""

import asyncio
import contextlib
import errno
import os
import secrets
import socket
from collections.abc import Callable, Sequence

from ringlet._errors import RingletError
from ringlet._network import sockets
from ringlet._network.addresses import CONTROL_PORTS, Endpoint
from ringlet._network.discovery.mdns import Mdns
from ringlet._network.interfaces import local_addresses
from ringlet._network.pairing import handshake
from ringlet._network.pairing.handshake import CODE_DIGITS, MAX_ATTEMPTS, Attempt
from ringlet._network.security.cluster_key import ClusterKey, note_key_shared
from ringlet._network.tasks import Tasks
from ringlet._network.transport.listeners import listen

_MAX_CONNECTIONS = 64
_POLL = 1.0


class PairingServer:
    """Good for one machine and `MAX_ATTEMPTS` attempts. `tell` gets lines for the user."""

    def __init__(self, key: ClusterKey, tell: Callable[[str], None]) -> None:
        self.code = f"{secrets.randbelow(10**CODE_DIGITS):0{CODE_DIGITS}}"
        self._key, self._tell = key, tell
        self._id = os.urandom(handshake.OFFER_ID_SIZE)
        self._started = self._failed = 0
        self._given = False
        self._ended = asyncio.Event()
        self._taker = ""

    async def run(self, interface: Sequence[str], timeout: float, on_ready: Callable[[int], None]) -> str:
        """Call `on_ready` with the port, then return who took the key. Raises `RingletError` if none did."""
        listeners = _listen(interface)
        port = listeners[0].getsockname()[1]
        discovery = Mdns(self._id.hex(), port, {}, lambda _: None, lambda _: None, handshake.SERVICE)
        tasks = Tasks()
        for listener in listeners:
            tasks.start(sockets.serve(listener, tasks, self.serve, _MAX_CONNECTIONS))
        try:
            await discovery.update(local_addresses(interface))
            on_ready(port)
            if discovery.problem:
                self._tell(f"Note: {discovery.problem}")
            tasks.keep_running(lambda: _follow_addresses(discovery, interface), "following the addresses")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), timeout)
        finally:
            await tasks.close()
            await discovery.close()
        if self._taker:
            return self._taker
        reason = f"{MAX_ATTEMPTS} attempts failed" if self._ended.is_set() else f"{timeout:g} s have passed"
        raise RingletError(f"{reason}, so the code is no longer good. Run `ringlet pair` for a new one.")

    async def serve(self, sock: socket.socket, address: str) -> None:
        """Handle one connection. It costs an attempt only if it gets as far as a guess."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(handshake.EXCHANGE_TIMEOUT):
                version = await handshake.receive_version(sock)
                await handshake.send(sock, handshake.MAGIC + bytes([handshake.VERSION]) + self._id)
                if version != handshake.VERSION:
                    return
                guess = await sockets.receive_exactly(sock, handshake.SPAKE2_SIZE)
                if self._started < MAX_ATTEMPTS:
                    # Counted before the reply, which lets the peer check its guess and hang up.
                    self._started += 1
                    await self._attempt(sock, address, guess)

    async def _attempt(self, sock: socket.socket, address: str, guess: bytes) -> None:
        try:
            attempt = Attempt(sock, self.code, self._id, offering=True)
            attempt.agree(guess)
            await handshake.send(sock, attempt.message)
            await attempt.send(b"")
            name = await attempt.receive()
            if not self._given:
                self._given = True
                note_key_shared()
                await attempt.send(self._key.secret + handshake.host_name())
                self._taker = f"{handshake.shown_name(name)} ({address})"
        finally:
            if not self._given:
                self._failed += 1
                self._tell(f"{address} did not have the code (attempt {self._failed} of {MAX_ATTEMPTS}).")
            if self._taker or self._failed == MAX_ATTEMPTS:
                self._ended.set()


async def _follow_addresses(discovery: Mdns, interface: Sequence[str]) -> None:
    while True:
        await asyncio.sleep(_POLL)
        await discovery.update(local_addresses(interface))


def _listen(interface: Sequence[str]) -> list[socket.socket]:
    """Listen on the first free control port, which firewalls that admit ringlet leave open."""
    hosts = [address.host for address in local_addresses(interface)] if interface else ["0.0.0.0", "::"]
    for port in CONTROL_PORTS:
        listeners = []
        for host in hosts:
            try:
                listeners.append(listen(Endpoint(host, port)))
            except OSError as error:  # otherwise this family or address is not to be had
                if error.errno == errno.EADDRINUSE:
                    break
        else:
            if not listeners:
                raise RingletError("cannot listen: no chosen network interface is up and has an address")
            return listeners
        for listener in listeners:
            listener.close()
    raise RingletError(f"TCP ports {CONTROL_PORTS[0]} to {CONTROL_PORTS[-1]} are all in use. Stop a job.")
