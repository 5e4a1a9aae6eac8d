"""Background work on a node's event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from ringlet._log import log

RESTART_AFTER = 1.0

T = TypeVar("T")


class Tasks:
    """Keeps tasks alive, reports those that crash, and ends them all at close. For one event loop."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()
        self._closed = False

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        if self._closed:
            task.cancel()
        return task

    def keep_running(self, work: Callable[[], Coroutine[Any, Any, None]], what: str) -> asyncio.Task[None]:
        """Start `work()`, and again whenever it raises. `what` names it in the log, once for each error."""

        async def run() -> None:
            reported = set()
            while True:
                try:
                    return await work()
                except Exception as error:
                    kind = type(error), getattr(error, "errno", None)
                    level = logging.DEBUG if kind in reported else logging.WARNING
                    reported.add(kind)
                    # The system's errors are to be expected. Any other is a bug, and gets its traceback.
                    bug = None if isinstance(error, OSError) else error
                    log.log(level, "%s failed, and is started again: %r", what, error, exc_info=bug)
                await asyncio.sleep(RESTART_AFTER)

        return self.start(run())

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task of ringlet failed; please report this", exc_info=error)

    async def close(self) -> None:
        # A task that is cancelled before its first step never gets to close the socket that it was given.
        await asyncio.sleep(0)
        self._closed = True
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


def in_thread(work: Callable[[], T], name: str = "ringlet-waiter", *, daemon: bool = True) -> Future[T]:
    """Not the loop's executor: that may be the host program's, and its threads are waited for at exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=daemon).start()
    return future
