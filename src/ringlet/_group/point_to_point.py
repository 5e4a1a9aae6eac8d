"""One `send` or `recv`, from the caller's arrays to the mailbox and back."""

import numbers
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ringlet._arrays import flatten
from ringlet._collectives.calls import describe, specs_of
from ringlet._collectives.leaves import scatter
from ringlet._errors import MismatchError, PeerLost, RingletError
from ringlet._group import failures
from ringlet._group.deferred import DeferredFuture
from ringlet._group.dispatcher import Dispatcher
from ringlet._group.future import Future
from ringlet._group.mailbox import Receive, Send
from ringlet._group.stall_detector import ASK_EVERYONE_AFTER, REPORT_AFTER, REPORT_EVERY
from ringlet._log import log
from ringlet._membership.view import SUBGROUP
from ringlet._numbers import plain
from ringlet._text import printable

# A peer's last acknowledgement travels apart from the news that it has gone, and may come second.
GRACE = 0.3


class Transfer:
    """`kind` is "send" or "recv". Call `run`, `start` or `post`, once.

    With `direct`, a contiguous array is written while its message arrives, and so even by a call that fails.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        kind: str,
        x: object,
        rank: int | None,
        tag: int,
        *,
        direct: bool = False,
    ) -> None:
        self._runner = runner = dispatcher.runner(kind)
        self._node, self._mailbox, self._queue = dispatcher.node, dispatcher.engine.mailbox, dispatcher.queue
        rank, tag = plain(rank), plain(tag)
        self._kind = kind
        # The other end. For a `recv` from anyone, it is known once the message is unpacked.
        self.peer: str | None = None
        if runner.stopped:
            raise failures.stopped(kind, runner.stopped)
        if rank is not None or kind == "send":
            role, members = "dst" if kind == "send" else "src", runner.members
            if type(rank) is not int and (isinstance(rank, bool) or not isinstance(rank, numbers.Integral)):
                raise TypeError(f"{role} must be a rank, not {printable(repr(rank))}")
            if not 0 <= int(rank) < len(members) or members[rank] == self._node.id:
                last = len(members) - 1
                raise ValueError(f"{role} must be another member's rank, from 0 to {last}, not {rank}")
            self.peer = members[rank]
        if isinstance(tag, bool) or not isinstance(tag, int) or not -(2**63) <= tag < 2**63:
            raise TypeError(f"tag must be a 64-bit integer, not {printable(repr(tag))}")
        self._tree = tree = flatten(x, write=kind == "recv")
        self._call = call = describe("arrays", tree.layout, specs_of(tree.sources))
        box = runner.membership.view.group.partition(SUBGROUP)[2]
        self._request: Send | Receive
        if kind == "send":
            assert self.peer is not None
            text = call.text.removeprefix("arrays")
            self._request = Send(box, tag, self.peer, call.signature, text, tree.sources, call.nbytes)
        else:
            into = tree.targets[0].reshape(-1).view(np.uint8) if direct else None
            self._request = Receive(box, tag, self.peer, into, call.signature)
        self._future: Future[Any] | None = None
        self._started = time.monotonic()
        self._next_report = REPORT_AFTER
        self._failing_since: float | None = None

    @property
    def done(self) -> bool:
        return self._request.done

    def run(self) -> Any:
        self._request.check = self._check
        try:
            self._mailbox.run(self._request)
        except BaseException:
            self._tree.release()
            raise
        self.unpack()
        return self._tree.finish()

    def start(self) -> Future[Any]:
        tied, sending = self._tree.tied, self._kind == "send"
        future = self._future = self._queue.message_future(sending=sending, tied=tied)

        def deliver() -> None:
            try:
                self.unpack()
                result = None if sending or tied else self._tree.finish()
            except Exception as error:
                future.set_exception(error)
                return
            future.members = (self._node.member(self.peer or ""),)
            if tied and isinstance(future, DeferredFuture):
                future.defer(self._tree.finish)
            else:
                future.set_result(result)

        self.post(wait_follows=False)
        self.when_done(deliver if sending else lambda: self._queue.deliveries.submit(deliver))
        return future

    def post(self, *, wait_follows: bool) -> None:
        """For a caller that will `unpack` once it is done."""
        self._request.check = self._check
        self._mailbox.post(self._request, wait_follows=wait_follows)
        if self._kind == "send":
            self._queue.note_send(self)

    def wait(self, timeout: float) -> bool:
        return self._mailbox.wait(self._request, timeout)

    def when_done(self, callback: Callable[[], object]) -> None:
        self._mailbox.when_done(self._request, callback)

    def unpack(self) -> None:
        """Once it is done: raise its error, or fill the host arrays of a `recv`."""
        request, call, node = self._request, self._call, self._node
        if isinstance(request, Send) or request.error:
            self._tree.release()
            if isinstance(request.error, OSError):
                raise PeerLost(f"send to {node.name(self.peer or '')}: {request.error}")
            if request.error:
                raise request.error
            return
        message = request.outcome()
        request.message, self.peer = None, message.sender
        if (message.header.signature, message.header.nbytes) != (call.signature, call.nbytes):
            self._tree.release()
            raise MismatchError(
                f"recv: {node.name(message.sender)} sent {printable(message.header.text, 500)}, "
                f"and this process expected {call.text.removeprefix('arrays')}. The message is dropped."
            )
        if message.content is not request.into:
            scatter(message.content.data, self._tree.targets)

    def _check(self) -> None:
        """On the mailbox's thread, while the message is not through."""
        node, now = self._node, time.monotonic()
        with node.lock:
            error, peers = self._failure(), self._peers()
        self._failing_since = (self._failing_since or now) if error else None
        if error and now - (self._failing_since or now) >= GRACE:
            raise error
        if (waited := now - self._started) >= ASK_EVERYONE_AFTER:
            node.probe(peers)
        if waited >= self._next_report:
            self._next_report = max(self._next_report + REPORT_EVERY, waited)
            log.warning("%s has waited %.0f s for %s", self._kind, waited, node.names(peers) or "a newcomer")

    def _peers(self) -> list[str]:
        """Those who could still be the other end."""
        membership = self._runner.membership
        return [m for m in membership.others if m not in membership.leavers and self.peer in (None, m)]

    def _failure(self) -> RingletError | None:
        kind, membership = self._kind, self._runner.membership
        if self._runner.stopped:
            return failures.stopped(kind, self._runner.stopped)
        if membership.ended:
            return failures.ended(kind, membership.ended)
        if self._peers():
            return None
        if self.peer:
            return PeerLost(f"{kind}: {self._node.name(self.peer)} is no longer in the group.")
        # A program that is not blocked here can still reach a step's end, and admit a newcomer that sends.
        if membership.terms.elastic and self._future and not self._future._awaited:
            return None
        return PeerLost(f"{kind}: no other member is left in the group.")
