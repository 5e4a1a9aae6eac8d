"""The outcome of a call that does not block."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from ringlet._node.member import Member

T = TypeVar("T")


class _Waited(threading.local):
    """How long each thread has spent in operations and waiting for futures. The rest is its own work."""

    seconds = 0.0


waited = _Waited()


class Future(concurrent.futures.Future[T]):
    """The outcome of a non-blocking operation. It can be awaited too, and cannot be cancelled.

    Callbacks run in order on a thread of their own, so they may start operations and wait for them.
    """

    #: Once it has succeeded: the members that contributed.
    members: tuple[Member, ...] = ()

    def __init__(self, dispatch: Callable[[Callable[[], object]], None]) -> None:
        super().__init__()
        self._dispatch, self._awaited = dispatch, False
        self.set_running_or_notify_cancel()
        # Held until it is done. Ctrl-C cannot leave a bare lock held, as it can those of the base class.
        self._pending = pending = threading.Lock()
        pending.acquire()
        super().add_done_callback(lambda future: pending.release())

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda future: self._dispatch(lambda: fn(future)))

    def result(self, timeout: float | None = None) -> T:
        self._awaited |= timeout is None
        wait_for([self], timeout)
        return super().result(0)

    def __await__(self) -> Generator[Any, None, T]:
        self._awaited = True
        return asyncio.wrap_future(self).__await__()


def wait_for(futures: list[Future[Any]], timeout: float | None = None) -> None:
    started = time.perf_counter()
    if timeout is None:
        for future in futures:
            with future._pending:
                pass
    else:
        concurrent.futures.wait(futures, timeout)
    waited.seconds += time.perf_counter() - started
