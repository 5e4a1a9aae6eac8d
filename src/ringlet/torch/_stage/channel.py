"""Tensors between the members of one attempt."""

import hashlib
from collections import deque

import msgspec
import numpy as np
import torch
from torch import Tensor

from ringlet._errors import MismatchError, PeerLost, RingletError
from ringlet._group.mailbox import Mailbox, Receive, Send
from ringlet._node.loop_thread import POLL
from ringlet._pipeline.host import BOX
from ringlet._pipeline.running.attempts import Attempt
from ringlet.torch._stage.model import bytes_of

# Messages that may be on their way before `send` waits.
WINDOW = 32
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Channel:
    """A message's tag names its attempt, so none of a failed attempt can pass for one of the next.

    A wait ends with `MemberLost` as soon as any member is gone, whoever was being waited for.
    """

    def __init__(self, attempt: Attempt, mailbox: Mailbox) -> None:
        self._attempt, self._mailbox, self.check = attempt, mailbox, attempt.check
        self._sending: deque[Send] = deque()

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        try:
            if error is None:
                self.flush()
        finally:
            for request in self._sending:
                self._mailbox.cancel(request, RingletError("the attempt is over"))

    def send(self, tensor: Tensor, to: str, *label: object) -> None:
        """Does not wait. `tensor` must be left alone until `flush`."""
        self._attempt.check()
        self.flush(WINDOW - 1)
        content, tag = bytes_of(tensor), self._tag(label)
        text = msgspec.json.encode([str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad]).decode()
        request = Send(BOX, tag, to, 0, text, [np.frombuffer(content, np.uint8)], len(content))
        self._sending.append(request)
        self._mailbox.post(request)

    def receive(self, sender: str, *label: object) -> tuple[Tensor, bool]:
        """On the CPU, and with whether the sender's tensor requires a gradient."""
        node, waiting = self._attempt.node, self._attempt.while_awaiting(sender)

        def check() -> None:
            waiting()
            self.flush(WINDOW)

        self._attempt.check()
        self._mailbox.run(request := Receive(BOX, self._tag(label), sender), check)
        message = request.outcome()
        try:
            dtype, shape, requires_grad = msgspec.json.decode(
                message.header.text, type=tuple[str, list[int], bool]
            )
            return torch.from_numpy(message.content).view(_DTYPES[dtype]).view(shape), requires_grad
        except (msgspec.DecodeError, KeyError, RuntimeError):
            raise MismatchError(f"{node.name(sender)} sent a tensor that cannot be read here.") from None

    def flush(self, allowed: int = 0) -> None:
        """Wait until at most `allowed` messages have yet to arrive."""
        while self._sending and (len(self._sending) > allowed or self._sending[0].done):
            request = self._sending[0]
            check = self._attempt.while_awaiting(request.to)
            while not self._mailbox.wait(request, POLL):
                check()
            self._sending.popleft()
            if request.error:
                self._attempt.check()
                raise PeerLost(f"{self._attempt.node.name(request.to)} takes no data: {request.error}")

    def _tag(self, label: tuple[object, ...]) -> int:
        digest = hashlib.blake2b(repr((self._attempt.tag, label)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)
