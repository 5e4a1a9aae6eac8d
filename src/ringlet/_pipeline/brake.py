"""How a user takes a member out of a run in a real process, without cutting a step short."""

import asyncio
import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ringlet._api import Group
from ringlet._errors import RingletError
from ringlet._group.collectives import dispatcher_of
from ringlet._log import log
from ringlet._node.loop_thread import POLL, start_thread
from ringlet._pipeline.progress import Wish
from ringlet._telemetry import queries

T = TypeVar("T")

# Seconds without a group that could take the state, after which a member leaves with it.
CUT_OFF = 3.0
# Seconds that an abandoned attempt, or a peer that is told to stop, is waited for.
PATIENCE = 5.0


class Brake:
    """Any thread may pull it, and so may a signal handler. `ringlet stop` does until it is released."""

    def __init__(self, group: Group, interrupt: Callable[[], object] | None = None) -> None:
        """`interrupt` ends the training thread's work at once. By default it closes the group."""
        dispatcher = dispatcher_of(group)
        self._node, self._monitor = dispatcher.node, dispatcher.engine.monitor
        self._interrupt = interrupt or (lambda: dispatcher.close(KeyboardInterrupt(), finish=False))
        self.wish = Wish.STAY
        self.pressed = self.released = self.gave_up = False
        #: The steps since the last copy. None until a step is made, as nothing can be lost before.
        self.at_stake: int | None = None
        #: Those who took part in the hand-over.
        self.last_members: Sequence[str] = ()
        self._monitor.stop_with(lambda: self.pull(Wish.STOP))

    def pull(self, wish: Wish) -> None:
        first, self.wish = not self.wish, max(self.wish, wish)
        if first:
            start_thread("ringlet-brake", self._watch)

    def press(self, wish: Wish) -> bool:
        """For this machine's own user. False if it is the second time, which means: leave at once."""
        first, self.pressed = not self.pressed, True
        if first and not self.released:
            self.pull(wish)
        return first and not self.released

    def release(self) -> None:
        self._monitor.stop_with(None, () if self.at_stake else (self._node.id, *self.last_members))
        if self.wish and self.at_stake and not self.released:
            log.warning(
                "left without handing over: the steps since the last copy (%d) are made again, "
                "unless the machines resume together from their checkpoint folders",
                self.at_stake,
            )
        self.released = True

    def _watch(self) -> None:
        """Give up on a hand-over that nothing needs, or that nobody could take."""
        node, since = self._node, time.monotonic()
        if self.at_stake is not None:
            log.warning(
                "finishing the step and saving it, to %s. A second Ctrl-C leaves at once, which may cost the "
                "steps since the last copy (%d)",
                *("stop the job" if self.wish is Wish.STOP else "leave the job", self.at_stake),
            )
        while self.at_stake is not None and time.monotonic() - since < CUT_OFF and not self.released:
            time.sleep(POLL)
            with node.lock:
                if ((group := node.membership()) and group.can_be_let_go()) or node.search().target:
                    since = time.monotonic()
        if self.wish is Wish.STOP and not self.released:
            with contextlib.suppress(RingletError):  # The group was closed meanwhile.
                node.thread.run(self._stop_the_others)
        if not self.released:
            self.gave_up = True
            self._interrupt()

    async def _stop_the_others(self) -> None:
        async def stop(peer: str) -> None:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(PATIENCE):
                    with contextlib.closing(await self._node.connector.open(peer, queries.KIND, "")) as link:
                        await queries.ask(link, queries.Stop(), bool)

        await asyncio.gather(*map(stop, set(self._node.members()) & set(self._node.connected())))


class Shield:
    """Runs attempts on a thread where Ctrl-C cannot land, and turns that into a pull of the brake.

    A `KeyboardInterrupt` in an update, or in a collective, would leave no whole step to hand over.
    """

    def __init__(self, brake: Brake, abandon: Callable[[BaseException], None]) -> None:
        self._brake, self._abandon = brake, abandon
        self._jobs = queue.SimpleQueue[Callable[[], None] | None]()
        self._thread: threading.Thread | None = None

    def run(self, work: Callable[[], T]) -> T:
        if threading.current_thread() is not threading.main_thread():
            return work()
        self._thread = self._thread or start_thread("ringlet-pipeline", self._serve)
        results: list[T] = []
        errors: list[BaseException] = []
        bell, context = queue.SimpleQueue[None](), contextvars.copy_context()

        def job() -> None:
            try:
                results.append(context.run(work))
            except BaseException as error:
                errors.append(error)
            bell.put(None)

        self._jobs.put(job)
        while not (results or errors):
            try:
                with contextlib.suppress(queue.Empty):
                    bell.get(timeout=POLL)
            except BaseException as error:
                if not (isinstance(error, KeyboardInterrupt) and self._brake.press(Wish.LEAVE)):
                    self._abandon(error)
                    self.close()
                    raise
        if errors:
            raise errors.pop()
        return results[0]

    def close(self) -> bool:
        """Whether the thread has ended."""
        if self._thread:
            self._jobs.put(None)
            self._thread.join(PATIENCE)
        return not (self._thread and self._thread.is_alive())

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job
