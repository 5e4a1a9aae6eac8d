"""What the two ends of a message say to each other, and the send or receive that stands at each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from ringlet._dtypes import Array
from ringlet._wire import Count, Packed


class Header(Packed, frozen=True):
    number: Count
    tag: int
    # The layout, shapes and dtypes: in full as a digest, and in short for errors.
    signature: int
    text: str
    nbytes: Count
    # An earlier connection broke during this message, so its bytes wait for the receiver to ask for them.
    resumes: bool = False


class Verb(IntEnum):
    WAIT = 1
    SEND = 2
    DONE = 3


class Receipt(Packed, frozen=True):
    """The receiver's answer to a `Header`, with the bytes of that message that it already has."""

    verb: Verb
    received: Count = 0


@dataclass(eq=False, slots=True)
class Message:
    sender: str
    header: Header
    content: Array
    received: int = 0


@dataclass(eq=False, slots=True)
class MailboxRequest:
    """Once it is `done`, the mailbox no longer touches its arrays. Each group of a node has its own `box`."""

    box: str
    tag: int
    # Called on the mailbox's thread ten times a second. What it raises ends the request. It is dropped
    # afterwards, as a cycle would keep the caller's arrays until the next garbage collection.
    check: Callable[[], None] | None = field(default=None, kw_only=True)
    done: bool = field(default=False, init=False)
    error: BaseException | None = field(default=None, init=False)


@dataclass(eq=False, slots=True)
class Send(MailboxRequest):
    """Done when the other process has it. Fails with `OSError` after the stall limit with no progress."""

    to: str
    signature: int
    text: str
    content: Sequence[Array]
    nbytes: int


@dataclass(eq=False, slots=True)
class Receive(MailboxRequest):
    """`into` is flat bytes, which take a message with this signature while it arrives.

    They are then the message's `content`. If the request fails, they may hold part of it.
    """

    sender: str | None
    into: Array | None = None
    signature: int = 0
    message: Message | None = field(default=None, init=False)

    def outcome(self) -> Message:
        """Once it is done: the message, or else its error."""
        if self.error:
            raise self.error
        assert self.message is not None
        return self.message

    def place_for(self, header: Header) -> Array | None:
        into = self.into
        fits = into is not None and header.signature == self.signature and header.nbytes == into.size
        return into if fits else None
