"""The one Paxos decision that picks the successor of a frozen view.

Every member is an acceptor, and any may propose. Phase 1 doubles as the flush: a promise carries the
member's report, which cannot go stale because a frozen member completes nothing.
"""

from collections.abc import Collection
from typing import Protocol

from ringlet._membership.context import Context
from ringlet._membership.messages import (
    NO_BALLOT,
    Accept,
    Accepted,
    Ballot,
    Decided,
    EpochMessage,
    Nack,
    Prepare,
    Promise,
    Report,
)
from ringlet._membership.view import View

# Proposers take turns: the best connected first, then by rank.
TURN = 0.1
UNREACHABLE_PENALTY = 0.3
# How long a proposer that still has a link is left alone, for each place that a rival is down the line.
PATIENCE = 1.0


def is_quorum(
    members: Collection[str], voters: Collection[str], dead: Collection[str], primary: str = ""
) -> bool:
    """More than half of `members`, or exactly half: with `primary`, or with the whole other half proven dead.

    A half always meets a majority. Two disjoint halves cannot both qualify by death, since the proposer of
    each would have to be alive after the other had died. A primary may have gone on before it died, so the
    caller lists it in `dead` only if it is known not to have. The dead stay in the denominator: without them,
    both sides of a partition could count a majority.
    """
    others = [member for member in members if member not in voters]
    if 2 * len(others) == len(members):
        return (primary in members and primary in voters) or all(member in dead for member in others)
    return 2 * len(others) < len(members)


class Voter(Protocol):
    """What an election needs to know from the member that holds it."""

    mismatch_suspected: bool

    def gone(self) -> Collection[str]:
        """The members that are proven never to vote again."""

    def is_quorum(self, voters: Collection[str]) -> bool:
        """Whether these may decide what this member proposes."""

    def excused(self) -> Collection[str]:
        """The members that the next view need not wait for."""

    def report(self) -> Report | None:
        """Nothing while a link is down but not yet given up: a glitch must not be reported as bad."""

    def propose(self, reports: dict[str, Report]) -> View: ...

    def fork(self, reports: dict[str, Report]) -> View | None:
        """The view to go on with when the reports are no quorum, if the user allows that."""

    def may_propose(self) -> bool: ...


