"""Moves a node's messages, on whichever thread can do so soonest.

The work is done in **turns**, under one lock. The mailbox's own thread answers for all of it. A thread that
waits for a request takes turns too, which spares it two thread switches. Meanwhile the mailbox's thread naps.

Ctrl-C can end a turn anywhere. The link that was being served is then dropped, and its message resumes as it
would after a reset.
"""

import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ringlet._errors import RingletError
from ringlet._group.mailbox.inbox import Inbox
from ringlet._group.mailbox.link import new_link
from ringlet._group.mailbox.matcher import Matcher
from ringlet._group.mailbox.outbox import Outbox
from ringlet._group.mailbox.protocol import MailboxRequest, Receive, Send
from ringlet._group.mailbox.waker import Waker
from ringlet._log import log
from ringlet._network.security.records import SNUG_PAYLOAD
from ringlet._network.transport.transport import Connection
from ringlet._node.loop_thread import POLL, start_thread
from ringlet._node.node import Node
from ringlet._wire import ConnectionKind

TICK = 0.1
# Naps double while callers stay busy, as each waking takes the GIL from them.
SHORTEST_NAP, LONGEST_NAP = 0.001, 0.004
CLOSED = "the group was closed before the message was through"

End = Inbox | Outbox
Slot = tuple[str, str]  # a box, and the member at the other end


