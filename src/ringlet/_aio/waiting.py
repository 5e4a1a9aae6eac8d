"""Awaiting work that runs on another thread."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Not the loop's executor: that is the host program's, and this work may wait for minutes."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ringlet-waiter", daemon=True).start()
    return future


async def finished(future: concurrent.futures.Future[T], on_cancel: Callable[[BaseException], None]) -> T:
    """If the caller is cancelled, `on_cancel` must end the work. The cancellation goes on after that."""
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError as cancellation:
        if not future.done():
            on_cancel(cancellation)
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError, Exception):
                await asyncio.wrap_future(future)
        raise
