"""One node's whole membership state, and the routing of events to its parts.

The driver reports events by calling methods, here and on a `Membership`, and then calls `settle` for the
actions that follow. It calls `tick` to move time. The fields are for this package alone.
"""

from collections import deque
from collections.abc import Callable
from random import Random

from msgspec.structs import replace

from ringlet._membership import messages
from ringlet._membership.actions import Action, Ending
from ringlet._membership.boundary import MAX_DELAY, Boundary
from ringlet._membership.candidacy import Candidacy
from ringlet._membership.context import Context
from ringlet._membership.founding import Founding
from ringlet._membership.liveness import Liveness
from ringlet._membership.membership import Membership
from ringlet._membership.view import SUBGROUP, Terms, View

MAX_EARLY_MESSAGES = 1024
# An ended subgroup answers the members that missed its end, until this many have ended after it.
MAX_ENDED_SUBGROUPS = 16


class Core:
    """Not safe for threads: its driver holds a lock. `name` says how a member is named to the user."""

    def __init__(
        self, me: str, *, silence: float, stall: float, random: Random, name: Callable[[str], str] = str
    ) -> None:
        self.liveness = Liveness(silence, stall)
        self.context = Context(me, self.liveness, random, name)
        self.terms: Terms | None = None
        # While in a group: the membership, and in an elastic one its boundary.
        self.membership: Membership | None = None
        self.boundary: Boundary | None = None
        # The membership that the last search led to. Unlike `membership`, it stays when that has ended.
        self.entered: Membership | None = None
        self.subgroups: dict[str, Membership] = {}
        # While looking for a group: the founding, and for an elastic one the candidacy.
        self.founding: Founding | None = None
        self.candidacy: Candidacy | None = None
        # Names the shape of the training state. While set, this node can give and take state.
        self.schema = ""
        # A node that has been a member never founds an elastic group, which could train beside the real one.
        self._trained = False
        # The step that the loop starts at, if this node was admitted to a running group.
        self.first_step: int | None = None

        self._former: View | None = None
        # For each group, the last epoch that this node has left or called itself absent from.
        self._spent: dict[str, int] = {}
        self._admitted_at = 0.0
        self._rejoin_delay = 0.0
        # Messages that overtook the view, or the subgroup, that they belong to.
        self._early: deque[tuple[str, messages.GroupMessage]] = deque(maxlen=MAX_EARLY_MESSAGES)
        self._status = messages.Status()

    # What the application does.

    def seek(self, terms: Terms, delay: float = 0.0) -> None:
        self.terms, self.entered = terms, None
        self.founding = Founding(self.context, terms)
        if terms.elastic:
            self.candidacy = Candidacy(self.context, terms, self._former, self.context.now + delay)

    def stop_seeking(self) -> None:
        self.founding = self.candidacy = None
        if self.membership is None:
            self.terms = None

    def add_subgroup(self, view: View) -> Membership:
        ended = [group for group, membership in self.subgroups.items() if membership.ended]
        for group in ended[:-MAX_ENDED_SUBGROUPS]:
            del self.subgroups[group]
            self._spent.pop(group, None)
        membership = Membership(self.context, Terms(encrypt=view.encrypt), view)
        self.subgroups[view.group] = membership
        self._replay()
        return membership

    # What the network does.

    def tick(self, now: float) -> None:
        """Every event begins with this."""
        self.liveness.now = now
        for membership in self.memberships():
            membership.catch_up()

    def link_up(self, peer: str) -> None:
        self.liveness.link_up(peer)
        self.context.heard_out.pop(peer, None)
        self.context.send([peer], self._status)
        for membership in self.memberships():
            membership.link_up(peer)
        if self.boundary:
            self.boundary.link_up(peer)
        if self.founding:
            self.founding.link_up(peer)

    def hung_up(self, peer: str) -> None:
        """The peer's process has ended its link in order. Comes before `link_down` or `died`."""
        if status := self.context.statuses.get(peer):
            self.context.heard_out[peer] = status

    def link_down(self, peer: str, silent_for: float = 0.0) -> None:
        self.liveness.link_down(peer, silent_for)
        if status := self.context.statuses.pop(peer, None):
            self.context.dropouts[peer] = status

    def died(self, peer: str, how: str) -> None:
        self.liveness.died(peer, how)
        self.context.statuses.pop(peer, None)

    def host_answered(self, peer: str) -> None:
        self.liveness.host_answered(peer)

    def forget(self, peer: str) -> None:
        self.liveness.forget(peer)
        self.context.heard_out.pop(peer, None)
        self.context.dropouts.pop(peer, None)

    def receive(self, sender: str, message: messages.Message) -> None:
        self.liveness.heard(sender)
        self._dispatch(sender, message)

    def settle(self) -> list[Action]:
        """Act on everything that has happened, and hand over what the driver must now do."""
        inbox = self.context.inbox
        while True:
            while inbox:
                self._dispatch(*inbox.popleft())
            self._advance()
            if not inbox:
                break
        self._publish()
        actions, self.context.actions = self.context.actions, []
        return actions

    @property
    def busy(self) -> bool:
        """Whether a short timer may be running, so that ticks should come often."""
        return self.founding is not None or any(m.frozen or m.parked is not None for m in self.memberships())

    def memberships(self) -> list[Membership]:
        return [m for m in (self.membership, *self.subgroups.values()) if m and not m.ended]

    def _find(self, group: str) -> Membership | None:
        if self.membership and self.membership.view.group == group:
            return None if self.membership.ended else self.membership
        membership = self.subgroups.get(group)
        return None if membership is None or membership.ended else membership

    def _dispatch(self, sender: str, message: messages.Message) -> None:
        match message:
            case messages.Ping():
                self.context.send([sender], messages.Pong())
            case messages.Status() if self.liveness.up(sender):
                self.context.statuses[sender] = message
                self.context.dropouts.pop(sender, None)
                self._compare(sender, message)
            case messages.Pledge() if self.founding:
                self.founding.receive(sender, message)
            case messages.Offer() if self.candidacy:
                self.candidacy.receive(sender, message)
            case messages.Loading():
                if membership := self._find(message.group):
                    membership.receive(sender, message)
            case messages.Decided():
                self._learn(sender, message.view)
            case messages.Behind():
                if view := self._last_view(message.group):
                    self.context.send([sender], messages.Decided(view))
            case messages.GroupMessage():
                self._route(sender, message)

    def _compare(self, sender: str, status: messages.Status) -> None:
        """A fellow member that has moved on owes no answer in this epoch, so ask where it has gone.

        A stranger may be in a later epoch too, if it was admitted while this node slept.
        """
        if (membership := self.membership) is None:
            return
        if status.group != membership.view.group:
            if sender in membership.others:
                self.context.send([sender], messages.Decided(membership.view))
        elif status.epoch > membership.view.epoch:
            self.context.send([sender], messages.Behind(status.group))

    def _last_view(self, group: str) -> View | None:
        views = [m.view for m in (self.membership, self.subgroups.get(group)) if m] + [self._former]
        return next((view for view in views if view and view.group == group), None)

    def _route(self, sender: str, message: messages.GroupMessage) -> None:
        membership, known = self._find(message.group), self._last_view(message.group)
        epoch = message.epoch if isinstance(message, messages.EpochMessage) else None
        if membership and epoch in (None, membership.view.epoch):
            membership.receive(sender, message)
        elif known and epoch is not None and epoch < known.epoch:
            self.context.send([sender], messages.Decided(known))
        elif not isinstance(message, messages.Absent):
            self._early.append((sender, message))
            if known or SUBGROUP not in message.group:
                self.context.send([sender], messages.Behind(message.group))

    def _learn(self, sender: str, view: View) -> None:
        me = self.context.me
        membership, known = self._find(view.group), self._last_view(view.group)
        fresh = view.epoch > self._spent.get(view.group, -1)
        involved = me in view.members or sender == me
        if membership is None and involved and (parent := self._find(view.parent)):
            # Only the fork that this member promised to in its present epoch holds its true report.
            membership = parent if fresh and parent.frozen and view.epoch == parent.view.epoch + 1 else None
        if membership:
            if view.epoch > membership.view.epoch:
                if view.group != membership.view.group:
                    self._spend(membership.view)
                membership.install(view)
                self._replay()
        elif self.founding and self.founding.pledge and self.founding.pledge[1] == view.group:
            if fresh and view.epoch == 0 and me in view.members:
                self._enter(view, None)
            else:
                self.founding.pledge = None
        elif fresh and self.candidacy and self.candidacy.loaded and self.candidacy.is_admitted_by(view):
            self._enter(view, self.candidacy.loaded.step)
        elif me in view.members and (known or SUBGROUP not in view.group):
            self._spend(view)
            stale = known is not None and known.epoch > view.epoch
            self.context.send(
                [sender],
                messages.Decided(known) if known and stale else messages.Absent(view.group, view.epoch),
            )

    def _spend(self, view: View) -> None:
        self._spent[view.group] = max(view.epoch, self._spent.get(view.group, -1))

    def _enter(self, view: View, step: int | None) -> None:
        assert self.terms is not None
        self.founding = self.candidacy = None
        self.membership = self.entered = Membership(self.context, self.terms, view)
        self.boundary = Boundary(self.context, self.membership) if self.terms.elastic else None
        self.first_step, self._trained = step, True
        self._admitted_at = self.context.now
        self._replay()

    def _replay(self) -> None:
        """Deliver the early messages whose time has come."""
        early = list(self._early)
        self._early.clear()
        for sender, message in early:
            membership = self._find(message.group)
            epoch = message.epoch if isinstance(message, messages.EpochMessage) else None
            if membership and epoch in (None, membership.view.epoch):
                membership.receive(sender, message)
            elif membership is None or (epoch or 0) > membership.view.epoch:
                self._early.append((sender, message))

    def _advance(self) -> None:
        for peer in list(filter(self.liveness.suspected, self.context.dropouts)):
            del self.context.dropouts[peer]
        if self.boundary and self.membership and not self.membership.ended:
            self.boundary.advance(self.schema)
        for membership in self.memberships():
            membership.advance()
        if self.membership and self.membership.ended:
            self._exit(self.membership, self.membership.ended.ending)
        if self.candidacy:
            self.candidacy.advance(self.schema)
        if self.founding:
            self.founding.advance(may_found=not self._is_candidate())

    def _exit(self, membership: Membership, ending: Ending) -> None:
        self._former = membership.view
        self._spend(membership.view)
        self.membership = self.boundary = self.terms = None
        skipped = ending is Ending.EVICTED and self.context.me in membership.view.skippers()
        if ending is Ending.DISSOLVED or skipped:
            self.seek(membership.terms)
        elif ending is Ending.EVICTED:
            # A node that is thrown out again and again must not keep stopping the group to return.
            relapse = self.first_step is not None and self.context.now - self._admitted_at < MAX_DELAY
            self._rejoin_delay = min(2 * self._rejoin_delay + 0.5, MAX_DELAY) if relapse else 0.0
            self.seek(membership.terms, self._rejoin_delay)

    def _is_candidate(self) -> bool:
        return self.candidacy is not None and (self._trained or self.candidacy.target is not None)

    def _describe(self) -> messages.Status:
        if membership := self.membership:
            view = membership.view
            return messages.Status(
                self.terms, view.group, view.epoch, view.members, membership.parked, self.schema
            )
        epoch = self._former.epoch if self._former else 0
        if self.founding is None:
            return messages.Status(epoch=epoch)
        return messages.Status(
            self.terms,
            epoch=epoch,
            founding=self.founding.group,
            invited=self.founding.invited,
            wants=self.candidacy.wants() if self.candidacy and self.schema else "",
            candidate=self._is_candidate(),
        )

    def _publish(self) -> None:
        status, previous = self._describe(), self._status
        if status == previous:
            return
        self._status = status
        self.context.send([peer for peer in self.liveness.connected() if peer not in status.members], status)
        if self.membership and status.group != previous.group:
            self.context.send(self.membership.others, replace(status, members=()))
