"""The side of pairing where the code is typed: finds the offers on the network, and tries it on them."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Coroutine, Hashable, Sequence
from typing import Any

from ringlet._errors import RingletError
from ringlet._network import platform, sockets
from ringlet._network.addresses import CONTROL_PORTS, Endpoint, PeerEntry, resolve
from ringlet._network.discovery.cache import Announcement
from ringlet._network.discovery.mdns import Mdns
from ringlet._network.interfaces import dialable, local_addresses
from ringlet._network.pairing import handshake
from ringlet._network.pairing.handshake import MAX_ATTEMPTS, Attempt, WrongCode
from ringlet._network.security.cluster_key import KEY_SIZE, ClusterKey
from ringlet._network.tasks import Tasks

_SEARCH_EVERY = 1.0
_WAIT_FOR_OTHER_OFFERS = 1.0  # after a refusal: a neighbour may be pairing too
_MAX_TASKS = 200


class PairingClient:
    def __init__(self, code: str, peers: Sequence[PeerEntry], interface: Sequence[str]) -> None:
        self._code, self._peers, self._interface = code, peers, interface
        self._local = local_addresses(interface)
        self._tasks, self._trying = Tasks(), set[Hashable]()
        self._tried: set[bytes] = set()  # an offer has several addresses, and gets one attempt
        self._refusers: list[str] = []
        self._notes: dict[str, None] = {}
        self._announced: Endpoint | None = None
        self._result: tuple[ClusterKey, str] | None = None
        self._paired = asyncio.Event()
        self._deadline = 0.0

    async def run(self, timeout: float) -> tuple[ClusterKey, str]:
        """The key, and who gave it. Raises `RingletError` saying why none was had."""
        self._deadline = time.monotonic() + timeout
        discovery = Mdns(os.urandom(8).hex(), 0, {}, self._on_announcement, lambda _: None, handshake.SERVICE)
        try:
            while not self._result and (left := self._deadline - time.monotonic()) > 0:
                self._local = local_addresses(self._interface)
                await discovery.update(self._local)
                discovery.ask()
                for peer in self._peers:
                    self._spawn(peer, self._try_peer(peer))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._paired.wait(), min(left, _SEARCH_EVERY))
            if self._result:
                return self._result
            raise RingletError(self._explain(discovery, timeout))
        finally:
            await discovery.close()
            await self._tasks.close()

    def _spawn(self, subject: Hashable, work: Coroutine[Any, Any, None]) -> None:
        if subject in self._trying or len(self._trying) >= _MAX_TASKS:
            work.close()
            return
        self._trying.add(subject)
        self._tasks.start(work).add_done_callback(lambda _: self._trying.remove(subject))

    def _on_announcement(self, announcement: Announcement) -> None:
        if announcement.port in CONTROL_PORTS:
            self._announced = Endpoint(announcement.ips[0], announcement.port)
            self._dial(announcement.ips, [announcement.port])

    async def _try_peer(self, peer: PeerEntry) -> None:
        try:
            self._dial(await resolve(peer.host), peer.ports)
        except OSError:
            self._notes[f"The name {peer.host} does not resolve."] = None

    def _dial(self, ips: Sequence[str], ports: Sequence[int]) -> None:
        for port in ports:
            for host in (host for ip in ips for host in dialable(ip, self._local)):
                # Wrapped, because an endpoint equals the peer entry with the same host and port.
                self._spawn((Endpoint(host, port),), self._try_endpoint(Endpoint(host, port)))

    async def _try_endpoint(self, endpoint: Endpoint) -> None:
        try:
            with sockets.new_socket(endpoint.family) as sock:
                async with asyncio.timeout(handshake.EXCHANGE_TIMEOUT):
                    await asyncio.get_running_loop().sock_connect(sock, endpoint.sockaddr())
                    self._result = await self.exchange(sock, endpoint.host) or self._result
        except WrongCode:
            self._refusers.append(endpoint.host)
            self._deadline = min(self._deadline, time.monotonic() + _WAIT_FOR_OTHER_OFFERS)
        except OSError as error:
            self._notes[platform.unreachable_hint(error)] = None
        if self._result:
            self._paired.set()

    async def exchange(self, sock: socket.socket, address: str) -> tuple[ClusterKey, str] | None:
        """None if this offer is not to be tried. Raises `WrongCode`, or another `OSError`."""
        await handshake.send(sock, handshake.MAGIC + bytes([handshake.VERSION]))
        version = await handshake.receive_version(sock)
        if version != handshake.VERSION:
            older = "this machine" if version > handshake.VERSION else "that one"
            note = (
                f"{address} pairs by version {version}, this machine by {handshake.VERSION}: upgrade {older}."
            )
            self._notes[note] = None
            return None
        offer_id = await sockets.receive_exactly(sock, handshake.OFFER_ID_SIZE)
        if offer_id in self._tried or len(self._tried) >= MAX_ATTEMPTS:
            return None
        self._tried.add(offer_id)
        attempt = Attempt(sock, self._code, offer_id, offering=False)
        await handshake.send(sock, attempt.message)
        attempt.agree(await sockets.receive_exactly(sock, handshake.SPAKE2_SIZE))
        await attempt.receive()
        await attempt.send(handshake.host_name())
        reply = await attempt.receive()
        if len(reply) < KEY_SIZE:
            raise ConnectionError("the key is cut short")
        return ClusterKey(reply[:KEY_SIZE]), f"{handshake.shown_name(reply[KEY_SIZE:])} ({address})"

    def _explain(self, discovery: Mdns, timeout: float) -> str:
        if self._refusers:
            return f"that is not the code shown by {' or '.join(self._refusers)}. Check it and try again."
        if self._tried:
            return "the other machine broke off the exchange. Run `ringlet pair` there for a new code."
        lines = [f"no machine offered its key within {timeout:g} s. Is `ringlet pair` still running there?"]
        lines += [note for note in self._notes if note][:8]
        if self._announced:
            lines.append(f"An offer at {self._announced} was announced. Does a firewall block that TCP port?")
        elif not self._peers:
            silence = "" if discovery.heard_others else "no multicast was heard from any other machine"
            if cause := discovery.problem or silence:
                lines.append(f"Note: {cause}")
            lines.append("Where mDNS does not pass, add --peers and the other machine's address.")
        return "\n".join(lines)