class Mailbox:
    """Owns the links of `send` and `recv`, and from their first use a thread. Any thread may call it."""

    _thread_waker: Waker
    _caller_waker: Waker

    def __init__(self, node: Node) -> None:
        self._node = node
        # Never held while sleeping, nor while taking the node's.
        self._lock = threading.RLock()
        self._matcher = Matcher()
        self._sends: list[Send] = []
        self._numbers = itertools.count(1)
        self._inboxes: dict[Slot, Inbox] = {}
        self._outboxes: dict[Slot, Outbox] = {}
        self._in_turn = False
        self._serving: End | None = None
        # The request of the one caller that may sleep on the links.
        self._attended: MailboxRequest | None = None
        # Whether a caller has taken a turn since the last nap began, and whether the thread is past napping.
        self._visited = self._asleep = False
        self._chores: deque[Callable[[], object]] = deque()
        self._callbacks: list[tuple[MailboxRequest, Callable[[], object]]] = []
        self._starting = threading.RLock()
        self._thread: threading.Thread | None = None
        self._closed = False
        node.connector.serve(ConnectionKind.POINT_TO_POINT, self._accept)

    def post(self, request: Send | Receive, *, wait_follows: bool = False) -> None:
        """Start a request. If a `wait` is likely to follow at once, the work is left to that for a moment."""
        self._start()
        if isinstance(request, Send):
            self._sends.append(request)
        else:
            self._matcher.posted.append(request)
        if self._closed:
            self.cancel(request, RingletError(CLOSED))
        elif not wait_follows:
            self._summon()
        else:
            if isinstance(request, Send) and request.nbytes <= SNUG_PAYLOAD and not self._in_turn:
                self._turn([])
            self._relieve()

    def wait(self, request: MailboxRequest, timeout: float = math.inf) -> bool:
        """Say whether the request was done in time. It goes on if it was not, or if this is interrupted."""
        if request.done:
            return True
        if self._node.thread.forked:
            raise RingletError("a forked child cannot use its parent's group")
        if self._node.thread.is_current() or threading.current_thread() is self._thread:
            raise RingletError("a log handler cannot wait for the group: it is on the group's own thread")
        deadline, attending = time.monotonic() + timeout, False
        try:
            self._visited = True  # A thread that naps leaves the lock free.
            with self._lock:
                if self._in_turn:
                    raise RingletError("a signal handler cannot wait for a message inside a send or a recv")
                if self._attended is None:
                    self._attended, attending = request, True
            if attending:
                self._attend(request, deadline)
            else:
                self._follow(request, deadline)
        finally:
            if attending:
                self._attended = None
        return request.done

    def run(self, request: Send | Receive, check: Callable[[], None] = lambda: None) -> None:
        """Post a request and wait for it, calling `check` now and then. Any exception cancels it."""
        try:
            self.post(request, wait_follows=True)
            while not self.wait(request, POLL):
                check()
        except BaseException as error:
            self.cancel(request, error)
            raise

    def when_done(self, request: MailboxRequest, callback: Callable[[], object]) -> None:
        """Call back on the mailbox's thread, which must not be kept waiting."""
        self._callbacks.append((request, callback))
        if self._closed:
            self._call_back()
        elif request.done:
            self._thread_waker.wake()

    def cancel(self, request: MailboxRequest, error: BaseException) -> None:
        """End the request with this error, unless it is done. A message that was sent may still arrive."""
        self._visited = True
        with self._lock:
            if not request.done:
                request.error, request.done = error, True
        self._summon()

    def forget(self, gone: str) -> None:
        """Drop the connections to a member, or of a box. What has arrived can still be received."""
        if self._thread:
            self._assign(partial(self._forget, gone))

    def progress(self) -> list[object]:
        """A value that changes while messages are on their way out."""
        return [link.progress() for outbox in list(self._outboxes.values()) if (link := outbox.link)]

    def empty(self, box: str, keep: tuple[str, ...] = ()) -> None:
        """Drop the unclaimed messages, except those of the senders in `keep`."""
        self._visited = True
        with self._lock:
            self._matcher.empty(box, keep)
        self._summon()

    def close(self) -> None:
        """Once the node is closed. Requests that are not done fail."""
        with self._starting:
            self._closed = True
        if not self._thread:
            return
        self._thread_waker.wake()
        with self._lock:
            for request in (*self._sends, *self._matcher.posted):
                self.cancel(request, RingletError(CLOSED))
            self._do_chores()
            for end in self._ends():
                end.disconnect()
            interrupted = self._in_turn  # This is a signal handler, and the lock will stay held.
        self._caller_waker.wake()
        if not interrupted and self._thread is not threading.current_thread():
            self._thread.join()
        self._call_back()
        self._thread_waker.close()
        self._caller_waker.close()

    # On a thread that waits.

    def _attend(self, request: MailboxRequest, deadline: float) -> None:
        ready: list[End] = []
        while True:
            try:
                self._turn(ready)
            finally:
                self._visited = True
                self._relieve()
            if request.done or (left := deadline - time.monotonic()) <= 0:
                return
            ends, events = self._awaited()
            found = self._caller_waker.sleep(events, min(left, TICK), spin=True)
            ready = [ends[descriptor] for descriptor, _ in found if descriptor in ends]

    def _follow(self, request: MailboxRequest, deadline: float) -> None:
        bell = threading.Lock()
        bell.acquire()
        try:
            self._callbacks.append(entry := (request, bell.release))
            self._summon()
            while not request.done and (left := deadline - time.monotonic()) > 0:
                bell.acquire(timeout=min(left, POLL))
        finally:
            with contextlib.suppress(ValueError):
                self._callbacks.remove(entry)

    def _relieve(self) -> None:
        """Have the mailbox's thread nap, and not sleep on the links as they were."""
        if self._asleep:
            self._visited, self._asleep = True, False
            self._thread_waker.wake()

    # On any thread.

    def _turn(self, ready: list[End]) -> None:
        """Do all that needs no waiting."""
        with self._lock:
            try:
                self._in_turn = True
                if self._serving:
                    self._serving.disconnect()
                for end in ready:
                    self._serving = end
                    end.serve()
                self._serving = None
                if self._sends:
                    self._begin_sends()
                self._matcher.match()
                for end in self._inboxes.values():
                    if end.held:
                        self._serving = end
                        end.serve()
                        self._serving = None
                        self._matcher.match()
            finally:
                self._in_turn = False

    def _awaited(self) -> tuple[dict[int, End], dict[int, int]]:
        """The ends that wait, and the events that they wait for, by descriptor."""
        ends, events = {}, {}
        with self._lock:
            for end in self._ends():
                if (link := end.link) and (wanted := end.events(link)):
                    descriptor = link.sock.fileno()
                    ends[descriptor], events[descriptor] = end, link.expect(wanted)
        return ends, events

    def _ends(self) -> list[End]:
        return [*self._outboxes.values(), *self._inboxes.values()]

    def _begin_sends(self) -> None:
        for send in self._sends.copy():
            if not (outbox := self._outboxes.get((send.box, send.to))):
                outbox = self._outboxes[send.box, send.to] = Outbox(self._node, send.to)
            if send.done:
                if outbox.send is send:
                    outbox.end()
                send.check = None
                self._sends.remove(send)
            elif not outbox.send:
                self._serving = outbox
                outbox.begin(send, next(self._numbers))
                self._serving = None

    def _start(self) -> None:
        if self._thread is None:
            with self._starting:
                if self._thread is None and not self._closed:
                    self._thread_waker, self._caller_waker = Waker(), Waker()
                    self._thread = start_thread("ringlet-messages", self._serve)

    def _summon(self) -> None:
        """Have the mailbox's thread take a turn now."""
        if self._thread:
            self._visited = False
            self._thread_waker.wake()

    def _assign(self, chore: Callable[[], object]) -> None:
        """Have the mailbox's thread do this under the lock, for which the node's thread must not wait."""
        self._start()
        self._chores.append(chore)
        self._summon()

    # On the node's thread.

    async def _accept(self, connection: Connection) -> None:
        self._assign(partial(self._adopt, connection))

    async def _dial(self, slot: Slot, outbox: Outbox) -> None:
        outcome: Connection | OSError = ConnectionError("no connection was opened")
        try:
            outcome = await self._node.connector.open(slot[1], ConnectionKind.POINT_TO_POINT, slot[0])
        except OSError as error:
            outcome = error
        finally:
            self._assign(partial(self._dialled, outbox, outcome))

    # On the mailbox's thread.

    def _serve(self) -> None:
        ready: list[End] = []
        next_tick, nap = time.monotonic() + TICK, SHORTEST_NAP
        while not self._closed:
            try:
                if ticking := (now := time.monotonic()) >= next_tick:
                    next_tick = now + TICK
                    self._check()
                if (self._visited or self._in_turn) and not (ticking or self._chores):
                    self._visited, ready = False, []
                    self._call_back()
                    self._thread_waker.sleep({}, nap)
                    nap = min(2 * nap, LONGEST_NAP)
                else:
                    ready, nap = self._work(ready, next_tick), SHORTEST_NAP
            except Exception:
                log.exception("the thread that moves messages has met an error; please report this")
                ready = []
                time.sleep(TICK)

    def _work(self, ready: list[End], until: float) -> list[End]:
        """Take a turn, and sleep until there is more to do."""
        node = self._node
        with self._lock:
            self._asleep = True  # From here on, a request that this turn misses ends the sleep.
            self._do_chores()
            self._turn(ready)
            ends, events = self._awaited()
            for slot, outbox in self._outboxes.items():
                if outbox.wants_link():
                    outbox.dialling = True
                    node.thread.post(lambda *both: node.tasks.start(self._dial(*both)), slot, outbox)
        if (attended := self._attended) and attended.done:
            self._caller_waker.wake()
        self._call_back()
        found = self._thread_waker.sleep(events, max(until - time.monotonic(), 0))
        self._asleep = False
        return [ends[descriptor] for descriptor, _ in found if descriptor in ends]

    def _check(self) -> None:
        for request in (*self._sends, *self._matcher.posted):
            try:
                if (check := request.check) and not request.done:
                    check()
            except Exception as error:
                self.cancel(request, error)
        with self._lock:
            for outbox in self._outboxes.values():
                outbox.check()

    def _call_back(self) -> None:
        for entry in [entry for entry in self._callbacks.copy() if entry[0].done]:
            try:
                self._callbacks.remove(entry)
            except ValueError:  # A thread that is closing has taken it.
                continue
            entry[1]()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def _adopt(self, connection: Connection) -> None:
        slot = connection.key, connection.info.id
        if slot not in self._inboxes:
            self._inboxes[slot] = Inbox(self._matcher, *slot)
        self._inboxes[slot].connect(new_link(connection.session))

    def _dialled(self, outbox: Outbox, outcome: Connection | OSError) -> None:
        outbox.dialling = False
        if isinstance(outcome, OSError):
            outbox.broke(outcome)
        else:
            outbox.connect(new_link(outcome.session))

    def _forget(self, gone: str) -> None:
        for slot, outbox in list(self._outboxes.items()):
            if gone in slot and not (outbox.send or outbox.dialling):
                self._outboxes.pop(slot).disconnect()
        for slot, inbox in self._inboxes.items():
            if gone in slot:
                inbox.forget()
