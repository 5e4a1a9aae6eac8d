"""Announces this process by mDNS, and reports the others. An announcement is only a hint of where to dial."""

import asyncio
import errno
import functools
import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence

from zeroconf import DNSOutgoing, DNSQuestion, ServiceInfo

from ringlet._log import log
from ringlet._network import platform
from ringlet._network.discovery.cache import MAX_ADDRESSES, Announcement, ServiceCache
from ringlet._network.discovery.responder import MDNS_PORT, Responder
from ringlet._network.interfaces import LocalAddress, advertised, local_addresses

_HEADER_SIZE = 12
_IS_RESPONSE = 0x80  # in the header's third byte
_TYPE_PTR, _CLASS_IN = 12, 1
_REPEAT_AFTER = 0.5  # seconds within which the same answer, or the same question, is not worth handling
_ASK_ANYWAY_AFTER = 3.0
_MAX_RECENT = 256
_MAX_WAITING_QUERIES = 8


class Mdns:
    """Owns a responder for each IP version. Runs on one event loop, and calls back there for every answer."""

    def __init__(
        self,
        instance: str,
        port: int,
        properties: Mapping[str, str],
        on_announcement: Callable[[Announcement], None],
        on_goodbye: Callable[[str], None],
        service: str = "_ringlet._tcp.local.",
    ) -> None:
        self.heard_others = False
        self._instance, self._port, self._properties = instance, port, dict(properties)
        self._on_announcement, self._on_goodbye = on_announcement, on_goodbye
        self._service = service
        self._marker = service.partition(".")[0].lstrip("_")  # in every packet about this service
        self._cache = ServiceCache(service)
        self._local: tuple[LocalAddress, ...] = ()
        self._own_ips: set[str] = set()
        self._responders: dict[int, Responder] = {}
        self._changing = asyncio.Lock()
        self._closed = False
        self._failure: OSError | None = None
        self._refusal: OSError | None = None
        self._recent: dict[tuple[bytes, bool], float] = {}
        self._waiting: dict[tuple[int, bytes], Callable[[], None]] = {}
        self._pause: asyncio.TimerHandle | None = None
        self._own_queries: list[bytes] = []
        self._asked_at = self._overheard_at = -math.inf

    @property
    def problem(self) -> str:
        """Why mDNS cannot work, or an empty string."""
        if self._failure and self._failure.errno == errno.EADDRINUSE:
            return f"another program holds UDP port {MDNS_PORT} and does not share it, so mDNS cannot run"
        if self._failure:
            advice = platform.descriptor_advice(str(self._failure))
            return f"mDNS cannot run: {self._failure}{advice and '. '}{advice}"
        if not self._responders:
            return "mDNS cannot run: no network interface is up and has an address"
        if self._refusal and not self.heard_others:
            hint = platform.unreachable_hint(self._refusal)
            return f"this machine may not send mDNS. {hint or f'Allow UDP port {MDNS_PORT} in its firewall.'}"
        return ""

    async def update(self, local: Sequence[LocalAddress]) -> None:
        """Announce and query on `local`, if it is new or the last try failed. See `problem` for errors."""
        async with self._changing:
            if self._closed or (tuple(local) == self._local and not self._failure):
                return
            self._own_ips = {address.ip for address in (*local, *local_addresses(()))}
            await self._stop(goodbye=False)
            self._local, self._failure = tuple(local), None
            failures = [await self._start_family(version) for version in (4, 6)]
            if not self._responders:
                self._failure = failures[0] or failures[1]
            self._query()

    def ask(self) -> None:
        """Have every instance answer again. Answers are multicast, so another node's question serves too."""
        now = time.monotonic()
        # That question may have gone out on only some of our interfaces, so it serves only for a while.
        served = now - self._overheard_at < _REPEAT_AFTER and now - self._asked_at < _ASK_ANYWAY_AFTER
        if not served:
            self._query()

    async def close(self) -> None:
        self._closed = True
        async with self._changing:
            await self._stop(goodbye=True)

    async def _start_family(self, version: int) -> OSError | None:
        # Linux has no IPv6 multicast on its loopback interface.
        addresses = [a for a in self._local if a.version == version and a.ip != "::1"]
        if not addresses:
            return None
        addresses.sort(key=lambda address: not address.loopback)
        try:
            responder = await Responder.open(
                addresses, functools.partial(self._on_packet, version), self._on_error
            )
        except OSError as error:
            log.debug("no mDNS over IPv%d: %s", version, error)
            return error
        self._responders[version] = responder
        await responder.announce(self._info())
        return None

    async def _stop(self, *, goodbye: bool) -> None:
        self._waiting.clear()
        if self._pause:
            self._pause.cancel()
            self._pause = None
        while self._responders:
            await self._responders.popitem()[1].close(goodbye=goodbye)

    def _info(self) -> ServiceInfo:
        ips = list(dict.fromkeys(address.ip for address in advertised(self._local)))[:MAX_ADDRESSES]
        return ServiceInfo(
            self._service,
            f"{self._instance}.{self._service}",
            self._port,
            properties=self._properties,
            # Not the host name, which may be shared, or claimed by the system's own responder.
            server=f"{self._marker}-{hashlib.sha256(self._instance.encode()).hexdigest()[:16]}.local.",
            parsed_addresses=ips or ["127.0.0.1"],
        )

    def _query(self) -> None:
        self._asked_at, self._refusal = time.monotonic(), None
        query = DNSOutgoing(0)
        query.add_question(DNSQuestion(self._service, _TYPE_PTR, _CLASS_IN))
        # Our record, as a known answer, sets this query apart from the others: zeroconf drops repeats.
        query.add_answer_at_time(self._info().dns_pointer(), 0)
        self._own_queries = query.packets()
        for responder in self._responders.values():
            responder.send(query)

    def _on_error(self, error: OSError) -> None:
        if error.errno == errno.EPERM or platform.unreachable_hint(error):
            self._refusal = error

    def _on_packet(self, version: int, packet: bytes, source: str, answer: Callable[[], None]) -> None:
        over_loopback = source.startswith("127.") or source == "::1"
        allowed = any(address.loopback == over_loopback for address in self._local)
        if self._closed or not allowed or len(packet) <= _HEADER_SIZE:
            return
        if not over_loopback and source not in self._own_ips:
            self.heard_others = True
        if self._marker.encode() not in packet.lower():
            return
        if packet[2] & _IS_RESPONSE:
            self._on_response(packet, over_loopback)
        else:
            self._on_query(version, packet, answer)

    def _on_response(self, packet: bytes, over_loopback: bool) -> None:
        now = time.monotonic()
        if now - self._recent.get((packet, over_loopback), -math.inf) < _REPEAT_AFTER:
            return
        if len(self._recent) >= _MAX_RECENT:
            self._recent.clear()
        self._recent[packet, over_loopback] = now
        announcements, goodbyes = self._cache.read(packet, over_loopback=over_loopback)
        for announcement in announcements:
            if announcement.instance != self._instance:
                self._on_announcement(announcement)
        for instance in goodbyes:
            if instance != self._instance:
                self._on_goodbye(instance)

    def _on_query(self, version: int, packet: bytes, answer: Callable[[], None]) -> None:
        if packet in self._own_queries:
            return
        self._overheard_at = time.monotonic()
        self._waiting[version, packet] = answer
        if len(self._waiting) > _MAX_WAITING_QUERIES:
            del self._waiting[next(iter(self._waiting))]
        if not self._pause:
            self._answer_waiting()

    def _answer_waiting(self) -> None:
        """Answer in batches, further apart the more nodes there are: each of n nodes reads all n answers."""
        waiting, self._waiting, self._pause = self._waiting, {}, None
        if waiting:
            pause = min(2.0, 0.05 + len(self._cache) ** 2 / 2000)
            self._pause = asyncio.get_running_loop().call_later(pause, self._answer_waiting)
        for answer in waiting.values():
            answer()
