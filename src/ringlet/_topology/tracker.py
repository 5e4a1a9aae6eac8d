"""Keeps a group on its fastest paths and in its best ring, and knows the topology that results.

It runs on the node's thread, beside the operations. The first member of each view leads a survey of the links
and tells everyone the outcome. A better path or ring takes effect with the next epoch, which opens new links.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence

from ringlet._log import log
from ringlet._membership.actions import Ended, Installed
from ringlet._membership.view import View
from ringlet._network.transport import speed
from ringlet._network.transport.mesh import Topic
from ringlet._node.node import News, Node
from ringlet._text import printable
from ringlet._topology import prober
from ringlet._topology.cluster import ClusterTopology, Link
from ringlet._topology.prober import OpenConnections, Path, Prober
from ringlet._topology.ring_order import Pair, arrange
from ringlet._topology.survey import Findings, ProbeRequest, Survey, tiers_of
from ringlet._wire import Packed

# The longest that anything waits for the survey that new members set off.
LONGEST_WAIT = 5.0
PAUSE_BETWEEN_SURVEYS = 0.5
# Larger groups pass on only the paths that were measured.
MOST_TO_DESCRIBE = 16


class Outcome(Packed, frozen=True, tag=3):
    group: str
    epoch: int
    paths: list[Path]
    rearrange: bool


class Stale(Packed, frozen=True, tag=4):
    """To the first member: my paths have changed."""


class TopologyTracker:
    """Owns what is known of the paths between members. Only `wait` and `settle` are for other threads."""

    def __init__(self, node: Node, open_connections: OpenConnections) -> None:
        self._node = node
        self._prober = Prober(node, open_connections)
        self._paths: dict[Pair, Path] = {}
        self._view: View | None = None
        # Until when to wait for an outcome, on the monotonic clock. Zero once it has come.
        self._due = 0.0
        self._requests: asyncio.Queue[tuple[str, ProbeRequest]] = asyncio.Queue()
        self._stale = asyncio.Event()
        self._survey: Survey | None = None
        self._leading: asyncio.Task[None] | None = None
        self._serving = False
        self._unexplored = False
        speed.serve(node.connector)
        node.mesh.subscribe(Topic.TOPOLOGY, ProbeRequest | Findings | Outcome | Stale, self._receive)
        node.listeners.append(self._note)
        node.order_rings_with(self._arrange)

    def wait(self, give_up: Callable[[], object]) -> None:
        """From another thread: wait for the paths of new members to be chosen, but not for long."""
        if time.monotonic() < self._due:
            self._node.wait(lambda: time.monotonic() >= self._due or give_up())

    def settle(self) -> None:
        """From another thread: wait for those paths, and for the epoch that puts them to use."""
        node, deadline = self._node, time.monotonic() + LONGEST_WAIT

        def running() -> bool:
            return (membership := node.membership()) is None or not membership.frozen

        self.wait(lambda: False)
        node.wait(lambda: running() or time.monotonic() >= deadline)

    def snapshot(self) -> ClusterTopology:
        node, membership = self._node, self._node.membership()
        linked = {peer.info.id: peer for peer in node.mesh.linked() if peer.info}
        members = membership.view.members if membership else tuple(sorted([node.id, *linked]))
        order = membership.view.order if membership else tuple(range(len(members)))
        links = []
        for (low, a), (high, b) in itertools.combinations(enumerate(members), 2):
            path = self._paths.get(Pair((a, b)))
            if node.id in (a, b):
                if (peer := linked.get(b if a == node.id else a)) is None:
                    continue
                path = path or prober.describe(node, peer)
            path = path or Path((a, b), ("", ""), ("", ""))
            here, there = (0, 1) if path.members[0] == a else (1, 0)
            addresses, interfaces = (
                (printable(texts[here], 80), printable(texts[there], 80))
                for texts in (path.addresses, path.interfaces)
            )
            links.append(Link((low, high), addresses, interfaces, path.bits_per_second))
        return ClusterTopology(tuple(map(node.member, members)), tuple(links), members.index(node.id), order)

    def _machines(self, members: Sequence[str]) -> dict[str, str]:
        def machine(member: str) -> str:
            peer = self._node.mesh.peer(member)
            info = self._node.transport.info if member == self._node.id else peer.info if peer else None
            return info.machine if info and info.machine else member

        return {member: machine(member) for member in members}

    def _arrange(self, ring: Sequence[str]) -> list[str]:
        return arrange(ring, tiers_of(self._machines(ring), self._paths.values()))

    def _note(self, news: News) -> None:
        node, membership = self._node, self._node.membership()
        view = membership.view if membership and not membership.ended else None
        if not isinstance(news, Installed | Ended) or view is self._view:
            return
        before, self._view = self._view, view
        if self._leading:
            self._leading.cancel()
        if view is None or len(set(self._machines(view.members).values())) < 2:
            self._due = 0.0
            return
        if before is None or not set(view.members) <= set(before.members):
            self._due, self._unexplored = time.monotonic() + LONGEST_WAIT, True
        elif view.ring != tuple(member for member in before.ring if member in view.members):
            log.info("the ring is now %s", node.names(view.ring))
        if not self._serving:
            self._serving = True
            node.tasks.keep_running(self._serve, "measuring links")
            node.tasks.keep_running(
                lambda: self._prober.check_for_changes(self._report_change), "checking paths"
            )
        if view.members[0] == node.id:
            self._leading = node.tasks.keep_running(lambda: self._lead(view), "ordering the ring")

    def _report_change(self) -> None:
        if self._view:
            self._send(self._view.members[:1], Stale())

    def _send(self, members: Sequence[str], message: ProbeRequest | Findings | Outcome | Stale) -> None:
        self._node.mesh.send(members, Topic.TOPOLOGY, message)
        if self._node.id in members:
            self._receive(self._node.id, message)

    def _receive(self, sender: str, message: ProbeRequest | Findings | Outcome | Stale) -> None:
        match message:
            case ProbeRequest():
                # It may be here before the view that it belongs to, and then waits for it.
                self._requests.put_nowait((sender, message))
            case Findings() if self._survey:
                self._survey.take(sender, message)
            case Stale():
                self._stale.set()
            case Outcome(group) if (view := self._view) and (group, sender) == (view.group, view.members[0]):
                self._node.event(self._adopt, message)

    async def _serve(self) -> None:
        while True:
            leader, request = await self._requests.get()
            if request.probe:
                await self._prober.measure(request.probe)
            else:
                await self._prober.scan(request.members, request.adopted)
            paths = self._prober.findings()
            if self._view and len(self._view.members) > MOST_TO_DESCRIBE:
                paths = [path for path in paths if path.bits_per_second]
            unmeasured, undiallable = self._prober.unmeasured(), self._prober.undiallable()
            self._send([leader], Findings(request.ticket, paths, tuple(unmeasured), tuple(undiallable)))

    async def _lead(self, view: View) -> None:
        while True:
            self._stale.clear()
            self._survey = current = Survey(self._send, view, self._machines(view.members))
            rearrange = await current.run(self._unexplored)
            self._send(view.members, Outcome(view.group, view.epoch, current.paths, rearrange))
            await asyncio.sleep(PAUSE_BETWEEN_SURVEYS)
            if not current.unfinished:
                await self._stale.wait()

    def _adopt(self, outcome: Outcome) -> None:
        node, membership = self._node, self._node.membership()
        before, self._paths = self._paths, {Pair(path.members): path for path in outcome.paths}
        for pair, path in self._paths.items():
            if path.members[1] == node.id:
                prober.follow(node, path)
            if node.id in pair and (pair not in before or before[pair].addresses != path.addresses):
                self._log(path)
        if outcome.rearrange and membership and membership.view.epoch == outcome.epoch:
            membership.freeze()
        for group in self._prober.on_detours():
            group.freeze()  # Its next epoch opens new links.
        self._due, self._unexplored = 0.0, False

    def _log(self, path: Path) -> None:
        if path.bits_per_second:
            own = path.members.index(self._node.id)
            log.info(
                "data for %s goes through %s to %s, at %.0f Mbit/s",
                self._node.name(path.members[1 - own]),
                printable(path.interfaces[own] or path.addresses[own], 80),
                printable(path.addresses[1 - own], 80),
                path.bits_per_second / 1e6,
            )
