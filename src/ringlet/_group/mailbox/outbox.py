"""The sending end of the messages to one box of one member."""

import select
import time

import msgspec

from ringlet._group.mailbox.link import Link
from ringlet._group.mailbox.protocol import Header, Receipt, Send, Verb
from ringlet._network.routes import Route
from ringlet._network.security.records import BadRecord, decode
from ringlet._node.node import Node

RETRY_AFTER = 0.1
# How long a link may stand still once the control link has had to be replaced. A new one is then quicker than
# TCP's next resend.
SUSPECT_AFTER = 1.0


class Outbox:
    """Has one message on its way at a time, and outlives its links. It needs the mailbox's lock."""

    def __init__(self, node: Node, to: str) -> None:
        self._node, self._to = node, to
        self.link: Link | None = None
        self.dialling = False
        self.send: Send | None = None
        self._number = 0
        # Whether the header has gone out on any link, and how far this link has got with the content.
        self._announced = False
        self._position: int | None = None
        # How much the receiver had, and since when it has got no further.
        self._received = 0
        self._failing_since: float | None = None
        self._retry_at = self._moved_at = 0.0
        self._progress: object = None
        # The preferred route and the control link, when the link opened.
        self._preferred: Route | None = None
        self._control: object = None

    def events(self, link: Link) -> int:
        if not (send := self.send):
            return 0
        writing = link.unsent or (self._position is not None and self._position < send.nbytes)
        return select.POLLIN | select.POLLOUT if writing else select.POLLIN

    def begin(self, send: Send, number: int) -> None:
        if (peer := self._node.mesh.peer(self._to)) and peer.preferred != self._preferred:
            self._preferred = peer.preferred
            self.disconnect()
        self._number, self._announced, self._received = number, False, 0
        self._failing_since = self._progress = None
        self.send = send
        self._announce()

    def end(self) -> None:
        """Let go of the message, which is done."""
        if self.send and self.send.error:
            self.disconnect()
        self.send = None

    def wants_link(self) -> bool:
        return bool(self.send and not (self.link or self.dialling)) and time.monotonic() >= self._retry_at

    def connect(self, link: Link) -> None:
        peer = self._node.mesh.peer(self._to)
        self.link, self._progress, self._control = link, None, peer.link if peer else None
        self._announce()

    def disconnect(self) -> None:
        link, self.link = self.link, None
        if link:
            link.close()

    def broke(self, error: OSError) -> None:
        self.disconnect()
        now = time.monotonic()
        self._retry_at, self._failing_since = now + RETRY_AFTER, self._failing_since or now
        stalled = now - self._failing_since > self._node.settings.stall_timeout
        if stalled and (send := self.send) and not send.done:
            send.error, send.done = error, True

    def serve(self) -> None:
        """Do what can be done without waiting."""
        send, link = self.send, self.link
        if not (send and link) or send.done:
            return
        try:
            while (note := link.read_note()) is not None:
                receipt = decode(note, Receipt)
                if receipt.verb is Verb.DONE:
                    send.done = True
                    return
                self._note(receipt, send)
            if self._position is None:
                link.write()
            else:
                self._position = link.write(None, send.content, self._position)
        except OSError as error:
            self.broke(error)

    def check(self) -> None:
        """Give up a link on which nothing moves. A slow one takes long to empty the kernel's buffer."""
        if not (self.send and self.link):
            return
        now, progress = time.monotonic(), self.link.progress()
        if progress != self._progress:
            self._progress, self._moved_at = progress, now
        peer = self._node.mesh.peer(self._to)
        suspect = peer is not None and peer.link not in (None, self._control)
        patience = SUSPECT_AFTER if suspect else max(self._node.settings.silence_timeout, 2.0)
        if now - self._moved_at > patience:
            self.broke(TimeoutError(f"nothing has moved for {patience:g} s"))

    def _announce(self) -> None:
        send, link, resumes = self.send, self.link, self._announced
        if not (send and link) or send.done:
            return
        header = Header(self._number, send.tag, send.signature, send.text, send.nbytes, resumes)
        self._announced, self._position = True, None
        try:
            sealed = link.write(msgspec.msgpack.encode(header), () if resumes else send.content)
            self._position = None if resumes else sealed
        except OSError as error:
            self.broke(error)

    def _note(self, receipt: Receipt, send: Send) -> None:
        if receipt.verb is Verb.SEND:
            if self._position is not None or receipt.received > send.nbytes:
                raise BadRecord("the receiver asks for bytes that are not due")
            self._position = receipt.received
        if receipt.verb is Verb.WAIT or receipt.received > self._received:
            self._received, self._failing_since = receipt.received, None
