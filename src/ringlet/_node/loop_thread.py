"""A private event loop on a thread of its own, so that the host program's loop is left alone."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ringlet._errors import RingletError
from ringlet._log import log
from ringlet._network.sockets import new_loop

# How often a waiting thread looks at whether it should give up.
POLL = 0.05

T = TypeVar("T")
# How long a thread whose start was cut short is given to appear, if it was started at all.
PATIENCE = 0.2


class LoopThread:
    def __init__(self) -> None:
        self.loop = new_loop()
        self.loop.set_exception_handler(self._report)
        self.forked = False
        try:
            self._thread = start_thread("ringlet-node", self.loop.run_forever)
        except BaseException:
            self.loop.close()
            raise

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def post(self, callback: Callable[..., object], *arguments: object) -> None:
        """Call back on the loop. Does nothing once it is closed."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback, *arguments)

    def run(self, work: Callable[[], Coroutine[Any, Any, T]], check: Callable[[], None] = lambda: None) -> T:
        """Wait for `work`, calling `check` now and then. If that raises, `work` is ended first."""
        if self.is_current():
            raise RingletError("a log handler cannot wait for the group: it is on the group's own thread")
        # Not an `Event`, whose lock Ctrl-C can leave held. That would block the loop for good.
        bell, finished = threading.Lock(), False
        bell.acquire()
        tasks: list[asyncio.Task[T]] = []

        def finish(task: object = None) -> None:
            nonlocal finished
            finished = True
            bell.release()

        def start() -> None:
            tasks.append(self.loop.create_task(work()))
            tasks[0].add_done_callback(finish)

        def cancel() -> None:
            if not tasks:
                finish()
            elif not tasks[0].cancel() and not tasks[0].cancelled():
                tasks[0].exception()  # Nobody is left to want it.

        try:
            self.post(start)
            while not bell.acquire(timeout=POLL):
                check()
                if not self._thread.is_alive():
                    raise RingletError("the group was closed")
        except BaseException:
            self.post(cancel)
            while self._thread.is_alive() and not finished:
                bell.acquire(timeout=POLL)
            raise
        if tasks[0].cancelled():
            raise RingletError("the group was closed")
        return tasks[0].result()

    def close(self, last_work: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """Run `last_work`, cancel whatever else is left, and end the thread."""

        async def finish() -> None:
            try:
                if last_work:
                    await last_work()
            finally:
                if others := asyncio.all_tasks() - {asyncio.current_task()}:
                    for task in others:
                        task.cancel()
                    await asyncio.wait(others, timeout=1)
                self.loop.stop()

        self.post(lambda: self.loop.create_task(finish()))
        self._thread.join()
        self.loop.close()

    def _report(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not self.forked:  # A child has the parent's tasks, and no thread to finish them.
            log.error("%s; please report this", context["message"], exc_info=context.get("exception"))


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. If Ctrl-C or an error stops this, `target` never runs and no thread is left."""
    gate, wanted = threading.Lock(), False

    def run() -> None:
        with gate:
            pass
        if wanted:
            target()

    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        with gate:
            thread.start()
            wanted = True
    except BaseException:
        wanted = False
        # `join` refuses a thread that is started and has yet to say so.
        deadline = time.monotonic() + PATIENCE
        while thread in threading.enumerate() and time.monotonic() < deadline:
            time.sleep(0.001)
        raise
    return thread
