"""Queries to a node from outside its group. The client needs the cluster key, and never enters the mesh.

A connection of this kind carries one query and its reply. Both ports accept it.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from ringlet._membership.view import Members
from ringlet._network.transport import speed
from ringlet._network.transport.dial import DialTarget, Unreachable, dial
from ringlet._network.transport.node_info import NodeInfo
from ringlet._network.transport.peer import Contact
from ringlet._network.transport.stream import Stream
from ringlet._network.transport.transport import Connection, Transport
from ringlet._telemetry.report import Report
from ringlet._wire import ConnectionKind, Packed

KIND = ConnectionKind.QUERY
REPLY_TIMEOUT = 5.0
# Seconds for a process to answer once its kernel has accepted. A blocked port times out sooner.
DIAL_LIMIT = 8.0
NO_REPLY = "it takes connections, but does not answer"

T = TypeVar("T")


class PortErrors(Packed, frozen=True):
    """Why each port of a node cannot be dialled. Empty for a port that answers."""

    control: str
    data: str


class Describe(Packed, frozen=True, tag=1):
    pass


class Description(Packed, frozen=True):
    # None from a doctor, which has no job.
    report: Report | None
    contacts: list[Contact]


class TryPorts(Packed, frozen=True, tag=2):
    """Asks a peer to dial the control and data ports of `info`, a node on the client's machine."""

    info: NodeInfo
    # What the client found when it dialled the peer's ports. The reply is the peer's `PortErrors`.
    found: PortErrors


class TimeLink(Packed, frozen=True, tag=3):
    """Asks to measure the link. After a `TimingReply` of "yes", that follows on the same connection."""


class TimingReply(Packed, frozen=True):
    answer: str  # yes, later or never


class Stop(Packed, frozen=True, tag=4):
    """Asks to save the job and end it. The reply is whether this process has one that it can stop.

    If so, a second reply follows when it stops: the members that have saved the last step.
    """


Query = Describe | TryPorts | TimeLink | Stop


async def ask(connection: Connection, query: Query, answer: type[T]) -> T:
    """Raises `OSError`. The connection is left open."""
    stream = Stream(connection.session, REPLY_TIMEOUT)
    await stream.send_value(query)
    return await stream.receive_value(answer)


async def try_targets(targets: Sequence[DialTarget], tag: str) -> str:
    """Why the node `tag` answers at none of `targets`, or an empty string if it does."""
    try:
        async with asyncio.timeout(DIAL_LIMIT):
            (await dial(targets, tag)).sock.close()
    except Unreachable as error:
        return str(error)
    except TimeoutError:
        return NO_REPLY
    return ""


async def try_ports(control: Sequence[DialTarget], data: Sequence[DialTarget], tag: str) -> PortErrors:
    return PortErrors(*await asyncio.gather(try_targets(control, tag), try_targets(data, tag)))


class QueryServer:
    """Answers the queries that reach one transport, on that transport's event loop."""

    def __init__(
        self, transport: Transport, describe: Callable[[], Description], idle: Callable[[], bool]
    ) -> None:
        """Only a node that is `idle` lets its link be timed, as that would slow a job down."""
        self._transport, self._describe, self._idle = transport, describe, idle
        # Held while a link is timed, in either role.
        self.timing = asyncio.Lock()
        #: Any thread may set it, while the process has a job that can be stopped.
        self.on_stop: Callable[[], object] | None = None
        self._stopping: list[asyncio.Future[Members]] = []

    def note_stopped(self, savers: Members) -> None:
        while self._stopping:
            self._stopping.pop().set_result(savers)

    async def answer(self, connection: Connection) -> tuple[Query, speed.Speed | OSError | None] | None:
        """Closes the connection. Returns the query and any timing's result, unless the client hung up."""
        with contextlib.suppress(OSError), Stream(connection.session, REPLY_TIMEOUT) as stream:
            query: Query = await stream.receive_value(Query)  # type: ignore[arg-type]
            match query:
                case Describe():
                    await stream.send_value(self._describe())
                case Stop():
                    self._stopping.append(savers := asyncio.Future[Members]())
                    try:  # The reply goes first, as stopping may close the node.
                        await stream.send_value(self.on_stop is not None)
                    finally:
                        if stop := self.on_stop:
                            stop()
                    if stop:
                        await stream.send_value(await asyncio.shield(savers))
                case TryPorts(info):
                    await stream.send_value(await self._try_ports(connection, info))
                case TimeLink() if not self._idle() or self.timing.locked():
                    await stream.send_value(TimingReply("later" if self._idle() else "never"))
                case TimeLink():
                    async with self.timing:
                        await stream.send_value(TimingReply("yes"))
                        try:
                            return query, await speed.follow(connection)
                        except OSError as error:
                            return query, error
            return query, None
        return None

    async def _try_ports(self, connection: Connection, info: NodeInfo) -> PortErrors:
        routes = self._transport.routes([connection.remote_host, *info.ips])
        control = [DialTarget(route, info.control_port) for route in routes]
        return await try_ports(control, [DialTarget(route, info.data_port) for route in routes], info.tag)
