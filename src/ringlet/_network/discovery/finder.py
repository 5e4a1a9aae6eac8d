"""The discovery loop: it looks for nodes by mDNS, and at the hosts that the user listed in `peers`."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from ringlet._network.addresses import PeerEntry, resolve
from ringlet._network.discovery.cache import Announcement
from ringlet._network.discovery.mdns import Mdns
from ringlet._network.tasks import Tasks
from ringlet._network.transport.dial import DialTarget, dial
from ringlet._network.transport.mesh import Mesh
from ringlet._network.transport.node_info import TAG_LENGTH
from ringlet._network.transport.peer import Contact, Peer
from ringlet._network.transport.transport import Transport

# Seconds between searches once a group is whole, when only newcomers and rival groups are left to find.
IDLE_PAUSE = 10.0
# With more links than this, a node searches less often.
CROWD = 8


class Finder(ABC):
    """Owns the mDNS responder and the tasks that search. Belongs to the event loop that starts it.

    A subclass decides what becomes of the nodes that are found.
    """

    # Seconds between mDNS queries while `eager`. Listed hosts are dialled twice as often.
    interval = 1.0
    dial_limit: float | None = None

    def __init__(self, transport: Transport, entries: Sequence[PeerEntry]) -> None:
        self.transport, self.entries = transport, entries
        self.discovery: Mdns | None = None
        self.eager = True
        # For each listed host: why its last try failed (empty if it answered), and the tries so far.
        self.unanswered: dict[PeerEntry, str] = {}
        self.tries: Counter[PeerEntry] = Counter()
        # The addresses that each listed host's name gave last, and the resolver's error while it gives none.
        self.addresses: dict[PeerEntry, list[str]] = {}
        self.unresolved: dict[PeerEntry, str] = {}
        self._tasks = Tasks()

    async def close(self) -> None:
        await self._tasks.close()
        if self.discovery:
            await self.discovery.close()

    @abstractmethod
    def _announced(self, announcement: Announcement) -> None: ...

    @abstractmethod
    def _answered(self, contact: Contact, target: DialTarget, entry: PeerEntry | None) -> str:
        """A node has answered at `target`. Returns why it does not count, or an empty string."""

    @abstractmethod
    async def _interfaces_polled(self, changed: bool) -> None: ...

    def _ports(self, entry: PeerEntry) -> Sequence[int]:
        return entry.ports

    def _linked(self) -> list[Peer]:
        return []

    async def _start(
        self, instance: str | None, properties: dict[str, str], on_goodbye: Callable[[str], None]
    ) -> None:
        """Start searching, and announce this process under the mDNS name `instance`. None turns mDNS off."""
        for entry in self.entries:
            self._tasks.keep_running(partial(self._keep_dialling, entry), f"dialling {entry}")
        if instance:
            info = self.transport.info
            properties = properties | {"host": info.host[:60]}
            self.discovery = Mdns(instance, info.control_port, properties, self._announced, on_goodbye)
            await self.discovery.update(self.transport.local)
            self._tasks.keep_running(partial(self._keep_asking, self.discovery), "the search by mDNS")
        self._tasks.keep_running(self._poll_interfaces, "following the network interfaces")

    async def _sweep(self, ips: Sequence[str], ports: Sequence[int], entry: PeerEntry | None) -> str:
        """Dial all these ports of one host. Returns why no node answered, or an empty string."""

        async def try_port(port: int) -> str:
            targets = [DialTarget(route, port) for route in routes]
            if any(peer.typed in targets for peer in self._linked()):
                return ""
            try:
                async with asyncio.timeout(self.dial_limit):
                    answer = await dial(targets, None)
            except OSError as error:
                return str(error) or "no answer"
            answer.sock.close()
            contact = Contact(answer.tag, entry.host if entry else "", (answer.target.route.host,), port)
            return self._answered(contact, answer.target, entry)

        routes = self.transport.routes(ips)
        errors = await asyncio.gather(*map(try_port, ports))
        return errors[0] if all(errors) else ""

    async def _pause(self, eager_pause: float) -> None:
        waited = 0.0
        while waited < (eager_pause if self.eager else IDLE_PAUSE):
            await asyncio.sleep(eager_pause)
            waited += eager_pause

    async def _keep_asking(self, discovery: Mdns) -> None:
        while True:
            # Every node reads every answer, and linked nodes introduce each other anyway.
            await self._pause(self.interval * max(1.0, len(self._linked()) / CROWD) ** 2)
            discovery.ask()

    async def _poll_interfaces(self) -> None:
        while True:
            await asyncio.sleep(self.interval * (1 if self.eager and len(self._linked()) < CROWD else 2))
            await self._interfaces_polled(self.transport.refresh())
            if self.discovery:
                await self.discovery.update(self.transport.local)

    async def _keep_dialling(self, entry: PeerEntry) -> None:
        while True:
            try:
                ips = self.addresses[entry] = await resolve(entry.host)
                self.unresolved.pop(entry, None)
                self.unanswered[entry] = await self._sweep(ips, self._ports(entry), entry)
            except OSError as error:
                self.unresolved[entry] = error.strerror or str(error)
                self.unanswered[entry] = f"its name does not resolve ({self.unresolved[entry]})"
            self.tries[entry] += 1
            await self._pause(self.interval / 2)


def contact_in(announcement: Announcement, prefix: str = "") -> Contact | None:
    """The node that an announcement names. None unless its instance is a tag, after any `prefix`."""
    tag = announcement.instance.removeprefix(prefix)
    if len(tag) != TAG_LENGTH or not (tag.isascii() and tag.isalnum()):
        return None
    return Contact(tag, announcement.properties.get("host", ""), announcement.ips, announcement.port)


class PeerFinder(Finder):
    """Gives a node's mesh the other nodes of its job. The node keeps `eager` set while it lacks members."""

    def __init__(self, mesh: Mesh, entries: Sequence[PeerEntry], *, mdns: bool, family: str = "") -> None:
        """Groups of one `family`, such as launchers and their commands, are not reported as other jobs."""
        super().__init__(mesh.transport, entries)
        self._mesh, self._mdns = mesh, mdns
        # Anyone can read mDNS, so it carries only a digest of the job's name.
        job = mesh.transport.info.job
        self._job, self._family = (
            hashlib.sha256(f"ringlet job {name}".encode()).hexdigest()[:16] for name in (job, family or job)
        )

    async def start(self) -> None:
        """Call once the transport listens, so that its port is known."""
        instance = self.transport.info.tag if self._mdns else None
        await self._start(instance, {"job": self._job, "family": self._family}, self._mesh.withdraw)

    def _announced(self, announcement: Announcement) -> None:
        if contact := contact_in(announcement):
            if announcement.properties.get("job") == self._job:
                self._mesh.suggest(contact)
            elif announcement.properties.get("family") != self._family:
                self._mesh.note_other_job(contact.host)

    def _answered(self, contact: Contact, target: DialTarget, entry: PeerEntry | None) -> str:
        if contact.tag == self.transport.info.tag and entry and entry.port is None:
            return "only this very process listens there"
        self._mesh.suggest(contact, target)
        return ""

    async def _interfaces_polled(self, changed: bool) -> None:
        if changed:
            self._mesh.moved()

    def _linked(self) -> list[Peer]:
        return self._mesh.linked()
