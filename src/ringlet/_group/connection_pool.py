"""The data links of an epoch. The member with the lower id opens each, when a plan first needs it.

A link is one connection. Between machines it may own further ones, on other paths. On one machine it comes
with shared memory.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from ringlet._collectives import LinkBroken
from ringlet._membership.actions import Ended, Installed
from ringlet._membership.view import View
from ringlet._network.transport.paths import MAX_STRIPED
from ringlet._network.transport.transport import Connection
from ringlet._node.node import News, Node
from ringlet._wire import ConnectionKind

MAX_UNCLAIMED = 512
# A further path that takes longer to connect is done without.
FURTHER_WAIT = 1.0
# A connection's key ends in one of the first for each further connection, and theirs in as many of the second
# as their number.
HAS_FURTHER, IS_FURTHER = "+", "#"

# A key without `HAS_FURTHER`, and the member at the other end.
Slot = tuple[str, str]


class ConnectionPool:
    """Holds each connection from its opening, which may precede its view, until it is claimed."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._connections: dict[Slot, Connection] = {}
        node.connector.serve(ConnectionKind.RING, self._accept)
        node.listeners.append(self._discard_stale)

    def claim(self, view: View, ranks: Sequence[int], check: Callable[[int], None]) -> list[Connection]:
        """The caller closes the connections. `check` gets an awaited rank, and raises to give up."""
        node, key = self._node, _key(view)
        slots = {rank: (key, view.members[rank]) for rank in ranks}

        async def open_one(rank: int) -> None:
            try:
                await self._open(view.members[rank], key)
            except OSError as error:
                raise LinkBroken(rank, str(error) or "no answer") from None

        async def open_mine() -> None:
            mine = [asyncio.create_task(open_one(rank)) for rank in ranks if node.id < view.members[rank]]
            try:
                await asyncio.gather(*mine)
            finally:
                for task in mine:
                    task.cancel()

        def lacking() -> int:
            return next((rank for rank, slot in slots.items() if not self._is_whole(slot)), -1)

        def take() -> list[Connection] | None:
            return [self._take(slot) for slot in slots.values()] if lacking() < 0 else None

        node.thread.run(open_mine, lambda: check(lacking()))
        return node.wait(take, lambda: check(lacking()))

    def close(self) -> None:
        self._discard(lambda key: True)

    async def _open(self, member: str, key: str) -> None:
        connector, peer = self._node.connector, self._node.mesh.peer(member)
        routes, count = peer.further if peer else (), 0
        with contextlib.suppress(OSError):
            for route in routes:
                assert peer is not None
                async with asyncio.timeout(FURTHER_WAIT):
                    marked = key + IS_FURTHER * (count + 1)
                    self._keep(
                        replace(await connector.dial(peer, ConnectionKind.RING, marked, route), key=marked)
                    )
                count += 1
        connection = await connector.open(member, ConnectionKind.RING, key + HAS_FURTHER * count)
        self._keep(replace(connection, tried=routes))

    async def _accept(self, connection: Connection) -> None:
        if len(connection.key) - len(connection.key.rstrip(HAS_FURTHER)) >= MAX_STRIPED:
            return connection.close()
        self._keep(connection)

    def _further_slots(self, slot: Slot) -> list[Slot]:
        key, member = slot
        count = len(self._connections[slot].key) - len(key)
        return [(key + IS_FURTHER * (number + 1), member) for number in range(count)]

    def _is_whole(self, slot: Slot) -> bool:
        with self._node.lock:
            return slot in self._connections and all(map(self._connections.get, self._further_slots(slot)))

    def _take(self, slot: Slot) -> Connection:
        further = tuple(map(self._connections.pop, self._further_slots(slot)))
        connection = self._connections.pop(slot)
        connection.session.further = tuple(each.session.sock for each in further)
        return replace(connection, further=further)

    def _keep(self, connection: Connection) -> None:
        slot = connection.key.rstrip(HAS_FURTHER), connection.info.id
        with self._node.changed:
            if stale := self._connections.pop(slot, None):
                stale.close()
            self._connections[slot] = connection
            if len(self._connections) > MAX_UNCLAIMED:
                self._connections.pop(next(iter(self._connections))).close()
            self._node.changed.notify_all()

    def _discard_stale(self, news: News) -> None:
        if isinstance(news, Installed):
            group, current = news.view.group, _key(news.view)
            self._discard(lambda key: key.startswith(f"{group}@") and key < current)
        elif isinstance(news, Ended):
            self._discard(lambda key: key.startswith(f"{news.group}@"))

    def _discard(self, is_stale: Callable[[str], bool]) -> None:
        with self._node.lock:
            for slot in [slot for slot in self._connections if is_stale(slot[0])]:
                self._connections.pop(slot).close()


def _key(view: View) -> str:
    """Keys of one group sort by epoch."""
    return f"{view.group}@{view.epoch:020}"
