"""`send` and `recv`. They are not queued, so neither holds up a collective or the other."""

import threading

import numpy as np
import torch

from ringlet._errors import RingletError
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._group.point_to_point import Transfer
from ringlet.torch._backend.hosted import Hosted
from ringlet.torch._backend.untraced import untraced
from ringlet.torch._backend.work import Work, for_torch


@untraced
class MessageWork(Work):
    """`kind` is "send" or "recv". The two ends must agree in dtype and number of elements.

    torch's blocking calls are a start and a `wait`, so `wait` moves the message, on its own thread.
    A message goes straight into a contiguous tensor, as it does with Gloo.
    """

    def __init__(
        self, group: Collectives, kind: str, tensor: torch.Tensor, peer: int | None, tag: int, limit: float
    ) -> None:
        self._group, self._peer, self._sending = group, peer, kind == "send"
        self._hosted = hosted = Hosted(kind, [tensor], []) if self._sending else Hosted(kind, [], [tensor])
        (self._array,) = (array,) = hosted.sources or hosted.targets
        self._in_place = self._sending or array.flags.c_contiguous
        self._flat = array.reshape(-1) if self._in_place else np.empty(array.size, array.dtype)
        try:
            self._transfer = Transfer(
                dispatcher_of(group), kind, self._flat, peer, tag, direct=not self._sending
            )
        except Exception as error:
            hosted.release()
            raise for_torch(error) from None
        self._transfer.post(wait_follows=True)
        super().__init__(kind, [tensor], limit)
        self._settling = threading.Lock()
        if hosted.staged or not self._in_place or self._span is not None:
            self._settle_when_done()

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        self._settle_when_done()
        return super().get_future()

    def _describe(self) -> str:
        peer = self._peer
        other = "any rank" if peer is None else f"rank {peer} ({self._group.members[peer].name})"
        return f"send to {other}" if self._sending else f"recv from {other}"

    def _await(self, limit: float) -> bool:
        try:
            if not self._transfer.wait(limit):
                return False
        except RingletError as error:
            raise for_torch(error) from None
        self._settle()
        return self._done or super()._await(limit)  # Another thread may be settling it.

    def _look(self) -> None:
        if self._transfer.done:
            self._settle()

    def _settle_when_done(self) -> None:
        """For what must happen whether or not the program waits."""
        self._transfer.when_done(lambda: dispatcher_of(self._group).queue.call_back(self._settle))

    def _settle(self) -> None:
        """The first thread to call this does it."""
        if not self._settling.acquire(blocking=False):
            return
        failure: BaseException | None = None
        try:
            self._transfer.unpack()
            if not self._sending:
                self._deliver()
        except BaseException as error:
            failure = error
            if not isinstance(error, Exception):
                raise
        finally:
            if not self.delivery:
                self._hosted.release()
            self.complete(failure)

    def _deliver(self) -> None:
        if not self._in_place:
            self._array[...] = self._flat.reshape(self._array.shape)
        self.sender = dispatcher_of(self._group).runner("recv").members.index(self._transfer.peer)
        if self.tied:
            self.delivery = self._hosted.finish
        else:
            self._hosted.finish()
