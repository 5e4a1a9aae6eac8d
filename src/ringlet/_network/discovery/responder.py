"""One zeroconf responder, for one address family, behind a packet filter.

zeroconf listens on the wildcard address, caches all that it hears and logs socket errors as warnings.
So each of its sockets is given a filter, which sees packets and errors first and passes on only queries
that deserve an answer.
"""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from zeroconf import DNSOutgoing, IPVersion, ServiceInfo
from zeroconf.asyncio import AsyncZeroconf

from ringlet._log import log
from ringlet._network import platform, sockets
from ringlet._network.interfaces import LocalAddress

MDNS_PORT = 5353
_MAX_PACKET = 9000  # RFC 6762, section 17

# Takes a packet and the host that sent it, and a function that has zeroconf answer the packet.
OnPacket = Callable[[bytes, str, Callable[[], None]], None]


class _PacketFilter(asyncio.DatagramProtocol):
    def __init__(self, transport: Any, on_packet: OnPacket, on_error: Callable[[OSError], None]) -> None:
        self._sock = transport.get_extra_info("socket")
        self._zeroconf = transport.get_protocol()
        self._on_packet, self._on_error = on_packet, on_error
        platform.hear_only_joined_groups(self._sock)
        transport.set_protocol(self)
        transport.max_size = _MAX_PACKET + 1  # asyncio would allocate 256 KiB for each packet
        sockets.track(self)

    def fileno(self) -> int:
        return int(self._sock.fileno())

    def datagram_received(self, data: bytes, addr: tuple[Any, ...]) -> None:
        if len(data) > _MAX_PACKET:
            return
        source = addr[0].partition("%")[0].removeprefix("::ffff:")
        self._on_packet(data, source, lambda: self._zeroconf.datagram_received(data, addr))

    def error_received(self, exc: Exception) -> None:
        if isinstance(exc, OSError):
            self._on_error(exc)


class Responder:
    """Owns a zeroconf instance and its sockets. Belongs to the event loop that opened it."""

    def __init__(self, zeroconf: AsyncZeroconf) -> None:
        self._zeroconf = zeroconf
        self._announcing: asyncio.Future[Any] | None = None

    @classmethod
    async def open(
        cls, addresses: Sequence[LocalAddress], on_packet: OnPacket, on_error: Callable[[OSError], None]
    ) -> Self:
        """Listen on the interfaces of `addresses`, which are of one family. Raises `OSError`."""
        version = addresses[0].version
        _check_port(socket.AF_INET if version == 4 else socket.AF_INET6)
        # zeroconf shows its sockets only once it has started, a few turns of the loop later.
        with sockets.no_fork:
            self = cls(_quiet_zeroconf(addresses))
            try:
                await self._zeroconf.zeroconf.async_wait_for_start()
                for reader in self._zeroconf.zeroconf.engine.readers:
                    _PacketFilter(reader.transport, on_packet, on_error)
                if not self._zeroconf.zeroconf.engine.senders:
                    raise OSError("no network interface would join its multicast group")
            except BaseException:
                await self.close(goodbye=False)
                raise
        return self

    async def announce(self, info: ServiceInfo) -> None:
        # Instance names are random, so the second that probing for a conflict takes is saved.
        announcing = await self._zeroconf.async_register_service(
            info, cooperating_responders=True, strict=False
        )
        self._announcing = asyncio.ensure_future(announcing)

    def send(self, message: DNSOutgoing) -> None:
        self._zeroconf.zeroconf.async_send(message)

    async def close(self, *, goodbye: bool) -> None:
        if self._announcing:
            self._announcing.cancel()
        # A goodbye is only a hint, so send it once. zeroconf would take a quarter of a second to repeat it.
        farewell = self._zeroconf.zeroconf.generate_unregister_all_services()
        if farewell and goodbye:
            self.send(farewell)
        # A transport with unsent packets would stay open until they had gone.
        transports = [reader.transport for reader in self._zeroconf.zeroconf.engine.readers]
        await self._zeroconf.async_close()
        for transport in transports:
            transport.abort()
        await asyncio.sleep(0)


def _check_port(family: int) -> None:
    with sockets.new_socket(family, socket.SOCK_DGRAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        probe.bind(("", MDNS_PORT))


def _quiet_zeroconf(addresses: Sequence[LocalAddress]) -> AsyncZeroconf:
    """zeroconf warns of each interface that it cannot use. That goes to our debug log instead."""
    thread, theirs = threading.get_ident(), logging.getLogger("zeroconf")

    def divert(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            log.debug("zeroconf: %s", record.getMessage())
        return record.thread != thread

    first = {address.interface: address for address in reversed(addresses)}
    theirs.addFilter(divert)
    try:
        if addresses[0].version == 4:
            return AsyncZeroconf([address.ip for address in first.values()], ip_version=IPVersion.V4Only)
        return AsyncZeroconf([socket.if_nametoindex(name) for name in first], ip_version=IPVersion.V6Only)
    except RuntimeError as error:  # an interface went away meanwhile
        raise OSError(str(error)) from error
    finally:
        theirs.removeFilter(divert)
