"""A node with everything that its groups need. Both `join` and the asyncio interface run on it."""

import asyncio
import atexit
import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from ringlet._group import stall_detector
from ringlet._group.connection_pool import ConnectionPool
from ringlet._group.data_links import DataLinks
from ringlet._group.mailbox import Mailbox
from ringlet._group.runner import Runner
from ringlet._log import log
from ringlet._membership.actions import Ended, Ending, Installed
from ringlet._membership.driver import GroupHandle
from ringlet._membership.view import SUBGROUP, Cause, View
from ringlet._network.transport.stream import Stream
from ringlet._network.transport.transport import Connection
from ringlet._node.node import News, Node, NodeOptions, PeerChange
from ringlet._settings import Settings
from ringlet._telemetry.monitor import Monitor, Outlets
from ringlet._telemetry.stats import Stats
from ringlet._text import printable
from ringlet._topology.cluster import ClusterTopology
from ringlet._topology.tracker import TopologyTracker
from ringlet._transfer import TransferServer
from ringlet._wire import ConnectionKind

# How long leaving may take after Ctrl-C.
HURRIED_LEAVE = 0.4
REPORT_LEAVE_AFTER = 10.0

_open: set["Engine"] = set()


class Engine:
    """Owns a node, and the services that its group and subgroups share. Any thread may call it."""

    def __init__(
        self, settings: Settings, options: NodeOptions, prepare: Callable[["Engine"], object] = lambda _: None
    ) -> None:
        """Start a node. Raises `RingletError` if a key cannot be read, or a port is taken.

        `prepare` is called before anything is heard or said, and may add handlers.
        """
        outlets = Outlets.from_environment()
        self.stats = Stats()
        self._links: dict[Runner, DataLinks] = {}
        # Called at interpreter exit, with the uncaught error. A group puts its own closing here.
        self.at_exit: Callable[[BaseException | None], None] = lambda error: self.close(
            hurry=isinstance(error, KeyboardInterrupt)
        )
        self._hurried = False
        self.node = Node(settings, options)
        try:
            self._assemble(outlets)
            _close_at_exit()
        except BaseException:
            self.node.close()
            raise
        try:
            _open.add(self)
            prepare(self)
            self.monitor.start()
            self.node.start()
        except BaseException:
            self.close(hurry=True)
            raise

    def _assemble(self, outlets: Outlets) -> None:
        node = self.node
        self._pool, self.mailbox = ConnectionPool(node), Mailbox(node)
        self.transfers = TransferServer(node)
        self.tracker = TopologyTracker(
            node, lambda: [(runner.membership, links.connections()) for runner, links in self._links.items()]
        )
        self.monitor = Monitor(node, self.stats, self.tracker, self.laggards, outlets)
        node.connector.serve(ConnectionKind.RESULT, self._send_result)
        stall_detector.serve(node, lambda group: x.stall_detector if (x := self._links_of(group)) else None)
        node.listeners.append(self._note)

    def topology(self) -> ClusterTopology:
        """What is known now."""
        return self.node.call(self.tracker.snapshot)

    def laggards(self, membership: GroupHandle | None = None) -> list[str]:
        """The members that have not made the call that the group, or else this subgroup, is waiting in."""
        with self.node.lock:
            membership = membership or self.node.membership()
            links = membership and self._links_of(membership.view.group)
            return links.stall_detector.laggards() if links else []

    def add_runner(self, membership: GroupHandle) -> DataLinks:
        links = DataLinks(self.node, membership, self._pool, self.tracker, self.stats)
        # Replaced and never changed, as the node's thread reads it.
        self._links = self._links | {links.runner: links}
        return links

    def retire(self, runner: Runner) -> None:
        """Free a runner whose membership has ended, and which is running nothing."""
        links, self._links = self._links[runner], {r: x for r, x in self._links.items() if r is not runner}
        links.close()
        # What was sent to the old membership must not be taken for a message of the next.
        self.mailbox.empty(box := runner.membership.view.group.partition(SUBGROUP)[2])
        if box:
            self.mailbox.forget(box)

    @property
    def hurried(self) -> bool:
        return self._hurried or any(runner.interrupted for runner in self._links)

    def hurry(self) -> None:
        """From any thread: cut short the waits of closing, even if another thread is in them."""
        self._hurried = True
        for runner in self._links:
            runner.stop("the group is closed")

    @contextlib.contextmanager
    def hurry_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, asyncio.CancelledError):
            self.hurry()
            raise

    def close(self, *, hurry: bool = False) -> None:
        """Leave every group and the network. No operation may be in progress."""
        node = self.node
        if hurry:
            self.hurry()
        if self not in _open:
            return
        _open.discard(self)
        try:
            node.stop_seeking()
            self.leave(node.memberships(), node.settings.timeout)
        finally:
            node.close()
            self._pool.close()
            self.mailbox.close()
            self.monitor.close()
            for links in self._links.values():
                links.close()

    def leave(self, memberships: Sequence[GroupHandle], limit: float) -> None:
        """Wait until the others have this member's last result, and an elastic group has let it go."""
        node, started, standstill = self.node, time.monotonic(), self.standstill()
        for membership in memberships:
            node.post(membership.leave)

        def over() -> bool:
            late = time.monotonic() - started >= HURRIED_LEAVE if self._hurried else standstill() >= limit
            return late or not any(membership.can_be_let_go() for membership in memberships)

        node.wait(lambda: over() or time.monotonic() - started >= REPORT_LEAVE_AFTER)
        with node.lock:
            if over():
                return
        log.warning("close() is waiting until the others can do without it, or nothing moves for %g s", limit)
        node.wait(over)

    def standstill(self) -> Callable[[], float]:
        """A function to poll, which gives the seconds since it last saw bytes move to or from a member."""
        seen: object = None
        since = time.monotonic()

        def seconds() -> float:
            nonlocal seen, since
            metrics, sending = self.stats.snapshot(), [links.progress() for links in self._links.values()]
            now = metrics.sent_bytes, metrics.received_bytes, sending, self.mailbox.progress()
            if now != seen:
                seen, since = now, time.monotonic()
            return time.monotonic() - since

        return seconds

    def _links_of(self, group: str) -> DataLinks | None:
        live = (links for runner, links in self._links.items() if not runner.membership.ended)
        return next((links for links in live if links.runner.membership.view.group == group), None)

    async def _send_result(self, connection: Connection) -> None:
        with Stream(connection.session, self.node.settings.stall_timeout) as stream:
            if links := self._links_of(connection.key):
                await links.send_result(stream)

    def _note(self, news: News) -> None:
        match news:
            case Installed(view) if SUBGROUP not in view.group:
                self.stats.view_changes += view.epoch > 0
                self._log_view(view)
            case Ended(ending=Ending.EVICTED):
                log.warning("the group went on without this process, which %s", printable(news.reason))
            case PeerChange(kind="expired", peer=peer) if peer.info:
                self.mailbox.forget(peer.info.id)

    def _log_view(self, view: View) -> None:
        node, size = self.node, len(view.members)
        if view.epoch == 0:
            log.info("formed a group of %d: %s", size, node.names(view.members))
        elif view.parent:
            log.warning("the quorum is lost, so %s go on as a group of their own", node.names(view.members))
        elif not (view.removed or view.joined):
            log.debug("epoch %d has the same members", view.epoch)
        for member, removal in view.removed.items():
            level = logging.INFO if removal.cause is Cause.LEFT else logging.WARNING
            log.log(level, "%s %s; the group now has %d", node.name(member), printable(removal.text), size)
        for member in view.joined:
            log.info("%s joined; the group now has %d", node.name(member), size)


def _exit() -> None:
    for engine in list(_open):
        engine.at_exit(getattr(sys, "last_value", None))


def _close_at_exit() -> None:
    atexit.unregister(_exit)
    atexit.register(_exit)
    # A child of `multiprocessing` ends without running `atexit`.
    if (util := sys.modules.get("multiprocessing.util")) and os.getpid() not in _finalized:
        _finalized.add(os.getpid())
        util.Finalize(None, _exit, exitpriority=0)


def _disown_in_child() -> None:
    for engine in _open:
        engine.node.thread.forked = True
        for runner in engine._links:
            runner.stop("a forked child cannot use its parent's group")
    # Kept for good, as tidying them up would take locks that threads of the parent held.
    _inherited.extend(_open)
    _open.clear()


_finalized: set[int] = set()
_inherited: list[Engine] = []
os.register_at_fork(after_in_child=_disown_in_child)
