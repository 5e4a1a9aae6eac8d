"""What torch waits on: the outcome of one call."""

import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from ringlet import _errors
from ringlet._arrays import is_tied_to_thread
from ringlet._group.failures import AFTER_LOSS
from ringlet.torch._backend import spans, timeouts
from ringlet.torch._backend.untraced import untraced

# A group of torch.distributed is fixed, so `join(elastic=True)` is of no use to its programs.
_AFTER_LOSS = "Restart the job on every machine, as `ringlet run --restart` does by itself."


# Programs written for Gloo catch RuntimeError, and those that know ringlet catch its errors.
class BackendError(_errors.RingletError, dist.DistBackendError):
    pass


class PeerLost(BackendError, _errors.PeerLost):
    pass


class MismatchError(BackendError, _errors.MismatchError):
    pass


class JoinTimeout(BackendError, _errors.JoinTimeout):
    pass


_TWINS: dict[type[BaseException], type[BackendError]] = {
    _errors.PeerLost: PeerLost,
    _errors.MismatchError: MismatchError,
    _errors.JoinTimeout: JoinTimeout,
}


def for_torch(error: BaseException) -> BaseException:
    if isinstance(error, BackendError) or not isinstance(error, _errors.RingletError):
        return error
    return _TWINS.get(type(error), BackendError)(str(error).replace(AFTER_LOSS, _AFTER_LOSS))


@untraced
class Work(dist.Work):
    """A `wait` that runs out of time raises, and the call goes on."""

    def __init__(self, kind: str, outputs: list[torch.Tensor], limit: float | None = None) -> None:
        """`limit` is for a `wait` that names no timeout."""
        super().__init__()
        self._span = spans.begin(kind)
        self.sender: int | None = None
        # Whether only the program's threads may write the outputs, and what is then left for `wait` to do.
        self.tied = any(map(is_tied_to_thread, outputs))
        self.delivery: Callable[[], None] | None = None
        self._kind, self._outputs, self._limit = kind, outputs, limit
        self._error: BaseException | None = None
        # The lock is held until it is done. An `Event` would cost as much as a small call's own work.
        self._done, self._pending = False, threading.Lock()
        self._pending.acquire()
        self._lock = threading.RLock()
        self._trigger: torch.futures.Future[None] | None = None
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    def complete(self, error: BaseException | None = None) -> None:
        """Runs the future's callbacks on this thread."""
        if self._span is not None:
            spans.end(self._span)
        with self._lock:
            self._error = error and for_torch(error)
            self._done = True
            self._pending.release()
            trigger = self._trigger
        if trigger is not None:
            trigger.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done:
            if (limit := timeouts.limit_of_wait(timeout)) is None:
                limit = self._limit
            if not self._await(math.inf if limit is None else limit) and limit is not None:
                words = f"Operation timed out! {timeouts.as_gloo_says(limit)}"
                raise BackendError(f"{self._describe()}: timed out after {limit:g} s ({words}).")
        if self._error is not None:
            raise self._error
        if self.tied:
            with self._lock:
                if delivery := self.delivery:
                    self.delivery = None
                    delivery()
        return True

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        with self._lock:
            if self._future is None:
                # `set_exception` stores the error as a value, on which DDP crashes. An error that is raised
                # in a callback is the only kind that torch's C++ sees.
                self._trigger = torch.futures.Future()
                self._future = self._trigger.then(lambda _: self.result())
                if self._done:
                    self._trigger.set_result(None)
            return self._future

    def is_completed(self) -> bool:
        self._look()
        return self._done and (self._error is not None or self.wait())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        self._look()
        return self._error

    def synchronize(self) -> None:
        """Results are on their device before a call counts as done."""

    def source_rank(self) -> int:
        self._look()
        if self.sender is None:
            raise ValueError(f"{self._describe()} has no source rank: only a finished recv has")
        return self.sender

    _source_rank = source_rank

    def _look(self) -> None:
        """For a call that no other thread completes: do so now, if it has ended."""

    def _describe(self) -> str:
        return self._kind

    def _await(self, limit: float) -> bool:
        """Say whether it was done in time. Ctrl-C may leave the lock held, so no wait rests on that alone."""
        deadline = time.monotonic() + limit
        while not self._done and (left := deadline - time.monotonic()) > 0:
            if self._pending.acquire(timeout=min(left, 1.0)):
                self._pending.release()
        return self._done
