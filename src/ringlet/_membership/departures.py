"""Orderly exits. A leaver stays until the others have its last result, or it would take that with it."""

from collections.abc import Iterable

from ringlet._membership.context import Context
from ringlet._membership.messages import Leave, LeaveOk
from ringlet._membership.view import View


class Departures:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.leaving = False
        # The members that announced their leave, each with its last operation.
        self.leavers: dict[str, int] = {}
        # The leavers that wait for this member's consent, and the members that have given theirs.
        self._waiting: set[str] = set()
        self._consents: set[str] = set()

    def announce(self, peers: Iterable[str], group: str, done: int) -> None:
        if self.leaving:
            self._context.send(peers, Leave(group, done))

    def receive(self, sender: str, message: Leave | LeaveOk) -> None:
        if isinstance(message, Leave):
            self.leavers[sender] = message.done
            self._waiting.add(sender)
        else:
            self._consents.add(sender)

    def let_go(self, group: str, done: int) -> None:
        """Consent to the leave of those whose last result this member has."""
        if self._waiting:
            served = sorted(peer for peer in self._waiting if self.leavers[peer] <= done)
            self._waiting.difference_update(served)
            self._context.send(served, LeaveOk(group))

    def keep_only(self, view: View) -> None:
        self.leavers = {peer: done for peer, done in self.leavers.items() if peer in view.members}
        self._waiting.intersection_update(view.members)
        self._consents.intersection_update(view.members)

    def is_needed_by(self, peer: str) -> bool:
        content = peer in self._consents or peer in self.leavers
        return not content and not self._context.liveness.suspected(peer)
