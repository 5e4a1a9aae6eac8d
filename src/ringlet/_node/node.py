"""Drives the membership core with the mesh and a clock."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from random import Random
from typing import Literal, TypeVar

from ringlet._errors import RingletError
from ringlet._log import log
from ringlet._membership.actions import Ended, Installed, Send, Warn
from ringlet._membership.core import Core
from ringlet._membership.driver import Driver
from ringlet._membership.messages import Message
from ringlet._network.addresses import CONTROL_PORT, DATA_PORT
from ringlet._network.discovery.finder import PeerFinder
from ringlet._network.profile import NodeProfile
from ringlet._network.security.cluster_key import ClusterKey
from ringlet._network.security.identity import NodeIdentity, own_identity
from ringlet._network.security.tls import Credentials
from ringlet._network.tasks import Tasks
from ringlet._network.transport.connector import Connector
from ringlet._network.transport.mesh import Mesh, Topic
from ringlet._network.transport.node_info import NodeInfo
from ringlet._network.transport.peer import Peer
from ringlet._network.transport.transport import Transport
from ringlet._node.loop_thread import POLL, LoopThread
from ringlet._node.member import Member
from ringlet._settings import Settings
from ringlet._text import printable
from ringlet._wording import setting

BUSY_TICK = 0.02
IDLE_TICK = 0.25
# A longer gap between ticks is this process's own pause, which must not count against its peers.
LONGEST_TICK = 1.0

T = TypeVar("T")


@dataclass(frozen=True)
class NodeOptions:
    """What the layers above can set, beyond the keywords of `join`."""

    control_port: int = CONTROL_PORT
    data_port: int = DATA_PORT
    profile: NodeProfile | None = None
    mdns: bool = True
    # For a fixed group of one, which needs neither a network nor keys.
    offline: bool = False
    # The name that the user gave, if the group's is derived from it, as those of launchers and of torch are.
    family: str = ""
    # Why members are missing while the group forms, where that is known.
    absence: str = ""


@dataclass(frozen=True)
class PeerChange:
    kind: Literal["connected", "disconnected", "expired"]
    peer: Peer


News = Installed | Ended | PeerChange


class Node(Driver):
    """A process's presence on the network. It owns the listening ports, the mesh and the node's thread.

    `lock` guards the core. Events reach the core on the node's thread, through `event`; other threads only
    read it and commit operations to it. `transport`, `mesh`, `connector`, `finder` and `tasks` belong to the
    node's thread.
    """

    lock: threading.RLock
    mesh: Mesh
    connector: Connector
    finder: PeerFinder

    def __init__(self, settings: Settings, options: NodeOptions) -> None:
        """Nothing is heard or said before `start`, so that handlers can be added first."""
        if not options.offline:
            _refuse_reimported_script()
        self.settings, self._options, self.absence = settings, options, options.absence
        # What the user should do to bring more members. A command may put its own words here.
        self.invitation = "Start the same program on the other machines"
        key = ClusterKey.generate() if options.offline else ClusterKey.load(settings.open)
        self.fingerprint_key = key.derive(b"ringlet fingerprint")
        identity = NodeIdentity.ephemeral() if options.offline else own_identity()
        info = NodeInfo.new(identity.peer_id, settings.name, options.profile or NodeProfile.detect())
        self.transport = Transport(info, Credentials(identity, key), settings.interface)
        silence, stall = settings.silence_timeout, settings.stall_timeout
        self._core = Core(info.id, silence=silence, stall=stall, random=Random(), name=self.name)
        super().__init__(self._core)
        self.lock = threading.RLock()
        # Entered through `lock`: Ctrl-C in a condition's own `__enter__` can leave the lock held.
        self.changed = threading.Condition(self.lock)
        # Called on the node's thread.
        self.listeners: list[Callable[[News], None]] = []
        self.tasks = Tasks()
        self.closed = False
        self._ticked = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._ticking_fast = False
        self.thread = LoopThread()
        try:
            self.thread.run(self._assemble)
        except BaseException:
            self.thread.close()
            raise

    async def _assemble(self) -> None:
        settings = self.settings
        patience = min(settings.silence_timeout, settings.stall_timeout)
        self.mesh = Mesh(self.transport, self, patience, settings.trust_refusals)
        self.mesh.subscribe(Topic.MEMBERSHIP, Message, self._received)
        self.connector = Connector(self.mesh)
        self.finder = PeerFinder(
            self.mesh, settings.peers, mdns=self._options.mdns, family=self._options.family
        )

    def start(self) -> None:
        async def start() -> None:
            self._tick()
            if not self._options.offline:
                self.transport.listen(self._options.control_port, self._options.data_port)
                await self.finder.start()

        if self.settings.open:
            log.warning(
                "%s: anyone on this network can join '%s' and read its data",
                setting("open", True),
                self.settings.name,
            )
        self.thread.run(start)

    def close(self) -> None:
        async def close() -> None:
            if self._timer:
                self._timer.cancel()
            await self.tasks.close()
            await self.connector.close()
            # The goodbye goes before the ports close, so that a peer does not report a death.
            await asyncio.gather(self.mesh.close(), self.finder.close())
            await self.transport.close()

        with self.lock:
            was_closed, self.closed = self.closed, True
            self.changed.notify_all()
        if not was_closed:
            self.thread.close(close)

    # For other threads.

    def post(self, change: Callable[..., object], *arguments: object) -> None:
        self.thread.post(self.event, change, *arguments)

    def call(self, change: Callable[[], T]) -> T:
        async def call() -> T:
            return self.event(change)

        # A log handler runs on the node's thread, and may ask for metrics.
        return self.event(change) if self.thread.is_current() else self.thread.run(call)

    def wait(self, condition: Callable[[], T | None], check: Callable[[], None] = lambda: None) -> T:
        with self.lock:
            while not (value := condition()):
                if self.closed:
                    raise RingletError("the group was closed")
                check()
                self.changed.wait(POLL)
            return value

    def name(self, member: str) -> str:
        if member == self.id:
            return f"{self.transport.info.host} (this process)"
        peer = self.mesh.peer(member)
        return peer.label if peer else printable(member, 80)

    def member(self, member: str) -> Member:
        peer = None if member == self.id else self.mesh.peer(member)
        info = self.transport.info if member == self.id else peer.info if peer else None
        if info is None:
            return Member(member, member.partition("/")[0], self.name(member), "", NodeProfile())
        return Member(member, info.peer_id, info.host, peer.address if peer else "", info.profile)

    # On the node's thread.

    def event(self, change: Callable[..., T], *arguments: object) -> T:
        with self.lock:
            now = time.monotonic()
            self._core.tick(self.now() + min(now - self._ticked, LONGEST_TICK))
            self._ticked = now
            outcome = change(*arguments)
            actions = self._core.settle()
            # Sent under the lock, so that no thread acts on a decision, and exits, before the peers have it.
            for action in actions:
                if isinstance(action, Send):
                    self.mesh.send(action.peers, Topic.MEMBERSHIP, action.message)
            for action in actions:
                if isinstance(action, Warn):
                    self._apart(log.warning, "%s", action.text)
                elif not isinstance(action, Send):
                    self._tell(action)
            busy = self._core.busy
            self.changed.notify_all()
        if busy and not self._ticking_fast and self._timer:
            self._timer.cancel()
            self._schedule_tick(busy)
        return outcome

    def _tick(self) -> None:
        self._timer = None
        try:
            self.event(lambda: None)
        finally:
            membership = self.membership()
            running = membership is not None and not membership.frozen and membership.parked is None
            self.finder.eager = not (running and set(self.connected()).issuperset(self.members()))
            self._schedule_tick(self._core.busy)

    def _schedule_tick(self, busy: bool) -> None:
        self._ticking_fast = busy
        # A tick takes time in proportion to the peers, and so does whatever the timers wait for.
        fast = BUSY_TICK * max(1.0, len(self.mesh.peers) / 8)
        if not self.closed:
            self._timer = self.thread.loop.call_later(fast if busy else IDLE_TICK, self._tick)

    def _tell(self, news: News) -> None:
        for listener in self.listeners:
            self._apart(listener, news)

    def _apart(self, call: Callable[..., object], *arguments: object) -> None:
        """These calls run the program's log handlers, whose failure must not cut an event short."""
        try:
            call(*arguments)
        except Exception as error:
            self.thread.loop.call_exception_handler({"message": "an event went unlogged", "exception": error})

    def _tell_of(self, kind: Literal["connected", "disconnected"], member: str) -> None:
        if peer := self.mesh.peer(member):
            self._tell(PeerChange(kind, peer))

    def _received(self, member: str, message: Message) -> None:
        self.event(self._core.receive, member, message)

    # What the mesh reports.

    def link_up(self, member: str) -> None:
        self.event(self._core.link_up, member)
        self._tell_of("connected", member)

    def hung_up(self, member: str) -> None:
        self.event(self._core.hung_up, member)

    def link_down(self, member: str, silent_for: float) -> None:
        self.event(self._core.link_down, member, silent_for)
        self._tell_of("disconnected", member)

    def host_answered(self, member: str) -> None:
        self.event(self._core.host_answered, member)

    def died(self, member: str, how: str) -> None:
        if member in self.connected():
            self._tell_of("disconnected", member)
        self.event(self._core.died, member, how)

    def expired(self, peer: Peer) -> None:
        self._tell(PeerChange("expired", peer))

    def forgotten(self, member: str) -> None:
        self.event(self._core.forget, member)

    def members(self) -> Collection[str]:
        return {member for membership in self.memberships() for member in membership.others}


def _refuse_reimported_script() -> None:
    """A spawned worker imports its parent's script, and would join as one more member that never trains."""
    process = sys.modules.get("multiprocessing.process")
    # The flag by which `multiprocessing` itself refuses to start a process at that time.
    if process and getattr(process.current_process(), "_inheriting", False):
        raise RingletError(
            "A worker process, such as a DataLoader's, tried to join the group while it imported the main "
            "script. Workers do that on macOS, and from Python 3.14 on Linux too. Put the script's own work "
            'under `if __name__ == "__main__":`.'
        )