class Election:
    def __init__(self, context: Context, view: View) -> None:
        self._context = context
        self._view = view
        self.promised = NO_BALLOT
        self.accepted: tuple[Ballot, View] | None = None
        self._promise_owed = False
        # The highest ballot heard of, and when its proposer was last seen at work.
        self._highest = NO_BALLOT
        self._highest_at = context.now
        self._jitter = 0.0
        self._attempts = 0
        # This member's own attempt.
        self._request: Prepare | Accept | None = None
        self._promises: dict[str, Promise] = {}
        self._votes: set[str] = set()

    def receive(self, sender: str, message: EpochMessage) -> None:
        group, epoch = self._view.group, self._view.epoch
        match message:
            case Prepare(ballot=ballot) | Accept(ballot=ballot) if ballot < self.promised:
                self._context.send([sender], Nack(group, epoch, self.promised))
            case Prepare():
                self._follow(message.ballot)
                self._promise_owed = True
            case Accept():
                self._follow(message.ballot)
                self.accepted = (message.ballot, message.view)
                self._context.send([sender], Accepted(group, epoch, message.ballot))
            case Nack():
                self._note(message.promised)
            case Promise() if isinstance(self._request, Prepare) and message.ballot == self._request.ballot:
                self._promises[sender] = message
            case Accepted() if isinstance(self._request, Accept) and message.ballot == self._request.ballot:
                self._votes.add(sender)

    def link_up(self, peer: str) -> None:
        """The old link may have swallowed the request, or its answer."""
        if self._request:
            self._context.send([peer], self._request)

    def advance(self, voter: Voter) -> None:
        group, epoch = self._view.group, self._view.epoch
        if self._promise_owed and (report := voter.report()):
            self._promise_owed = False
            promise = Promise(group, epoch, self.promised, report, self.accepted)
            self._context.send([self.promised[1]], promise)
        if self._request is None:
            if self._is_my_turn(voter) and voter.may_propose():
                self._prepare(voter)
        elif isinstance(self._request, Prepare):
            self._collect_promises(voter, self._request.ballot)
        elif self._is_quorum(self._votes, voter):
            self._decide(self._request.view)
        elif self._all_answered(self._votes, voter):
            self._retreat()

    def _follow(self, ballot: Ballot) -> None:
        if self._promise_owed and ballot > self.promised:
            # Its proposer may have no link to the new one, and would wait for the answer for ever.
            self._context.send([self.promised[1]], Nack(self._view.group, self._view.epoch, ballot))
        self._note(ballot)
        self.promised, self._promise_owed = ballot, False

    def _note(self, ballot: Ballot) -> None:
        if ballot >= self._highest:
            self._highest, self._highest_at = ballot, self._context.now
        if self._request and ballot > self._request.ballot:
            self._retreat()

    def _retreat(self) -> None:
        """Give up this attempt. Growing random delays separate rivals."""
        self._request = None
        self._highest_at = self._context.now
        self._attempts += 1
        self._jitter = self._context.random.uniform(0, min(0.1 * 2 ** min(self._attempts, 5), 2.0))

    def _is_my_turn(self, voter: Voter) -> bool:
        me, liveness, gone = self._context.me, self._context.liveness, voter.gone()
        line = [member for member in self._view.members if member == me or liveness.up(member)]
        line = [member for member in line if member not in gone]
        place = line.index(me)
        unreachable = len(self._view.members) - len(line) - len(gone)
        delay = TURN * place + UNREACHABLE_PENALTY * unreachable + self._jitter
        if self._highest[1] in line:
            delay += PATIENCE * (1 + place)
        return self._context.now - self._highest_at >= delay

    def _prepare(self, voter: Voter) -> None:
        ballot = (self._highest[0] + 1, self._context.me)
        self._promises, self._votes = {}, set()
        self._ask(Prepare(self._view.group, self._view.epoch, ballot, voter.mismatch_suspected))

    def _collect_promises(self, voter: Voter, ballot: Ballot) -> None:
        # Going ahead on a bare quorum would evict the slow members whenever another one crashed.
        if not self._all_answered(self._promises, voter):
            return
        reports = {member: promise.report for member, promise in self._promises.items()}
        doubted = {member for report in reports.values() for member in report.bad}.difference(voter.gone())
        if doubted and self._context.liveness.healing(self._view.members):
            # A cut is healing, and that member may not have noticed yet. Ask again.
            self._retreat()
        elif self._is_quorum(reports, voter):
            view = self._already_accepted() or voter.propose(reports)
            self._ask(Accept(self._view.group, self._view.epoch, ballot, view))
        elif forked := voter.fork(reports):
            # A fork is no successor, so it needs no vote: to the old group its members have crashed.
            self._decide(forked)
        else:
            self._retreat()

    def _already_accepted(self) -> View | None:
        """The view that may have been decided. It stands even if it lists the dead."""
        accepted = [promise.accepted for promise in self._promises.values() if promise.accepted]
        return max(accepted, key=lambda pair: pair[0])[1] if accepted else None

    def _all_answered(self, answers: Collection[str], voter: Voter) -> bool:
        excused = voter.excused()
        return all(member in answers or member in excused for member in self._view.members)

    def _is_quorum(self, voters: Collection[str], voter: Voter) -> bool:
        return self._context.me in voters and voter.is_quorum(voters)

    def _ask(self, request: Prepare | Accept) -> None:
        self._request = request
        self._context.send(self._view.members, request)

    def _decide(self, view: View) -> None:
        self._request = None
        self._highest_at = self._context.now
        self._context.send(self._view.members + view.joined, Decided(view))
