"""Keeps a group's operations in call order, whether they block or return a future."""

import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from ringlet._group.deferred import DeferredFuture, DeferredResults
from ringlet._group.future import Future, wait_for
from ringlet._log import log
from ringlet._node.loop_thread import start_thread
from ringlet._node.member import Member


class Worker:
    """A thread, started when first needed, that runs jobs in order."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            if not self._closed:
                if self._thread is None:
                    self._thread = start_thread(self._name, self._work)
                self._jobs.put(job)
                return
        job()

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    @property
    def ident(self) -> int | None:
        return self._thread.ident if self._thread else None

    def close(self, timeout: float) -> bool:
        """Say whether the submitted jobs finished in time. Later ones run on their caller's thread."""
        with self._lock:
            self._closed = True
            self._jobs.put(None)
        if self._thread is None or self.is_current():
            return True
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except Exception:
                log.exception("a callback of a ringlet future failed")
            del job  # It holds the caller's arrays.


class Unqueued(Protocol):
    """Work that goes on beside the queue, and keeps itself alive until it is done."""

    def wait(self, timeout: float) -> bool: ...


class OperationQueue:
    """Runs jobs one at a time, in the order of the calls. Any thread may call it."""

    def __init__(self, members: Callable[[], tuple[Member, ...]], on_node_thread: Callable[[], bool]) -> None:
        self._members = members
        # Held by whichever thread is running a job.
        self.running = threading.RLock()
        # The futures that are not yet done. While there is none, a blocking call runs on its caller's thread.
        self.waiting: deque[Future[Any]] = deque()
        self._sends: weakref.WeakSet[Unqueued] = weakref.WeakSet()
        self._submitting = threading.RLock()
        self._operations, self._callbacks = Worker("ringlet-operations"), Worker("ringlet-callbacks")
        self.call_back = self._callbacks.submit
        # Unpacks messages. The two above may be waiting for one, and the node's thread must not wait.
        self.deliveries = Worker("ringlet-deliveries")
        self.deferred = DeferredResults(
            lambda: self.in_job() or self.deliveries.is_current() or on_node_thread()
        )

    def in_job(self, thread: int | None = None) -> bool:
        """Whether that thread, or else this one, runs the queued jobs. What they start need not be queued."""
        return self._operations.is_current() if thread is None else self._operations.ident == thread

    def must_wait(self) -> bool:
        """Whether a job of the calling thread would come after queued ones."""
        return bool(self.waiting) and not self.in_job()

    def submit(self, job: Callable[[], Any], *, tied: bool = False) -> Future[Any]:
        """A `tied` job returns a function, which gives the result and runs on a thread of the program."""
        future = self._new_future(tied)
        with self._submitting:
            try:
                self.waiting.append(future)
                self._operations.submit(lambda: self._run(job, future, tied))
            except BaseException as error:
                # Ctrl-C: the job may not be queued, and then a later call would wait for it for good.
                if future in self.waiting:
                    self.waiting.remove(future)
                    future.set_exception(error)
                raise
        return future

    def message_future(self, *, sending: bool, tied: bool) -> Future[Any]:
        """A future for a `send` or `recv`, which is not queued."""
        return Future(self._callbacks.submit) if sending else self._new_future(tied)

    def note_send(self, send: Unqueued) -> None:
        """`drain` is to wait for it."""
        with self._submitting:
            self._sends.add(send)

    def drain(self, timeout: float) -> bool:
        """Wait until the jobs and sends that were started are done, however they end, and say if they are."""
        deadline, futures = time.monotonic() + timeout, [*self.waiting.copy()] if self.must_wait() else []
        wait_for(futures, timeout)
        with self._submitting:
            sends = list(self._sends)
        sent = all(send.wait(deadline - time.monotonic()) for send in sends)
        return sent and all(future.done() for future in futures)

    def finish_jobs(self) -> None:
        while self.waiting:
            wait_for([*self.waiting.copy()])
        if self.deferred.pending:
            with self.running:  # The last job may have left `waiting`, and not yet completed its future.
                self.deferred.collect()

    def close(self, timeout: float) -> None:
        """Once operations fail at once, wait until none is in progress on any thread."""
        # Callbacks are the program's own code, and may take as long as they like. torch's run within jobs.
        if self._operations.close(timeout):
            with self.running:
                pass
        self.deliveries.close(timeout)
        self.deferred.collect()
        self._callbacks.close(0.2)

    def _new_future(self, tied: bool) -> Future[Any]:
        """Whoever waits for a later call may count on the earlier results, so that collects them too."""
        dispatch = self._callbacks.submit
        return self.deferred.new_future(dispatch) if tied or self.deferred.pending else Future(dispatch)

    def _run(self, job: Callable[[], Any], future: Future[Any], tied: bool) -> None:
        with self._submitting:
            if future not in self.waiting:
                return
        with self.running:
            try:
                result = job()
                future.members = self._members()
            except BaseException as error:
                self.waiting.remove(future)
                future.set_exception(error)
            else:
                self.waiting.remove(future)
                if tied and isinstance(future, DeferredFuture):
                    future.defer(result)
                else:
                    future.set_result(result)
