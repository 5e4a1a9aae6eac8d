"""Finds every node that can be heard of, whatever its job: on this machine, by mDNS, and at listed hosts."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ringlet._network.addresses import CONTROL_PORTS, DATA_PORT, PeerEntry
from ringlet._network.discovery.cache import Announcement
from ringlet._network.discovery.finder import Finder, contact_in
from ringlet._network.profile import NodeProfile
from ringlet._network.security.cluster_key import ClusterKey
from ringlet._network.security.identity import NodeIdentity
from ringlet._network.security.tls import Credentials
from ringlet._network.transport.dial import DialTarget, dial
from ringlet._network.transport.node_info import NodeInfo
from ringlet._network.transport.peer import Contact
from ringlet._network.transport.transport import Connection, Transport
from ringlet._settings import Settings
from ringlet._telemetry import queries
from ringlet._text import printable

# The prefix of a doctor's mDNS instance. Jobs ignore any instance that is not a bare tag.
DOCTOR = "doctor-"
MAX_NODES = 256
MAX_IPS = 16
LOOPBACK = "127.0.0.1"


@dataclass(eq=False)
class KnownNode:
    """A node that was heard of. Its fields are unchecked claims until a handshake has set `info`."""

    tag: str
    host: str
    ips: tuple[str, ...]
    control_port: int
    data_port: int
    local: bool = False
    doctor: bool = False
    # Whether mDNS announced it.
    heard: bool = False
    # Where it answered for a listed host, which may be a forwarded port.
    typed: DialTarget | None = None
    info: NodeInfo | None = None

    @property
    def name(self) -> str:
        return printable(self.host, 63) or self.address

    @property
    def address(self) -> str:
        """The address that its user is likeliest to recognise."""
        ranked = sorted(self.ips, key=lambda ip: (ip == LOOPBACK, ip.startswith(("169.254.", "fe80:"))))
        return printable(ranked[0]) if ranked else ""

    @property
    def label(self) -> str:
        where = "this machine" if self.local else self.address
        return self.name if self.name == where else f"{self.name} ({where})"


class NodeDirectory(Finder):
    """The nodes found so far, and a transport of its own to query them with. It never joins a job."""

    dial_limit = 3.0

    def __init__(self, job: str, settings: Settings, key: ClusterKey) -> None:
        self._identity, self._interfaces = NodeIdentity.ephemeral(), settings.interface
        info = NodeInfo.new(self._identity.peer_id, job, NodeProfile())
        super().__init__(self._transport_with(info, key), settings.peers)
        self.nodes: dict[str, KnownNode] = {}
        # The listed hosts that have answered at any time. One whose process has exited since is no fault.
        self.answered: set[PeerEntry] = set()
        self.on_found: Callable[[KnownNode], None] = lambda node: None
        self.on_goodbye: Callable[[str], None] = lambda tag: None

    async def start(self) -> None:
        """A transport that listens is announced as a doctor's. Any other gets a name that all ignore."""
        info = self.transport.info
        instance = f"{DOCTOR if info.control_port else 'visitor-'}{info.tag}"
        await self._start(instance, {}, lambda gone: self.on_goodbye(gone.removeprefix(DOCTOR)))

    async def search_this_machine(self) -> None:
        """Needs no mDNS. A node that is limited to one interface answers only at that one's addresses."""
        own = {address.interface: address.host for address in reversed(self.transport.local)}
        await self._sweep([LOOPBACK, *own.values()], CONTROL_PORTS, None)

    def silent_hosts(self) -> dict[PeerEntry, str]:
        """The listed hosts that were tried and have never answered, each with the reason."""
        tried = self.unanswered | self.unresolved
        return {entry: why for entry, why in tried.items() if entry not in self.answered}

    def suggest(self, contact: Contact, **facts: object) -> KnownNode | None:
        """Add a node, or update one. `facts` set fields of its `KnownNode`."""
        if contact.tag == self.transport.info.tag:
            return None
        node = self.nodes.get(contact.tag)
        if new := node is None:
            if len(self.nodes) >= MAX_NODES:
                return None
            data_port = contact.port % 65535 + 1
            node = self.nodes[contact.tag] = KnownNode(contact.tag, contact.host, (), contact.port, data_port)
        assert node is not None
        if node.info is None:
            node.local |= LOOPBACK in contact.ips or contact.machine == self.transport.info.machine
        self._add_ips(node, node.ips + contact.ips)
        vars(node).update(facts)
        if new:
            self.on_found(node)
        return node

    def identify(self, node: KnownNode, connection: Connection) -> None:
        node.info = info = connection.info
        node.host, node.control_port, node.data_port = info.host, info.control_port, info.data_port
        node.local = info.machine == self.transport.info.machine
        self._add_ips(node, (connection.remote_host, *node.ips, *info.ips))

    def targets(self, node: KnownNode, port: int) -> list[DialTarget]:
        typed = [node.typed] if node.typed and node.typed.port != node.data_port != port else []
        routes = self.transport.routes([LOOPBACK] * node.local + list(node.ips))
        return list(dict.fromkeys(typed + [DialTarget(route, port) for route in routes]))

    async def open(
        self, node: KnownNode, targets: Iterable[DialTarget] = (), caller: Transport | None = None
    ) -> Connection:
        """A connection for one query, to either port unless `targets` are given. Raises `OSError`."""
        targets = list(targets) or self.targets(node, node.control_port) + self.targets(node, node.data_port)
        async with asyncio.timeout(queries.DIAL_LIMIT):
            answer = await dial(targets, node.tag)
            connection = await (caller or self.transport).secure(answer, queries.KIND)
        if node.info is None:
            self.identify(node, connection)
        return connection

    async def describe(self, node: KnownNode) -> queries.Description:
        """Ask a node about itself, and note the nodes that it knows. Raises `OSError`."""
        with contextlib.closing(await self.open(node)) as connection:
            description = await queries.ask(connection, queries.Describe(), queries.Description)
        node.doctor = description.report is None
        for contact in description.contacts:
            self.suggest(contact)
        return description

    async def takes_open_key(self, node: KnownNode) -> bool:
        """Whether the node runs with `open=True`. Trying tells it no more than mDNS has."""
        caller = self._transport_with(self.transport.info, ClusterKey.load(open=True))
        with contextlib.suppress(OSError):
            (await self.open(node, caller=caller)).close()
            return True
        return False

    def _transport_with(self, info: NodeInfo, key: ClusterKey) -> Transport:
        return Transport(info, Credentials(self._identity, key), self._interfaces)

    def _add_ips(self, node: KnownNode, ips: tuple[str, ...]) -> None:
        # Every machine with Docker has the same 172.17.0.1, which must not be taken for its name.
        own = self.transport.info.ips
        foreign = [ip for ip in ips if node.local or ip not in own]
        node.ips = tuple(dict.fromkeys(foreign or ips))[:MAX_IPS]

    def _announced(self, announcement: Announcement) -> None:
        if contact := contact_in(announcement, DOCTOR):
            node = self.suggest(contact, heard=True, doctor=contact.tag != announcement.instance)
            if node and node.info is None:
                node.host = contact.host

    def _ports(self, entry: PeerEntry) -> Sequence[int]:
        # The data port may be open where the control port is not.
        return entry.ports if entry.port else (*entry.ports, DATA_PORT)

    def _answered(self, contact: Contact, target: DialTarget, entry: PeerEntry | None) -> str:
        contact = replace(contact, port=target.port - (target.port == DATA_PORT))
        if entry is None:
            self.suggest(contact, local=True)
        else:
            self.suggest(contact, typed=target if entry.port else None)
            # This process's own answer counts too: every machine may be given the same list.
            self.answered.add(entry)
        return ""

    async def _interfaces_polled(self, changed: bool) -> None:
        if self.discovery and self.discovery.problem:
            await self.search_this_machine()
