"""The receiving end of one sender's messages to one box."""

import select
import time

import msgspec
import numpy as np

from ringlet._group.mailbox.link import Link
from ringlet._group.mailbox.matcher import Matcher
from ringlet._group.mailbox.protocol import Header, Message, Receipt, Receive, Verb
from ringlet._log import log
from ringlet._network.security.records import BadRecord, decode

REMIND_EVERY = 0.5
_DONE, _WAIT = (msgspec.msgpack.encode(Receipt(verb)) for verb in (Verb.DONE, Verb.WAIT))


class Inbox:
    """Outlives its links, and so knows what each has left undone. It needs the mailbox's lock."""

    def __init__(self, matcher: Matcher, box: str, sender: str) -> None:
        self._matcher, self._box, self._sender = matcher, box, sender
        self.link: Link | None = None
        # A header for whose message there is no room. The link is left unread, which holds up the sender.
        self.held: Header | None = None
        self._reminded = 0.0
        self._last_taken = 0
        self._unfinished: Message | None = None
        # The receive whose own array the unfinished message is going into.
        self._receive: Receive | None = None
        self._in_content = False

    def events(self, link: Link) -> int:
        return (0 if self.held else select.POLLIN) | (select.POLLOUT if link.unsent else 0)

    def connect(self, link: Link) -> None:
        self.disconnect()
        self.link = link

    def disconnect(self) -> None:
        link, self.link, self.held, self._in_content = self.link, None, None, False
        if link:
            link.close()

    def forget(self) -> None:
        self.disconnect()
        self._unfinished = self._receive = None

    def serve(self) -> None:
        """Do what can be done without waiting."""
        if self._receive and self._receive.done:  # It was given up, so the message must start again.
            self.forget()
        if not (link := self.link):
            return
        try:
            if link.unsent:
                link.write()
            if self._in_content or self._begin(link):
                self._take(link)
        except OSError:
            self.disconnect()

    def _begin(self, link: Link) -> bool:
        """Say whether content comes next."""
        if not (header := self.held):
            if (note := link.read_note()) is None:
                return False
            header = decode(note, Header)
        if header.number <= self._last_taken:
            if not header.resumes:
                raise BadRecord("a message came after a later one")
            link.write(_DONE)
            return False
        message = self._unfinished
        if not (header.resumes and message and message.header.number == header.number):
            self._unfinished = self._receive = None
            if not self._matcher.has_room(self._box, self._sender, header.nbytes):
                self.held = header
                if (now := time.monotonic()) >= self._reminded + REMIND_EVERY and not link.unsent:
                    self._reminded = now
                    link.write(_WAIT)
                return False
            self._unfinished = message = self._allocate(header)
        self.held, self._in_content = None, True
        if header.resumes:
            link.write(msgspec.msgpack.encode(Receipt(Verb.SEND, message.received)))
        return True

    def _allocate(self, header: Header) -> Message:
        try:
            return Message(self._sender, header, np.empty(header.nbytes, np.uint8))
        except MemoryError:
            log.error("there is no memory for a message of %d bytes", header.nbytes)
            raise ConnectionError from None

    def _take(self, link: Link) -> None:
        message, receive = self._unfinished, self._receive
        assert message is not None
        header = message.header
        waiting = None if receive else self._matcher.awaiting(self._box, message)
        if waiting and (place := waiting.place_for(header)) is not None:
            if message.received:
                place[: message.received] = message.content[: message.received]
            message.content = place
            receive = self._receive = waiting
        message.received = link.read(message.content, message.received)
        if message.received < header.nbytes:
            return
        unclaimed = [] if receive else self._matcher.unclaimed(self._box, header.tag)
        # No call returns from here until the message is handed over, so Ctrl-C cannot lose or repeat it.
        self._last_taken, self._in_content = header.number, False
        self._unfinished = self._receive = None
        if receive:
            receive.message, receive.done = message, True
        else:
            unclaimed.append(message)
        link.write(_DONE)
