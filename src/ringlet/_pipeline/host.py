"""The clock, the threads and the sockets of a run in a real process. The simulator has its own."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Generator
from typing import TypeVar, cast

from ringlet._api import Group, peers_of
from ringlet._group.collectives import dispatcher_of
from ringlet._network.transport import speed
from ringlet._node.loop_thread import start_thread
from ringlet._pipeline.brake import Brake, Shield
from ringlet._pipeline.recovery.courier import Courier
from ringlet._pipeline.recovery.snapshots import Snapshots
from ringlet._state.state import State
from ringlet._telemetry.report import Course
from ringlet._training.loop.loop import Loop, LoopSchedule, Step
from ringlet._training.loop.replica import LiveReplica

T = TypeVar("T")

# The loop ends when the pipeline is closed.
ENDLESS = 1 << 61
# The mailbox's box for what stages send each other.
BOX = "/pipeline"


class Host:
    """For the training thread only, but for the clock."""

    def __init__(self, group: Group, snapshots: Snapshots, brake: Brake | None) -> None:
        """A program that pulls a `brake` of its own has seen to Ctrl-C, and needs no shield from it."""
        self._engine, self.peers = dispatcher_of(group).engine, peers_of(group)
        self.snapshots, self.courier = snapshots, Courier(self._engine, snapshots)
        self.now, self.sleep, self.background = time.monotonic, time.sleep, Background
        self.brake = brake or Brake(group)
        self._shield = None if brake else Shield(self.brake, self._abandon)

    def steps(self, identity: dict[str, str]) -> Generator[Step, None, None]:
        replica = LiveReplica(self._engine, State({}), None)
        # Groups merge if their schemas are equal, and that of another job must not.
        replica.schema = hashlib.sha256(repr(sorted(identity.items())).encode()).hexdigest()[:16]
        self._engine.node.set_repeatable(True)
        loop = Loop(self.peers, replica, LoopSchedule(ENDLESS, None, None))
        return cast(Generator[Step, None, None], iter(loop))

    def shield(self, work: Callable[[], T]) -> T:
        return self._shield.run(work) if self._shield else work()

    def close(self) -> bool:
        """Whether the last attempt has ended."""
        self._engine.node.set_repeatable(False)
        self.brake.release()
        return self._shield is None or self._shield.close()

    def measure_link(self, member: str) -> int:
        """The bits a second from `member`, or 0."""
        node = self._engine.node

        async def measure() -> int:
            with contextlib.suppress(OSError):
                if (peer := node.mesh.peer(member)) and peer.info:
                    return (await speed.measure(node.connector, peer, both=False)).back
            return 0

        return node.thread.run(measure)

    def drop_messages(self) -> None:
        self._engine.mailbox.empty(BOX)

    def show(self, holds: str | None, step: int, course: Course) -> None:
        """For `ringlet status`."""
        self._engine.monitor.stage(holds, step, course)

    def _abandon(self, error: BaseException) -> None:
        if runner := self.peers.runner():
            runner.abandon(error)


class Cancelled(Exception):
    pass


class Background:
    """Runs `work(check)` on a thread of its own. `check` raises once the work has been cancelled."""

    def __init__(self, name: str, work: Callable[[Callable[[], None]], object]) -> None:
        self._cancelled = threading.Event()
        self._error: BaseException | None = None

        def run() -> None:
            try:
                work(self._check)
            except Cancelled:
                pass
            except BaseException as error:
                self._error = error

        self._thread = start_thread(name, run)

    def done(self, patience: float | None = 0.0) -> bool:
        """Raises what the work raised."""
        self._thread.join(patience)
        if self._error:
            raise self._error
        return not self._thread.is_alive()

    def wait(self) -> None:
        """From any thread. It raises nothing."""
        self._thread.join()

    def cancel(self, patience: float | None = None) -> None:
        self._cancelled.set()
        self._thread.join(patience)

    def _check(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled
