"""What a backend reports about its peers, kept so that a slow reader holds nothing up."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from ringlet._log import log

MAX_EVENTS = 1024

Kind = Literal["discovered", "connected", "disconnected", "expired", "message"]


@dataclass(frozen=True)
class PeerEvent:
    kind: Kind
    #: The peer's id, and the id of its process. A peer counts as discovered once it has proved them.
    peer_id: str
    member_id: str
    #: Its host name.
    name: str
    #: What it passed to `send_message`.
    data: bytes = b""


class EventLog:
    """The latest events. Any thread may add to it, and readers on any event loop follow it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._events: deque[PeerEvent] = deque(maxlen=MAX_EVENTS)
        self._count = 0
        self._closed = False
        self._readers: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}

    def add(self, event: PeerEvent) -> None:
        with self._lock:
            self._events.append(event)
            self._count += 1
            self._wake()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._wake()

    async def follow(self) -> AsyncIterator[PeerEvent]:
        position = 0
        while True:
            news = asyncio.Event()
            with self._lock:
                unread = self._count - position
                events = list(self._events)[-unread:] if unread else []
                position = self._count
                if not events and self._closed:
                    return
                if not events:
                    self._readers[news] = asyncio.get_running_loop()
            if unread > len(events):
                log.warning("a slow reader of events() has missed %d of them", unread - len(events))
            for event in events:
                yield event
            if not events:
                try:
                    await news.wait()
                finally:
                    with self._lock:
                        self._readers.pop(news, None)

    def _wake(self) -> None:
        while self._readers:
            news, loop = self._readers.popitem()
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                loop.call_soon_threadsafe(news.set)
