"""Connections to a linked peer's data port, opened in whichever direction works."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ringlet._log import log
from ringlet._network import shared_memory
from ringlet._network.routes import Route
from ringlet._network.tasks import Tasks
from ringlet._network.transport.dial import ANSWER_TIMEOUT, DialResult, DialTarget, advice_for, dial
from ringlet._network.transport.mesh import Mesh, Topic
from ringlet._network.transport.peer import Peer
from ringlet._network.transport.stream import Stream
from ringlet._network.transport.transport import HANDSHAKE_TIMEOUT, Connection
from ringlet._text import printable
from ringlet._wire import ConnectionKind, Packed

# The route that was measured to be best gets this long before the others are tried.
PREFERENCE = 1.0
STALL = 1.0
OVERTAKINGS = 3
# How long a route that lost large packets gets small ones.
NARROW_FOR = 600.0
CARRY_ARRAYS = ConnectionKind.RING, ConnectionKind.POINT_TO_POINT


class DialBack(Packed, frozen=True, tag=1):
    """Asks a peer that cannot be dialled to dial the sender, and to serve the connection as if accepted."""

    ticket: str
    kind: int
    key: str


class DialBackFailed(Packed, frozen=True, tag=2):
    ticket: str
    trouble: str


Handler = Callable[[Connection], Awaitable[None]]


class Connector:
    """Opens data connections to the mesh's peers, and hands those that they open to a handler.

    Call it on the node's event loop only.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._transport = mesh, mesh.transport
        self._handlers: dict[int, Handler] = {}
        self._tickets = itertools.count()
        self._expected: dict[tuple[str, str], asyncio.Future[Connection]] = {}
        self._tasks = Tasks()
        mesh.subscribe(Topic.DIAL_BACK, DialBack | DialBackFailed, self._received)
        self._transport.handlers[ConnectionKind.DIAL_BACK] = self._dialled_back

    def serve(self, kind: ConnectionKind, handler: Handler) -> None:
        """`handler` gets each connection of this kind that a node of this job opens, and must close it."""

        async def guarded(connection: Connection) -> None:
            if connection.info.job == self._transport.info.job and await self._set_up(connection, kind):
                await handler(connection)
            else:
                connection.close()

        self._handlers[kind] = self._transport.handlers[kind] = guarded

    async def open(self, member: str, kind: ConnectionKind, key: str) -> Connection:
        """Waits out a dropout. Raises `ConnectionError`, naming the addresses and ports that were tried."""
        peer, loop = self._mesh.peer(member), asyncio.get_running_loop()
        if peer is None or peer.info is None:
            raise ConnectionError("there is no link to it")
        deadline = loop.time() + self._transport.silence
        while True:
            link = peer.link
            try:
                return await self._open_either_way(peer, kind, key)
            except ConnectionError:
                while peer.link is None and peer.tag in self._mesh.peers and loop.time() < deadline:
                    await asyncio.sleep(0.02)
                # Only if the control link held throughout is it the data port that fails.
                if peer.link in (None, link):
                    raise

    async def open_resumable(self, member: str, kind: ConnectionKind, key: str, patience: float) -> Stream:
        """For a caller that carries on over a new stream, which is quicker than TCP's next resend.

        The stream fails as soon as it stands still after the control link has had to be replaced.
        """
        session = (await self.open(member, kind, key)).session
        peer = self._mesh.peer(member)
        link = peer.link if peer else None
        return Stream(session, patience, lambda: peer is not None and peer.link not in (None, link))

    async def _set_up(self, connection: Connection, kind: ConnectionKind) -> bool:
        """Arrays go through shared memory where they can. Closes the connection unless it returns True."""
        ours, theirs = self._transport.info, connection.info
        if kind in CARRY_ARRAYS and ours.machine == theirs.machine and ours.compiled and theirs.compiled:
            part = shared_memory.offer if ours.id < theirs.id else shared_memory.take
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                    connection.session.shared = await part(connection.session)
            except BaseException as error:
                connection.close()
                if isinstance(error, OSError):
                    return False
                raise
        return True

    async def _open_either_way(self, peer: Peer, kind: ConnectionKind, key: str) -> Connection:
        ways = [self.dial, self._request_dial_back]
        troubles = []
        for way in ways if peer.proven or peer.takes_data else reversed(ways):
            try:
                if await self._set_up(connection := await way(peer, kind, key), kind):
                    return replace(connection, key=key)
                troubles.append("it broke while memory was being shared")
            except OSError as error:
                troubles.append(str(error) or "no answer")
        trouble = "; ".join(troubles)
        if peer.link is None:
            raise ConnectionError(f"it cannot be reached ({trouble})")
        advice = advice_for(trouble) or "Does a firewall block the data port?"
        raise ConnectionError(f"no connection opens in either direction ({trouble}). {advice}")

    async def dial(
        self, peer: Peer, kind: ConnectionKind, key: str, route: Route | None = None
    ) -> Connection:
        """Open a connection from this end, by `route` alone if one is given. Raises `OSError`."""
        assert peer.info is not None
        targets = [DialTarget(route, peer.info.data_port)] if route else peer.data_targets(self._transport)
        now = asyncio.get_running_loop().time()
        narrow = [target for target in targets if now < peer.narrow.get(target.route, -math.inf) + NARROW_FOR]
        dialled = await dial(
            targets, peer.tag, head_start=PREFERENCE if peer.preferred else 0.2, narrow=narrow
        )
        target = dialled.target
        if target in narrow or target.route.host.startswith("127."):
            connection = await self._transport.secure(dialled, kind, key)
        elif secured := await self._secure_unless_stuck(dialled, kind, key):
            connection = secured
        else:
            connection = await self._transport.secure(
                await dial([target], peer.tag, narrow=[target]), kind, key
            )
            log.info("large packets to %s seem to get lost, so small ones are used. Check the MTU", target)
            peer.narrow[target.route] = now
        if connection.info.id != peer.info.id:
            connection.close()
            raise ConnectionError(f"{target} is another process")
        return connection

    async def close(self) -> None:
        await self._tasks.close()

    async def _secure_unless_stuck(
        self, dialled: DialResult, kind: ConnectionKind, key: str
    ) -> Connection | None:
        """None if the handshake, with its padding, stands still while small exchanges go through."""

        async def overtake() -> None:
            await asyncio.sleep(STALL)
            with contextlib.suppress(OSError):
                # A peer that is only busy would be as slow to answer these.
                for _ in range(OVERTAKINGS):
                    (await dial([dialled.target], dialled.tag)).sock.close()
                limit.reschedule(asyncio.get_running_loop().time() + STALL)

        try:
            async with asyncio.timeout(None) as limit:
                overtaking = self._tasks.start(overtake())
                try:
                    return await self._transport.secure(dialled, kind, key)
                finally:
                    overtaking.cancel()
        except TimeoutError:
            return None

    async def _request_dial_back(self, peer: Peer, kind: ConnectionKind, key: str) -> Connection:
        if peer.info is None or peer.link is None:
            raise ConnectionError("there is no link to ask it on")
        link, request = peer.link, DialBack(str(next(self._tickets)), kind, key)
        slot = peer.info.id, request.ticket
        future = self._expected[slot] = asyncio.Future[Connection]()
        try:
            self._mesh.send([peer.info.id], Topic.DIAL_BACK, request)
            async with asyncio.timeout(ANSWER_TIMEOUT + HANDSHAKE_TIMEOUT):
                while not (await asyncio.wait([future], timeout=0.1))[0]:
                    if peer.link is not link:
                        raise ConnectionError("the link broke on which it was asked to dial back")
                return future.result()
        except BaseException:
            if future.done() and not future.cancelled() and future.exception() is None:
                future.result().close()
            raise
        finally:
            del self._expected[slot]

    async def _dialled_back(self, connection: Connection) -> None:
        future = self._expected.get((connection.info.id, connection.key))
        if future is None or future.done():
            connection.close()
        else:
            future.set_result(connection)

    def _received(self, member: str, message: DialBack | DialBackFailed) -> None:
        if isinstance(message, DialBack):
            self._tasks.start(self._dial_back(member, message))
        elif (future := self._expected.get((member, message.ticket))) and not future.done():
            future.set_exception(ConnectionError(f"from its end, {printable(message.trouble, 400)}"))

    async def _dial_back(self, member: str, request: DialBack) -> None:
        peer, handler = self._mesh.peer(member), self._handlers.get(request.kind)
        try:
            if peer is None or handler is None:
                raise ConnectionError("nothing serves that kind of connection")
            connection = await self.dial(peer, ConnectionKind.DIAL_BACK, request.ticket)
        except OSError as error:
            self._mesh.send(
                [member], Topic.DIAL_BACK, DialBackFailed(request.ticket, str(error) or "no answer")
            )
            return
        await handler(replace(connection, key=request.key))
