"""The loop's `Peers` in a real process: a group on sockets."""

import sys
import threading
from collections.abc import Callable

import numpy as np

from ringlet import _collectives
from ringlet._errors import JoinTimeout
from ringlet._group.dispatcher import Dispatcher
from ringlet._group.runner import Runner
from ringlet._log import log
from ringlet._membership.driver import Driver, GroupHandle
from ringlet._membership.view import Members
from ringlet._node.formation import wait_and_explain

# What the first round of a gather carries from each member: a length, and as much of the payload as fits.
ROW_BYTES = 256

# Of this process's open elastic groups.
_elastic: list["LivePeers"] = []


class LivePeers:
    """A group has one, for all its loops."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._engine = dispatcher, dispatcher.engine
        self.node: Driver = dispatcher.node
        self.settings = dispatcher.node.settings
        self._owner: object = None
        self._joined_on = threading.current_thread()
        self._looped_on: threading.Thread | None = None
        if self.settings.elastic:
            _elastic.append(self)
            dispatcher.on_close(lambda error: _elastic.remove(self))

    @property
    def looping(self) -> bool:
        return self._owner is not None

    def runner(self) -> Runner | None:
        return self._dispatcher.runner("steps") if self._dispatcher.admitted else None

    def attach(self, membership: GroupHandle | None) -> None:
        self._dispatcher.attach(membership)

    def set_schema(self, owner: object, schema: str) -> None:
        # A loop that was broken out of is closed when it is collected, which may be during the next.
        if (schema or owner is self._owner) and not self._engine.node.thread.forked:
            self._owner = owner if schema else None
            self._looped_on = threading.current_thread() if schema else self._looped_on
            self.node.set_schema(schema)

    def barrier(self) -> None:
        self._dispatcher.run(_collectives.Barrier())

    def all_gather(self, payload: bytes) -> dict[str, bytes]:
        framed, width = len(payload).to_bytes(8, "little") + payload, ROW_BYTES
        while True:
            own = np.frombuffer(framed[:width].ljust(width), np.uint8)
            (rows,) = self._dispatcher.run(_collectives.AllGather([own], ("",)))
            ends = [8 + int.from_bytes(row[:8].tobytes(), "little") for row in rows]
            if max(ends) <= width:
                members = self._dispatcher.runner("steps").members
                return {m: row[8:end].tobytes() for m, row, end in zip(members, rows, ends, strict=True)}
            width = max(ends)

    def finish_operations(self) -> None:
        self._dispatcher.queue.finish_jobs()

    def drop_messages(self, keep: Members) -> None:
        self._engine.mailbox.empty("", keep)

    def wait_to_enter(self, condition: Callable[[], object], timeout: float) -> None:
        goal = f"the group '{self.settings.name}' to admit this process"
        target = self.node.search().target
        if not (target and not target.schema and any(own.node.id in target.members for own in _elastic)):
            return wait_and_explain(self._engine.node, condition, timeout, goal)
        try:
            wait_and_explain(self._engine.node, condition, min(timeout, self.settings.timeout), goal)
        except JoinTimeout as error:
            raise JoinTimeout(
                f"{error} One of its members is an earlier `join` of this process: close that first."
            ) from None

    def note_step(self, index: int, count: int) -> None:
        self._engine.monitor.step(index, count)


def close_predecessors(name: str) -> None:
    """Close the elastic groups of this name that the calling thread has left behind.

    When a notebook's cell runs again, its `join` would find its own earlier group, which admits nobody.
    """
    interactive = hasattr(sys, "ps1") or not hasattr(sys.modules.get("__main__"), "__file__")
    for peers in list(_elastic):
        owner = peers._looped_on or (peers._joined_on if interactive else None)
        if peers.settings.name == name and owner is threading.current_thread():
            log.warning("closing the group '%s' that this process joined earlier and left open", name)
            peers._dispatcher.close()
