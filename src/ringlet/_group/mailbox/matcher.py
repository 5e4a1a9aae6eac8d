"""Pairs the receives that are posted with the messages that have arrived, each in their order."""

from ringlet._group.mailbox.protocol import Message, Receive

# Past this many unclaimed bytes, a sender is held up until some `recv` waits for it.
MAX_UNCLAIMED = 64 << 20


class Matcher:
    """Any thread may append to `posted`. All else needs the mailbox's lock."""

    def __init__(self) -> None:
        self.posted: list[Receive] = []
        self._unclaimed: dict[tuple[str, int], list[Message]] = {}

    def unclaimed(self, box: str, tag: int) -> list[Message]:
        """The list that a complete message is to be appended to."""
        return self._unclaimed.setdefault((box, tag), [])

    def match(self) -> None:
        for receive in self.posted.copy():
            if not receive.done and (messages := self._unclaimed.get((receive.box, receive.tag))):
                self._claim(receive, messages)
            if receive.done:
                receive.check = None
                self.posted.remove(receive)

    def awaiting(self, box: str, message: Message) -> Receive | None:
        """The receive that is sure to get this unfinished message, whatever else arrives first."""
        sender, tag = message.sender, message.header.tag
        for receive in self.posted.copy():
            if receive.tag == tag and receive.sender in (None, sender) and receive.box == box:
                overtakes = any(each.sender == sender for each in self._unclaimed.get((box, tag), ()))
                return None if overtakes or receive.done or receive.sender is None else receive
        return None

    def has_room(self, box: str, sender: str, nbytes: int) -> bool:
        for receive in self.posted.copy():
            if receive.sender in (None, sender) and receive.box == box and not receive.done:
                return True
        lists = (messages for key, messages in self._unclaimed.items() if key[0] == box)
        return nbytes + sum(each.header.nbytes for messages in lists for each in messages) <= MAX_UNCLAIMED

    def empty(self, box: str, keep: tuple[str, ...]) -> None:
        self.match()
        self._unclaimed = {
            key: kept
            for key, messages in self._unclaimed.items()
            if (kept := [each for each in messages if key[0] != box or each.sender in keep])
        }

    def _claim(self, receive: Receive, messages: list[Message]) -> None:
        for message in messages:
            if receive.sender in (None, message.sender):
                claimed = message
                if (place := receive.place_for(message.header)) is not None:
                    place[:] = message.content
                    claimed = Message(message.sender, message.header, place, message.received)
                # No call returns between these, so Ctrl-C cannot part them.
                receive.message, receive.done = claimed, True
                messages.remove(message)
                break
        if not messages:
            del self._unclaimed[receive.box, receive.tag]
