"""A runner's real data plane: the links of each epoch, the result buffer, and the fetching of results."""

import contextlib
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ringlet._collectives import AllReduce, Communicator, LinkBroken, Operation, Workspace
from ringlet._group.connection_pool import ConnectionPool
from ringlet._group.future import waited
from ringlet._group.runner import Prepared, Result, Runner
from ringlet._group.stall_detector import StallDetector
from ringlet._log import log
from ringlet._membership.driver import GroupHandle
from ringlet._membership.view import View
from ringlet._network import platform
from ringlet._network.security.session import Session
from ringlet._network.transport.stream import RECORD_SIZE, Stream
from ringlet._network.transport.transport import Connection
from ringlet._node.node import Node
from ringlet._telemetry.stats import Stats, Tally
from ringlet._topology.tracker import TopologyTracker
from ringlet._wire import ConnectionKind

# Restarts that follow each other more closely than this belong to one fault.
ONE_FAULT = 1.0
REPORT_EVERY = 30.0
# An operation of this many bytes would spoil the measuring of paths, and gains by waiting for its outcome.
WORTH_MEASURING = 1 << 20
MAX_REPEATS = 256


@dataclass(slots=True)
class Repeat(Prepared):
    """A small all-reduce of one array, kept to run again on others like it."""

    operation: AllReduce
    # As it is before a scope stamps it.
    signature: int
    tally: Tally


