"""What the parts of one node's core share."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from random import Random

from ringlet._membership.actions import Action, Send
from ringlet._membership.liveness import Liveness
from ringlet._membership.messages import Message, Ping, Status
from ringlet._membership.view import Terms


class Context:
    def __init__(self, me: str, liveness: Liveness, random: Random, name: Callable[[str], str]) -> None:
        self.me = me
        self.liveness = liveness
        self.random = random
        # The latest status of each peer that has a link.
        self.statuses: dict[str, Status] = {}
        # The last status of each peer in a dropout: its link broke, and it is not suspected or back yet.
        self.dropouts: dict[str, Status] = {}
        # The peers whose process ended with its link whole, so that all they said has arrived. Each has the
        # last status on that link.
        self.heard_out: dict[str, Status] = {}
        # The program's steps depend on the job alone, so a second group at worst repeats them.
        self.repeatable = False
        self.actions: list[Action] = []
        # Messages to this node itself, which the core handles before it returns.
        self.inbox: deque[tuple[str, Message]] = deque()
        self.name = name
        # The best ring for these members, given in their present ring order.
        self.arrange: Callable[[Sequence[str]], Sequence[str]] = tuple

    @property
    def now(self) -> float:
        return self.liveness.now

    def send(self, peers: Iterable[str], message: Message) -> None:
        peers = tuple(peers)
        if self.me in peers:
            self.inbox.append((self.me, message))
        if others := tuple(peer for peer in peers if peer != self.me):
            self.actions.append(Send(others, message))

    def probe(self, peers: Iterable[str]) -> None:
        self.send([peer for peer in peers if self.liveness.probe(peer)], Ping())

    def other_primary(self, terms: Terms) -> str:
        """A peer that claims to be the primary, if this node on `terms` does too."""
        return next((peer for peer, status in self.statuses.items() if terms.clashes(status.terms)), "")

    def new_group_id(self) -> str:
        return f"{self.random.getrandbits(48):012x}"
