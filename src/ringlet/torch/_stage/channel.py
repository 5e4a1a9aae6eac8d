"""Tensors between the members of one attempt."""

import hashlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from ringlet._errors import PeerLost, RingletError
from ringlet._group.mailbox import Mailbox, Receive, Send
from ringlet._node.loop_thread import POLL
from ringlet._pipeline.host import BOX
from ringlet._pipeline.running.attempts import Attempt
from ringlet.torch._stage import devices, encoding

# Messages that may be on their way before `send` waits.
WINDOW = 32
# The label of the message by which a member that is out of memory ends the others' waits.
_ALARM = ("alarm",)


class Channel:
    """A message's tag names its attempt, so none of a failed attempt can pass for one of the next.

    A wait ends with `MemberLost` as soon as any member is gone, whoever was being waited for.
    """

    def __init__(self, attempt: Attempt, mailbox: Mailbox, form: str | None = None) -> None:
        """Tensors travel in `form`, which is one of `encoding`'s, or else as they are."""
        self._attempt, self._mailbox, self._form, self.check = attempt, mailbox, form, attempt.check
        # It waits for each copy from the device, and encodes it, while the training thread computes.
        self._sender = ThreadPoolExecutor(1, "ringlet-send")
        self._sending: deque[Future[Send]] = deque()
        self._expected: dict[int, Receive] = {}

    def __enter__(self) -> "Channel":
        if len(self._attempt.members) > 1:
            alarm = self._expected[self._tag(_ALARM)] = Receive(BOX, self._tag(_ALARM), None)
            self._mailbox.post(alarm)
            self._attempt.called_off = lambda: alarm.message is not None
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        try:
            if error is None:
                self.flush()
            elif isinstance(error, MemoryError):
                for member in set(self._attempt.members) - {self._attempt.me}:
                    self._mailbox.post(Send(BOX, self._tag(_ALARM), member, 0, "", [], 0))
        finally:
            self._sender.shutdown(cancel_futures=True)
            sent = [each.result() for each in self._sending if not (each.cancelled() or each.exception())]
            for request in (*sent, *self._expected.values()):
                self._mailbox.cancel(request, RingletError("the attempt is over"))

    def send(self, tensor: Tensor, to: str, *label: object) -> None:
        """Does not wait. `tensor` must be left alone until `flush`."""
        self._attempt.check()
        self.flush(WINDOW - 1)
        copied, requires_grad = devices.to_host(tensor), tensor.requires_grad

        def post() -> Send:
            text, content = encoding.encode(copied(), self._form, requires_grad)
            request = Send(BOX, self._tag(label), to, 0, text, [content], len(content))
            self._mailbox.post(request)
            return request

        self._sending.append(self._sender.submit(post))

    def expect(self, sender: str, *label: object) -> None:
        """Let a message arrive, however large it is, before `receive` needs it."""
        if (tag := self._tag(label)) not in self._expected:
            self._expected[tag] = Receive(BOX, tag, sender)
            self._mailbox.post(self._expected[tag])

    def receive(self, sender: str, *label: object) -> tuple[Tensor, bool]:
        """On the CPU, and with whether the sender's tensor requires a gradient."""
        node, waiting = self._attempt.node, self._attempt.while_awaiting(sender)
        self._attempt.check()
        self.expect(sender, *label)
        while not self._mailbox.wait(self._expected[self._tag(label)], POLL):
            waiting()
            self.flush(WINDOW)
        message = self._expected.pop(self._tag(label)).outcome()
        return encoding.decode(message.header.text, message.content, node.name(sender))

    def flush(self, allowed: int = 0) -> None:
        """Wait until at most `allowed` messages have yet to arrive."""
        sending = self._sending
        while sending and (len(sending) > allowed or (sending[0].done() and sending[0].result().done)):
            request = sending[0].result()
            check = self._attempt.while_awaiting(request.to)
            while not self._mailbox.wait(request, POLL):
                check()
            sending.popleft()
            if request.error:
                self._attempt.check()
                raise PeerLost(f"{self._attempt.node.name(request.to)} takes no data: {request.error}")

    def _tag(self, label: tuple[object, ...]) -> int:
        digest = hashlib.blake2b(repr((self._attempt.tag, label)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)