class DataLinks:
    """Owns the runner of one membership, and all that its operations hold. The running thread calls it."""

    def __init__(
        self,
        node: Node,
        membership: GroupHandle,
        pool: ConnectionPool,
        tracker: TopologyTracker,
        stats: Stats,
    ) -> None:
        self._node, self._pool, self._tracker, self._stats = node, pool, tracker, stats
        self.runner = Runner(node, membership, self)
        self.stall_detector = StallDetector(node, self.runner, self.comm_of, self.connections)
        self.workspace = Workspace()
        # By the reduction, and the array's shape and type.
        self.repeats: dict[Hashable, Repeat] = {}
        self._epoch: tuple[View, Communicator] | None = None
        self._connections: dict[str, Connection] = {}
        # When the operation began, and its seconds of waiting for peers, less the communicator's own count.
        self.started = self._waited = 0.0
        # How often the operation that began at that time has had to start again.
        self._restarts, self._restarted, self._next_report = 0, 0.0, 0.0
        self._repairs: set[Stream] = set()

    def prepare(self, operation: Operation) -> None:
        self.started = time.perf_counter()
        if operation.nbytes >= WORTH_MEASURING:
            self._tracker.wait(lambda: self.runner.membership.frozen or self.runner.stopped)

    def execute(self, view: View, operation: Operation, number: int, flags: int) -> Result:
        epoch = self._epoch
        comm = epoch[1] if epoch and epoch[0] is view else self._begin_epoch(view)
        nbytes, flags = comm.execute(operation, number, flags)
        return Result(number, nbytes, flags, view.members)

    def fetch(self, view: View, holder: str, number: int) -> Result:
        async def fetch() -> Result:
            connection = await self._node.connector.open(holder, ConnectionKind.RESULT, view.group)
            # A dropout, and then TCP's wait before it resends, may each come close to the silence limit.
            with Stream(connection.session, 2 * self._node.settings.silence_timeout) as stream:
                result = await stream.receive_value(Result)
                if result.number != number:
                    raise ConnectionError(f"it holds result {result.number}, not {number}")
                await stream.receive_into(self.workspace.result(result.nbytes))
            return result

        try:
            result = self._node.thread.run(fetch, self.runner.check)
        except OSError as error:
            why = str(error) or "timed out"
            raise LinkBroken(view.members.index(holder), f"a result cannot be fetched: {why}") from None
        self._stats.repairs += 1
        return result

    def count_retry(self) -> None:
        self._stats.retries += 1
        self._restarts += 1
        if self._restarted != self.started:
            self._restarts, self._restarted = 1, self.started
            self._next_report = time.perf_counter() + ONE_FAULT
        elif (now := time.perf_counter()) >= self._next_report:
            self._next_report, node = now + REPORT_EVERY, self._node
            troubles = node.call(self.runner.membership.link_troubles)
            causes = [f"the link to {node.name(peer)} failed: {how}" for peer, how in troubles.items()]
            why = "; ".join(causes) or "a link failed at another member, or the members changed"
            label, seconds = self.runner.label(), now - self.started
            log.warning(
                "%s has had to start again %d times in %.0f s: %s", label, self._restarts, seconds, why
            )

    def deliver(self, operation: Operation, result: Result) -> Any:
        try:
            return operation.deliver(self.workspace.result(result.nbytes), result.contributors)
        finally:
            stats, seconds = self._stats, time.perf_counter() - self.started
            tally = stats.by_method[operation.method]
            tally.operations += 1
            tally.input_bytes += operation.nbytes
            tally.seconds += seconds
            waited.seconds += seconds
            if stats.on_operation:
                counted = self._epoch[1].waited if self._epoch else 0.0
                group = self.runner.membership.view.group
                stats.on_operation(group, result.number, operation, self.started, self._waited + counted)
                self._waited = -counted
            elif operation.repeat_key and isinstance(operation, AllReduce):
                self._keep(operation)

    def close(self) -> None:
        """Only once no operation is in progress, and no member can want the last result."""
        self._end_epoch()
        self.workspace.close()

    # For the node's thread.

    def comm_of(self, epoch: int) -> Communicator | None:
        current = self._epoch
        return current[1] if current and current[0].epoch == epoch else None

    def connections(self) -> list[Connection]:
        """Those of the present epoch."""
        return list(self._connections.values()) if self.comm_of(self.runner.membership.view.epoch) else []

    async def send_result(self, stream: Stream) -> None:
        """A fetch that is overtaken by the next operation belongs to an old epoch, and commits nothing."""
        if result := self.runner.latest:
            self._repairs.add(stream)
            try:
                with contextlib.suppress(OSError, ValueError):
                    await stream.send_value(result)
                    for offset in range(0, result.nbytes, RECORD_SIZE):
                        size = min(RECORD_SIZE, result.nbytes - offset)
                        await stream.send(self.workspace.read(offset, size))
                    await stream.receive_value(bool)  # The member hangs up instead, once it has everything.
            finally:
                self._repairs.discard(stream)

    def progress(self) -> list[object]:
        """From any thread: a value that changes while what this member has sent is reaching the others."""
        sessions = [each.session for link in self._connections.values() for each in (link, *link.further)]
        queued = [platform.unacknowledged(session.sock) for session in sessions]
        return [*queued, *(stream.progress() for stream in self._repairs.copy())]

    def _keep(self, operation: AllReduce) -> None:
        epoch = self._epoch
        if epoch and (execute := operation.prepare(epoch[1])):
            if len(self.repeats) >= MAX_REPEATS:
                del self.repeats[next(iter(self.repeats))]
            tally = self._stats.by_method[operation.method]
            self.repeats[operation.repeat_key] = Repeat(
                epoch[0], execute, operation, operation.signature, tally
            )

    def _begin_epoch(self, view: View) -> Communicator:
        def check(rank: int, idle: float) -> None:
            self.runner.check()
            age = time.perf_counter() - self.started
            self.stall_detector.note_idle(view.members[rank] if rank >= 0 else None, idle, age)

        def connect(ranks: Sequence[int]) -> list[Session]:
            started = time.monotonic()
            opened = self._pool.claim(view, ranks, lambda rank: check(rank, time.monotonic() - started))
            # A link opens only once both ends have entered the operation.
            self._waited += (seconds := time.monotonic() - started)
            self._stats.waited_seconds += seconds
            self._connections = self._connections | {each.info.id: each for each in opened}
            return [connection.session for connection in opened]

        def interface(rank: int) -> str:
            host, local = self._connections[view.members[rank]].local_host, self._node.transport.local
            return next((own.interface for own in local if own.host == host and not own.loopback), "")

        # Every member of a new view has stopped using the old links, so none takes their end for a fault.
        self._end_epoch()
        comm = Communicator(
            view.members,
            view.members.index(self._node.id),
            view.order,
            self.workspace,
            encrypt=view.encrypt,
            connect=connect,
            check=check,
            interface=interface,
            machine=self._node.transport.info.machine,
        )
        self._stats.opened(comm)
        self._epoch = view, comm
        return comm

    def _end_epoch(self) -> None:
        epoch, self._epoch = self._epoch, None
        self.repeats.clear()
        if epoch:
            self._waited += epoch[1].waited
            self._stats.closed(epoch[1])
        connections, self._connections = self._connections, {}
        for connection in connections.values():
            connection.close()
