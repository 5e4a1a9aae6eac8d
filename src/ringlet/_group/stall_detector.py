"""Finding out why an operation has stopped moving. A healthy operation never gets here.

A waiting member asks the one that it waits for, and later everyone, where they stand. The answers tell
a member that is only late from one that made another call, and from a link that swallows what is sent.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from ringlet._collectives import Communicator
from ringlet._group.runner import Runner
from ringlet._log import log
from ringlet._membership.view import Call
from ringlet._network.transport.control_link import ControlLink
from ringlet._network.transport.mesh import Topic
from ringlet._network.transport.transport import Connection
from ringlet._node.node import Node
from ringlet._wire import Packed

ASK_AFTER = 0.2
ASK_EVERY = 0.5
ASK_EVERYONE_AFTER = 2.0
REPORT_AFTER = 10.0
REPORT_EVERY = 60.0
# An answer that took this long has met a dropout.
DROPOUT = 1.0
# After a dropout, a data link gets at least this long to resend.
RESEND_TIME = 2.0


class Question(Packed, frozen=True, tag=1):
    group: str
    epoch: int
    call: Call


class Answer(Packed, frozen=True, tag=2):
    question: Question
    # Whether the sender has entered that operation, and the bytes that it has sent to the asker this epoch.
    entered: bool
    sent: int


class _Asked(NamedTuple):
    # The control link that the question was last sent on, and when it was first sent.
    link: ControlLink | None
    since: float


class _Overdue(NamedTuple):
    """A link on which sent bytes have not arrived."""

    peer: str
    received: int
    since: float
    deadline: float


class StallDetector:
    """Runs on the node's thread, under its lock, except for `note_idle`."""

    def __init__(
        self,
        node: Node,
        runner: Runner,
        comm_of: Callable[[int], Communicator | None],
        connections: Callable[[], list[Connection]],
    ) -> None:
        self._node, self._runner, self._comm_of, self._connections = node, runner, comm_of, connections
        self._question = Question("", 0, Call(0, 0))
        # At most one question to each is unanswered, so that a stopped member's link does not fill up.
        self._asked: dict[str, _Asked] = {}
        self._entered: set[str] = set()
        self._overdue: _Overdue | None = None
        # The seconds of the operation before it stopped moving, which starting again would waste.
        self._invested = 0.0
        self._next_question = self._next_poll = self._next_report = 0.0

    def note_idle(self, peer: str | None, idle: float, age: float) -> None:
        """From the running thread: `peer` is awaited, and no byte has moved for `idle` of `age` seconds."""
        if idle >= ASK_AFTER and (now := time.monotonic()) >= self._next_question:
            self._next_question, self._invested = now + ASK_EVERY, age - idle
            self._node.post(self._ask, peer, idle)

    def laggards(self) -> list[str]:
        """The members that have not been seen to enter the operation that this one has long waited in."""
        if self._runner.call() != self._question.call or self._next_poll <= ASK_EVERYONE_AFTER:
            return []
        return [member for member in self._runner.membership.others if member not in self._entered]

    def _ask(self, peer: str | None, idle: float) -> None:
        membership, call = self._runner.membership, self._runner.call()
        if call is None or membership.frozen:
            return
        question = Question(membership.view.group, membership.view.epoch, call)
        if question != self._question:
            if question.epoch != self._question.epoch:
                self._asked.clear()
            self._question, self._entered, self._overdue = question, set(), None
            self._next_poll, self._next_report = ASK_EVERYONE_AFTER, REPORT_AFTER
        if idle >= self._next_report:
            self._next_report = idle + REPORT_EVERY
            late = self._node.names(self.laggards()) or "the network"
            log.warning("%s has waited %.0f s for %s", self._runner.label(), idle, late)
        targets = {peer} if peer else set()
        if idle >= self._next_poll:
            self._next_poll = idle + max(1.0, len(membership.others) / 8)
            targets.update(member for member in membership.others if member not in self._entered)
            self._node.probe(membership.others)
        for target in targets:
            link = known.link if (known := self._node.mesh.peer(target)) else None
            before = self._asked.get(target, _Asked(None, self._node.now()))
            if link is not before.link:
                self._node.mesh.send([target], Topic.STALL, question)
            self._asked[target] = _Asked(link, before.since)

    def asked(self, sender: str, question: Question) -> Answer:
        membership, comm = self._runner.membership, self._comm_of(question.epoch)
        if sender not in membership.others or (comm and sender not in comm.members):
            return Answer(question, False, 0)
        entered = membership.compare_call(question.epoch, question.call)
        return Answer(question, entered, comm.sent(comm.members.index(sender)) if comm else 0)

    def answered(self, sender: str, answer: Answer) -> None:
        now = self._node.now()
        delay = now - self._asked.pop(sender, _Asked(None, now)).since
        membership, epoch = self._runner.membership, answer.question.epoch
        if answer.question != self._question or epoch != membership.view.epoch:
            return
        if answer.entered:
            self._entered.add(sender)
        comm = self._comm_of(epoch)
        if comm is None or sender not in comm.members:
            return
        if self._has_lost_its_address(sender):
            membership.link_failed(epoch, sender, "its address on this machine is gone")
        elif comm.awaited() == (rank := comm.members.index(sender)):
            if answer.sent <= (received := comm.received(rank)):
                self._overdue = None
            elif self._waited_enough(sender, received, delay):
                membership.link_failed(epoch, sender, "what is sent on it does not arrive")

    def _has_lost_its_address(self, peer: str) -> bool:
        """Asked only once the peer answers: until then the address may come back with the network."""
        links = [connection for connection in self._connections() if connection.info.id == peer]
        hosts = [each.local_host for link in links for each in (link, *link.further)]
        return not all(map(self._node.transport.holds, hosts))

    def _waited_enough(self, peer: str, received: int, delay: float) -> bool:
        """The control link works, as an answer has come after `delay`, and the data link does not."""
        now, overdue = self._node.now(), self._overdue
        if overdue is None or (overdue.peer, overdue.received) != (peer, received):
            overdue = _Overdue(peer, received, now, now + self._node.mesh.dead_after)
        if delay >= DROPOUT:
            # TCP may wait as long again before it resends. A short operation is sooner started afresh.
            overdue = overdue._replace(deadline=now + max(min(delay + DROPOUT, self._invested), RESEND_TIME))
        self._overdue = overdue
        return now >= min(overdue.deadline, overdue.since + self._node.settings.stall_timeout)


def serve(node: Node, detector_of: Callable[[str], StallDetector | None]) -> None:
    def receive(sender: str, message: Question | Answer) -> None:
        if isinstance(message, Answer):
            if detector := detector_of(message.question.group):
                detector.answered(sender, message)
        else:
            detector = detector_of(message.group)
            answer = detector.asked(sender, message) if detector else Answer(message, False, 0)
            node.mesh.send([sender], Topic.STALL, answer)

    node.mesh.subscribe(Topic.STALL, Question | Answer, lambda *received: node.event(receive, *received))
