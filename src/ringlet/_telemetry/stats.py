"""What a process has done in its group: the running counts, and snapshots of them."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from ringlet._collectives import Communicator, Operation


@dataclass(frozen=True)
class Metrics:
    """Totals since `join`."""

    #: Collectives that completed.
    operations: int = 0
    #: The size of the arrays that they were given, before any compression.
    input_bytes: int = 0
    #: What they put on the wire and took from it, after compression and with record headers.
    sent_bytes: int = 0
    received_bytes: int = 0
    #: Their time, split into waiting for the other members to arrive, and moving data.
    waiting_seconds: float = 0.0
    wire_seconds: float = 0.0
    #: Attempts that a change of view cut short, and results that were then fetched from another member.
    retries: int = 0
    repairs: int = 0
    view_changes: int = 0


@dataclass(slots=True)
class Tally:
    """The operations of one method."""

    operations: int = 0
    input_bytes: int = 0
    seconds: float = 0.0


class Stats:
    """The threads that run operations add to the counts, and any thread takes snapshots."""

    def __init__(self) -> None:
        self.retries = self.repairs = self.view_changes = 0
        self.waited_seconds = 0.0
        self.by_method: defaultdict[str, Tally] = defaultdict(Tally)
        # Hears of each operation with a result: its group, its number, its start, and how long it waited.
        self.on_operation: Callable[[str, int, Operation, float, float], None] | None = None
        # A communicator keeps its own counts, which move here under the lock when it is closed.
        self._lock = threading.Lock()
        self._open: list[Communicator] = []
        self._sent_bytes = self._received_bytes = 0

    def opened(self, comm: Communicator) -> None:
        with self._lock:
            self._open.append(comm)

    def closed(self, comm: Communicator) -> None:
        with self._lock:
            self._open.remove(comm)
            self._sent_bytes, self._received_bytes, self.waited_seconds = self._plus([comm])

    def snapshot(self) -> Metrics:
        with self._lock:
            sent, received, waited = self._plus(self._open)
        tallies, faults = self.by_method.copy().values(), (self.retries, self.repairs, self.view_changes)
        counts = sum(each.operations for each in tallies), sum(each.input_bytes for each in tallies)
        moving = max(sum(each.seconds for each in tallies) - waited, 0.0)
        return Metrics(*counts, sent, received, waited, moving, *faults)

    def _plus(self, comms: list[Communicator]) -> tuple[int, int, float]:
        return (
            self._sent_bytes + sum(comm.sent(rank) for comm in comms for rank in range(comm.size)),
            self._received_bytes + sum(comm.received(rank) for comm in comms for rank in range(comm.size)),
            self.waited_seconds + sum(comm.waited for comm in comms),
        )
