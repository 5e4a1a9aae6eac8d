"""The backend that finds its peers by itself."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal, Self

import msgspec

from ringlet._aio.backend import Backend, finished, started
from ringlet._aio.events import EventLog, Kind, PeerEvent
from ringlet._errors import PeerLost, RingletError
from ringlet._group.engine import Engine
from ringlet._membership.view import MAX_MEMBERS, Terms
from ringlet._network.addresses import CONTROL_PORT, DATA_PORT
from ringlet._network.profile import NodeProfile
from ringlet._network.tasks import in_thread
from ringlet._network.transport.mesh import Topic
from ringlet._network.transport.node_info import NodeInfo
from ringlet._network.transport.peer import Peer
from ringlet._node.formation import wait_and_explain
from ringlet._node.node import News, NodeOptions, PeerChange
from ringlet._settings import Settings, seconds, whole
from ringlet._text import printable

MAX_MESSAGE = 64 << 10


@dataclass
class AutoDiscoveryConfig:
    """The fields after `profile` are the keywords of `ringlet.join`, and fall back on the same variables."""

    #: The TCP ports for data and for control. A default gives way to the next free one, and 0 is any.
    gradient_port: int = DATA_PORT
    discovery_port: int = CONTROL_PORT
    #: The fewest other nodes that the ring holds.
    min_peers: int = 1
    #: Seconds that `wait_for_peers` waits by default, and `establish_ring` too unless `timeout` is set.
    peer_timeout: float = 60
    #: What the peers are told about this machine. By default it is detected.
    profile: NodeProfile | None = None
    _: KW_ONLY
    name: str | None = None
    size: int | None = None
    elastic: bool | None = None
    min_size: int | None = None
    peers: str | Sequence[str] | None = None
    interface: str | Sequence[str] | None = None
    open: bool | None = None
    encrypt: bool | None = None
    timeout: float | None = None
    silence_timeout: float | None = None
    stall_timeout: float | None = None
    on_quorum_loss: Literal["wait", "fork"] | None = None
    trust_refusals: bool | None = None
    primary: bool | None = None

    def _settings(self) -> Settings:
        """Raises `TypeError` or `ValueError` for a bad field."""
        whole("gradient_port", self.gradient_port, 0, 65535)
        whole("discovery_port", self.discovery_port, 0, 65535)
        whole("min_peers", self.min_peers, 0, MAX_MEMBERS - 1)
        if self.profile is not None and not isinstance(self.profile, NodeProfile):
            raise TypeError(f"profile must be a NodeProfile, not {type(self.profile).__name__}")
        keywords = {field.name: getattr(self, field.name) for field in fields(self) if field.kw_only}
        return Settings.resolve({"timeout": seconds("peer_timeout", self.peer_timeout)}, **keywords)


class AutoDiscoveryBackend(Backend):
    """A node that finds and connects to its peers from the start. Make one with `new` or `with_config`."""

    def __init__(self, engine: Engine, config: AutoDiscoveryConfig) -> None:
        super().__init__(engine)
        self._peer_timeout = config.peer_timeout
        # `size=1` overrides the default of one peer.
        self._wanted_peers = 0 if engine.node.settings.size == 1 == config.min_peers else config.min_peers
        self._events = EventLog()
        self._known: set[str] = set()
        engine.node.listeners.append(self._note)
        engine.node.mesh.subscribe(Topic.USER, bytes, self._received)

    @classmethod
    async def new(cls) -> Self:
        return await cls.with_config(AutoDiscoveryConfig())

    @classmethod
    async def with_config(cls, config: AutoDiscoveryConfig) -> Self:
        """Raises `RingletError` if a key cannot be read, or a port that was asked for is taken."""
        settings = config._settings()
        options = NodeOptions(config.discovery_port, config.gradient_port, config.profile)
        return await started(settings, options, lambda engine: cls(engine, config))

    def __repr__(self) -> str:
        return (
            f"AutoDiscoveryBackend(peer_id={self.peer_id!r}, peer_count={self.peer_count}, "
            f"is_ring_ready={self.is_ring_ready})"
        )

    @property
    def peer_id(self) -> str:
        return self._engine.node.transport.info.peer_id

    def peer_id_string(self) -> str:
        return self.peer_id

    @property
    def peer_count(self) -> int:
        """The other nodes that are connected now."""
        node = self._engine.node
        return 0 if node.closed else len(node.connected())

    async def wait_for_peers(self, count: int, timeout: float | None = None) -> int:
        """Return the number of other nodes once at least `count` are connected. Raises `JoinTimeout`.

        The ring will then hold at least `count` others.
        """
        self._require_open()
        count = whole("count", count, 0, MAX_MEMBERS - 1)
        limit = self._peer_timeout if timeout is None else timeout and seconds("timeout", timeout)
        node, most = self._engine.node, 0
        cancellations: list[BaseException] = []

        def enough() -> bool:
            nonlocal most
            most = max(most, self.peer_count)
            return most >= count

        def check() -> None:
            if cancellations:
                raise RingletError("the wait was cancelled")

        goal = f"{count} other {'node' if count == 1 else 'nodes'} of '{node.settings.name}'"
        waiting = in_thread(lambda: wait_and_explain(node, enough, limit, goal, check))
        await finished(waiting, cancellations.append)
        self._wanted_peers = max(self._wanted_peers, count)
        return most

    def events(self) -> AsyncIterator[PeerEvent]:
        """Every event from the start until `close`. A reader more than 1024 behind misses the oldest."""
        return self._events.follow()

    async def send_message(self, peer: str, data: bytes | bytearray | memoryview) -> None:
        """Send up to 64 KiB to the `events()` of a member id, or of each process with a peer id.

        Raises `PeerLost` if none is connected. A message is lost if its connection breaks on the way.
        """
        self._require_open()
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"a message must be bytes, not {type(data).__name__}")
        if (size := memoryview(data).nbytes) > MAX_MESSAGE:
            raise ValueError(f"a message of {size} bytes is over the limit of {MAX_MESSAGE}")
        node, payload = self._engine.node, bytes(data)

        def addressees() -> list[Peer]:
            return [p for p in node.mesh.linked() if p.info and peer in (p.info.id, p.info.peer_id)]

        async def send() -> None:
            # Membership shares the link, so messages must not pile up in front of it.
            deadline = time.monotonic() + node.settings.stall_timeout
            while any(p.link and p.link.backlogged for p in addressees()) and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
            if not (tags := [p.tag for p in addressees() if p.link and not p.link.backlogged]):
                raise PeerLost(f"send_message: no peer '{printable(str(peer), 80)}' is connected and reading")
            node.mesh.send(tags, Topic.USER, payload)

        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(send(), node.thread.loop))

    def _terms(self) -> Terms:
        terms = self._engine.node.settings.terms()
        least = self._wanted_peers + 1
        if terms.size and not terms.elastic and terms.size < least:
            raise ValueError(f"a ring of size={terms.size} cannot hold the {least - 1} peers asked for")
        return msgspec.structs.replace(terms, least=max(least, terms.size or 1))

    def _closed(self) -> None:
        self._events.close()

    # On the node's thread.

    def _add(self, kind: Kind, info: NodeInfo, data: bytes = b"") -> None:
        self._events.add(PeerEvent(kind, info.peer_id, info.id, info.host, data))

    def _note(self, news: News) -> None:
        if not isinstance(news, PeerChange) or (info := news.peer.info) is None:
            return
        if news.kind == "connected" and info.id not in self._known:
            self._known.add(info.id)
            self._add("discovered", info)
        elif news.kind == "expired":
            self._known.discard(info.id)
        self._add(news.kind, info)

    def _received(self, member: str, data: bytes) -> None:
        if len(data) <= MAX_MESSAGE and (peer := self._engine.node.mesh.peer(member)) and peer.info:
            self._add("message", peer.info, data)
