"""One control link to every other node of the job: dialling, redialling, and telling death from silence.

Either end may dial. If both do, the end with the lower tag picks the link, and says so by speaking first.
"""

import asyncio
import contextlib
import random
import resource
from collections.abc import Callable, Collection
from enum import IntEnum
from typing import Any, Protocol

import msgspec

from ringlet._log import log
from ringlet._network import platform
from ringlet._network.security.records import decode
from ringlet._network.security.tls import WrongKey
from ringlet._network.tasks import Tasks
from ringlet._network.transport.control_link import ControlLink, HungUp
from ringlet._network.transport.dial import MAX_ATTEMPTS, DialTarget, Unreachable, dial
from ringlet._network.transport.node_info import Interfaces, NodeInfo, WrongVersion, tag_of
from ringlet._network.transport.peer import Contact, Peer, contact_of
from ringlet._network.transport.transport import HANDSHAKE_TIMEOUT, Connection, Transport
from ringlet._wire import ConnectionKind, Packed

MAX_PEERS = 256
# A node that is no member, and that has not been heard of for this long, is forgotten.
EXPIRY = 30.0
GOODBYE_WAIT = 0.2
MOST_DELAYS = 8
# Sockets for dialling nodes never met. Anyone can announce those, and the program needs descriptors too.
MOST_BLIND_DIALS = 256


class Topic(IntEnum):
    MESH = 0
    DIAL_BACK = 1
    MEMBERSHIP = 2
    STALL = 3
    TOPOLOGY = 4
    USER = 5


class Known(Packed, frozen=True, tag=1):
    contacts: list[Contact]


class Introduce(Packed, frozen=True, tag=2):
    """Asks the receiver to pass the sender's contact to a node that the sender cannot dial."""

    target: str


class Moved(Packed, frozen=True, tag=3):
    contact: Contact
    interfaces: Interfaces


class Goodbye(Packed, frozen=True, tag=4):
    pass


# What linked nodes tell each other about where nodes are.
Gossip = Known | Introduce | Moved | Goodbye


class Observer(Protocol):
    """Hears what happens to peers."""

    def link_up(self, member: str) -> None: ...
    def hung_up(self, member: str) -> None: ...
    def link_down(self, member: str, silent_for: float) -> None: ...
    def host_answered(self, member: str) -> None: ...
    def died(self, member: str, how: str) -> None: ...
    def expired(self, peer: Peer) -> None: ...
    def forgotten(self, member: str) -> None: ...
    def members(self) -> Collection[str]:
        """The peers that must never be forgotten."""


def _address(tag: str, host: str, port: int) -> tuple[str, str, int]:
    return tag, host.partition("%")[0], port


class Mesh:
    """Owns the peers of one job and their control links. Call it on the node's event loop only.

    `silence` is how long a member may be silent before it is evicted. With `trust_refusals`, a refused
    connection at an address where a peer used to answer proves its death.
    """

    def __init__(
        self, transport: Transport, observer: Observer, silence: float, trust_refusals: bool
    ) -> None:
        self.transport = transport
        self._observer = observer
        self._silence = transport.silence = silence
        # The kernel gives a link up well within the silence limit, to leave time for another route.
        self.dead_after = min(max(silence / 3, 1.0), 5.0)
        self._trust_refusals = trust_refusals
        self.peers: dict[str, Peer] = {}
        # Nodes not to dial again, by tag: the dead, and those of another job.
        self.blocked: dict[str, Peer] = {}
        # Where another key or version answered: tag, address and port. Tags can be forged, so the
        # address is blocked, not the node.
        self._blocked_addresses: dict[tuple[str, str, int], None] = {}
        self._blind_dials = 0
        # What is wrong with each node that has another key or version, by address.
        self.incompatible: dict[str, str] = {}
        # The names of some hosts that run a job of another name.
        self.other_jobs: set[str] = set()
        self._subscribers: dict[int, tuple[object, Callable[[str, Any], object]]] = {}
        self._links: set[ControlLink] = set()
        self._tasks = Tasks()
        self._closing = False
        self._last_linked = 0.0
        self._loop = asyncio.get_running_loop()
        transport.handlers[ConnectionKind.CONTROL] = self._on_connection
        transport.on_refused = self._note_incompatible
        self.subscribe(Topic.MESH, Gossip, self._gossiped)

    def subscribe(self, topic: Topic, kind: object, handler: Callable[[str, Any], object]) -> None:
        """`handler` gets the sender's member id and each message of `topic`, decoded as `kind`.

        `kind` is a type or a union of types. A message that is not of that kind ends its link.
        """
        self._subscribers[topic] = kind, handler

    def peer(self, member: str) -> Peer | None:
        return self.peers.get(tag_of(member)) or self.blocked.get(tag_of(member))

    def linked(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.link]

    def send(self, members: Collection[str], topic: Topic, message: object) -> None:
        """Send to those of `members` that have a link. A link that breaks may lose its last messages."""
        payload = msgspec.msgpack.encode(message)
        for member in members:
            if (peer := self.peers.get(tag_of(member))) and peer.link:
                peer.link.send(topic, payload)

    def suggest(self, contact: Contact, typed: DialTarget | None = None) -> None:
        if contact.tag == self.transport.info.tag or self._closing:
            return
        if given_up := self.blocked.get(contact.tag):
            if given_up.presumed_dead and (given_up.dialling is None or given_up.dialling.done()):
                given_up.dialling = self._tasks.start(self._dial_once(Peer(contact, 0.0, typed=typed)))
            return
        peer = self.peers.get(contact.tag)
        blocked = any(
            _address(contact.tag, ip, contact.port) in self._blocked_addresses for ip in contact.ips
        )
        if peer is None and (blocked or (peer := self._add(contact)) is None):
            return
        peer.heard, peer.typed = self._loop.time(), typed or peer.typed
        if peer.link is None:
            ips = tuple(dict.fromkeys(contact.ips + peer.contact.ips))[: max(len(contact.ips), 16)]
            port = peer.contact.port if peer.info or typed else contact.port
            peer.contact = msgspec.structs.replace(peer.contact, ips=ips, port=port)
            first = typed is not None or self.transport.info.tag < peer.tag
            self._start_dialling(peer, 0.0 if first else 0.3 + 0.05 * len(self.peers))

    def withdraw(self, tag: str) -> None:
        """A goodbye by mDNS is not authenticated, so it only ends the dialling of a node never met."""
        if (peer := self.peers.get(tag)) and peer.info is None:
            self._forget(peer)

    def note_other_job(self, host: str) -> None:
        if len(self.other_jobs) < 8:
            self.other_jobs.add(host)

    def moved(self) -> None:
        """This machine's addresses have changed."""
        for peer in self.linked():
            assert peer.link is not None
            if self.transport.holds(peer.link.connection.local_host):
                self._send_addresses(peer)
            else:
                peer.link.fail(ConnectionError("its address on this machine is gone"))

    async def close(self) -> None:
        self._closing = True
        await self._tasks.close()
        self.send(self.peers, Topic.MESH, Goodbye())
        for link in self._links:
            link.finish()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_WAIT):
                for link in list(self._links):
                    await link.closed.wait()
        while self._links:
            self._links.pop().close()

    def _send_addresses(self, peer: Peer) -> None:
        info = self.transport.info
        self.send([peer.tag], Topic.MESH, Moved(contact_of(info), info.interfaces))

    # Dialling.

    def _add(self, contact: Contact) -> Peer | None:
        if len(self.peers) >= MAX_PEERS:
            # Anyone can announce nodes, so hints make room for newer ones.
            hint = next((peer for peer in self.peers.values() if peer.info is None), None)
            if hint is None:
                return None
            self._forget(hint)
        peer = self.peers[contact.tag] = Peer(contact, self._loop.time())
        return peer

    def _start_dialling(self, peer: Peer, delay: float) -> None:
        if not self._closing and (peer.dialling is None or peer.dialling.done()):
            peer.dialling = self._tasks.keep_running(lambda: self._keep_dialling(peer, delay), "dialling")

    def _stop_dialling(self, peer: Peer) -> None:
        if peer.dialling and peer.dialling is not asyncio.current_task():
            peer.dialling.cancel()
            peer.dialling = None

    async def _keep_dialling(self, peer: Peer, delay: float) -> None:
        # While new links keep coming, the other end is more likely busy than unable to dial.
        for _ in range(MOST_DELAYS if delay else 0):
            await asyncio.sleep(delay)
            if peer.link or self._loop.time() - self._last_linked > delay:
                break
        failures = 0
        while peer.link is None and self.peers.get(peer.tag) is peer:
            started = self._loop.time()
            await (self._dial if peer.info or peer.typed else self._dial_blind)(peer)
            if peer.link is not None:
                return
            failures += 1
            if failures % 4 == 1:
                # Any one of them may have no link to it either.
                for helper in random.sample(linked := self.linked(), min(len(linked), 3)):
                    self.send([helper.tag], Topic.MESH, Introduce(peer.tag))
            await asyncio.sleep(started + min(0.02 * 2 ** min(failures, 6), 0.5) - self._loop.time())
            pinned = peer.info is not None and peer.info.id in self._observer.members()
            if pinned:
                self._look_at_interfaces()  # The finder's next look may come too late to stay in the group.
            if peer.link is None and not pinned and self._loop.time() - peer.heard > EXPIRY:
                self._forget(peer)

    def _look_at_interfaces(self) -> None:
        if self.transport.refresh():
            self.moved()

    async def _dial_once(self, peer: Peer) -> None:
        with contextlib.suppress(OSError):
            targets = peer.control_targets(self.transport)
            dialled = await dial(targets, peer.tag, narrow=targets)
            await self._on_connection(await self.transport.secure(dialled, ConnectionKind.CONTROL))

    async def _dial_blind(self, peer: Peer) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if self._blind_dials >= (min(MOST_BLIND_DIALS, limit // 4) if limit > 0 else MOST_BLIND_DIALS):
            return
        sockets = min(len(peer.control_targets(self.transport)), MAX_ATTEMPTS)
        self._blind_dials += sockets
        try:
            await self._dial(peer)
        finally:
            self._blind_dials -= sockets

    async def _dial(self, peer: Peer) -> None:
        def accepted(target: DialTarget) -> None:
            if peer.info and peer.link is None and target in peer.proven:
                self._observer.host_answered(peer.info.id)

        proven = list(peer.proven) if self._trust_refusals else []
        targets = peer.control_targets(self.transport)
        try:
            dialled = await dial(targets, peer.tag, proven=proven, on_accepted=accepted, narrow=targets)
            if peer.link is not None:
                dialled.sock.close()
                return
            connection = await self.transport.secure(dialled, ConnectionKind.CONTROL, peer.lost_link)
        except (WrongKey, WrongVersion) as error:
            if peer.info is None:
                peer.address = dialled.target.route.host
                self._note_incompatible(peer.address, error, peer.label)
                self._blocked_addresses[_address(peer.tag, peer.address, dialled.target.port)] = None
                if len(self._blocked_addresses) > MAX_PEERS:
                    del self._blocked_addresses[next(iter(self._blocked_addresses))]
                self._forget(peer)
        except OSError as error:
            peer.trouble = str(error) or "the handshake timed out"
            if isinstance(error, Unreachable) and error.refused(proven) and peer.link is None:
                self._refused(peer)
        else:
            peer.prove(dialled.target)
            await self._on_connection(connection)

    async def _verify(self, peer: Peer) -> None:
        """Learn where a peer that dialled us listens, as only an address that worked can prove a death."""
        for pause in 1.0, 4.0, 0.0:
            with contextlib.suppress(Unreachable):
                dialled = await dial(peer.control_targets(self.transport), peer.tag)
                dialled.sock.close()
                peer.prove(dialled.target)
            if peer.proven or peer.link is None:
                return
            await asyncio.sleep(pause)

    # Links.

    async def _on_connection(self, connection: Connection) -> None:
        info = connection.info
        if info.job != self.transport.info.job:
            self.note_other_job(info.host)
            self._block(self.peers.get(info.tag) or Peer(contact_of(info), 0.0))
        self._revive(info)
        peer = self.peers.get(info.tag)
        if peer is None and info.tag not in self.blocked and not self._closing:
            peer = self._add(contact_of(info))
        deciding = self.transport.info.tag < info.tag
        impostor = peer is not None and peer.info is not None and peer.info.id != info.id
        if peer is None or impostor or (deciding and peer.link and peer.link.name != connection.key):
            connection.close()
            return
        platform.tune_control(connection.session.sock, self.dead_after)
        link = ControlLink(connection, self._received, self._lost)
        self._links.add(link)
        if deciding:
            self._adopt(peer, link)
            return
        deadline = self._loop.time() + HANDSHAKE_TIMEOUT
        while peer.link is not link and not link.closed.is_set():
            if self._loop.time() > deadline:
                link.fail(TimeoutError())
            await asyncio.sleep(0.05)

    def _adopt(self, peer: Peer, link: ControlLink) -> None:
        if peer.link:
            peer.link.fail(ConnectionResetError("replaced by a new link"))
        info: NodeInfo = link.connection.info
        self._last_linked = self._loop.time()
        others = [other.introduction() for other in self.linked()]
        peer.info, peer.link, peer.trouble = info, link, ""
        peer.address, peer.seen_from = link.connection.remote_host, link.connection.local_host
        peer.move(contact_of(info), info.interfaces)
        self.send([peer.tag], Topic.MESH, Known(others))
        self._send_addresses(peer)  # That may have changed since the hello.
        if not peer.proven:
            self._tasks.start(self._verify(peer))
        self._observer.link_up(info.id)

    def _received(self, link: ControlLink, topic: int, payload: bytearray) -> None:
        info = link.connection.info
        peer = self.peers.get(info.tag)
        if peer is None or self._closing:
            if peer is None:
                link.fail(ConnectionError("the peer was given up"))
            return
        if peer.link is not link:
            self._adopt(peer, link)
        if topic in self._subscribers:
            kind, handler = self._subscribers[topic]
            handler(info.id, decode(payload, kind))

    def _gossiped(self, member: str, message: Gossip) -> None:
        peer = self.peers[tag_of(member)]
        match message:
            case Known(contacts):
                for contact in contacts[:MAX_PEERS]:
                    self.suggest(contact)
            case Introduce(target) if target in self.peers:
                peer.cannot_dial = {tag: at for tag, at in peer.cannot_dial.items() if tag in self.peers}
                peer.cannot_dial[target] = self._loop.time()
                self.send([target], Topic.MESH, Known([peer.introduction()]))
            case Moved(contact, interfaces) if contact.tag == peer.tag:
                peer.move(contact, interfaces)
            case Goodbye():
                self._observer.hung_up(member)
                self._mark_dead(peer, "has exited")

    def _lost(self, link: ControlLink, error: OSError) -> None:
        self._links.discard(link)
        peer = self.peers.get(link.connection.info.tag)
        if peer is None or peer.link is not link or self._closing:
            return
        log.debug("lost the control link to %s: %s", peer.label, error)
        peer.link, peer.lost_link, peer.heard = None, link.name, self._loop.time()
        if isinstance(error, HungUp):
            self._observer.hung_up(link.connection.info.id)
        self._observer.link_down(link.connection.info.id, self._silent_for(link, error))
        self._stop_dialling(peer)  # It may be sleeping, and proof of a death is wanted now.
        self._start_dialling(peer, 0.0)

    def _silent_for(self, link: ControlLink, error: OSError) -> float:
        measured = platform.silent_for(link.sock)
        if measured is None:
            measured = 0.0 if isinstance(error, ConnectionError) else self.dead_after
        # The path may have worked until the next keepalive, and there must be time left to redial.
        return max(0.0, min(measured - 1.0, self._silence * 2 / 3))

    # Peers that are incompatible, dead or forgotten.

    def _note_incompatible(self, host: str, error: WrongKey | WrongVersion, label: str = "") -> None:
        text = str(error)
        if isinstance(error, WrongKey):
            text = "has another cluster key. If it is yours, run `ringlet pair` on it and follow what it says"
        if new := host not in self.incompatible and len(self.incompatible) < MAX_PEERS:
            log.warning("%s %s", label or host, text)
        if new or (label and host in self.incompatible):
            self.incompatible[host] = f"{label or host} {text}"

    def _refused(self, peer: Peer) -> None:
        self._look_at_interfaces()
        if peer.seen_from and not self.transport.holds(peer.seen_from):
            peer.proven = []  # This machine has moved, perhaps to another network with the same addresses.
        else:
            peer.presumed_dead = True
            self._mark_dead(peer, "has died (its connection ended, and its port is closed)")

    def _revive(self, info: NodeInfo) -> None:
        """A handshake outweighs a refusal, which another device that took the peer's address can send."""
        peer = self.blocked.get(info.tag)
        if peer and peer.presumed_dead and peer.info and peer.info.id == info.id and not self._closing:
            log.info("%s is alive after all: another device must have had its address", peer.label)
            self.peers[info.tag] = self.blocked.pop(info.tag)
            peer.presumed_dead, peer.proven, peer.dialling = False, [], None
            peer.contact, peer.heard = contact_of(info), self._loop.time()
            self._observer.forgotten(info.id)
            self._start_dialling(peer, 0.5)  # In case this connection comes to nothing.

    def _mark_dead(self, peer: Peer, how: str) -> None:
        self._block(peer, report=False)
        if peer.info:
            self._observer.died(peer.info.id, how)
        self._observer.expired(peer)

    def _block(self, peer: Peer, report: bool = True) -> None:
        self.blocked[peer.tag] = peer
        if len(self.blocked) > MAX_PEERS:
            members = {tag_of(member) for member in self._observer.members()}
            oldest = self.blocked.pop(next(tag for tag in self.blocked if tag not in members))
            if oldest.info:
                self._observer.forgotten(oldest.info.id)
        self._forget(peer, report)

    def _forget(self, peer: Peer, report: bool = True) -> None:
        if link := peer.link:
            peer.link = None
            self._links.discard(link)
            link.abort()
        self._stop_dialling(peer)
        if self.peers.pop(peer.tag, None) and report:
            self._observer.expired(peer)
            if peer.info:
                self._observer.forgotten(peer.info.id)
