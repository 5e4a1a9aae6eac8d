"""How nodes without a group found one.

A founder, normally the lowest id, lists the members in its status. Each of them pledges to one founder
at a time, and only once it has links to all the others. With every pledge in hand the founder announces
the first view. A node installs only the view that it is pledged to, so it ends up in one group at most.
"""

from ringlet._membership.actions import Warn
from ringlet._membership.context import Context
from ringlet._membership.messages import Behind, Decided, Pledge, Status
from ringlet._membership.view import MAX_MEMBERS, Terms, View

# With no exact size, the list must have stood still for this long.
SETTLE = 1.0
# A node founds in the place of each lower id that has not done so within this time.
DEFERENCE = 3.0
# An invited node that lacks links for this long tells the founder.
LINK_WAIT = 4.0
# Two founders can each hold pledges that the other needs, so invitations expire.
INVITATION_LIFE = 6.0


class Founding:
    def __init__(self, context: Context, terms: Terms) -> None:
        self._context = context
        self._terms = terms
        # As a founder: the group, its members, their pledges, and the links that they lack.
        self.group = ""
        self.invited: tuple[str, ...] = ()
        self._expires = 0.0
        self._pledges: set[str] = set()
        self.unlinked: dict[str, tuple[str, ...]] = {}
        self._choice: tuple[str, ...] = ()
        self._choice_since = context.now
        # As an invited node: the founder and the group that it is pledged to.
        self.pledge: tuple[str, str] | None = None
        self._invited_since: dict[str, float] = {}
        self._complained = ""
        # Kept after that peer has given up, so that both primaries are refused.
        self.other_primary = ""

    def seekers(self) -> dict[str, Terms]:
        """The peers that could found a group with this node."""
        return {
            peer: status.terms
            for peer, status in self._context.statuses.items()
            if status.terms and not status.group and not status.candidate
            if not self._terms.conflict(status.terms)
        }

    def receive(self, sender: str, pledge: Pledge) -> None:
        if pledge.group != self.group or sender not in self.invited:
            return
        if pledge.missing:
            self.unlinked[sender] = pledge.missing
        else:
            self.unlinked.pop(sender, None)
            self._pledges.add(sender)

    def link_up(self, peer: str) -> None:
        if self.pledge and self.pledge[0] == peer:
            self._context.send([peer], Pledge(self.pledge[1]))
        self._complained = ""

    def advance(self, *, may_found: bool) -> None:
        """A pledge is kept even when this node `may_found` no more, as the view may be on its way."""
        self._review_pledge()
        if self.pledge:
            return
        self.other_primary = self.other_primary or self._context.other_primary(self._terms)
        statuses, me = self._context.statuses, self._context.me
        inviters = sorted(peer for peer in self.seekers() if me in statuses[peer].invited)
        if not may_found:
            self._withdraw()
        elif inviters and (not self.group or inviters[0] < me):
            self._withdraw()
            self._answer(inviters[0], statuses[inviters[0]])
        else:
            self._lead()

    def _review_pledge(self) -> None:
        if self.pledge is None or self.pledge[0] == self._context.me:
            return
        founder, group = self.pledge
        status = self._context.statuses.get(founder)
        holder = next((peer for peer, s in self._context.statuses.items() if s.group == group), None)
        if holder is not None:
            if self._complained != group + holder:
                self._complained = group + holder
                self._context.send([holder], Behind(group))
        elif (status and status.founding != group) or self._context.liveness.suspected(founder):
            self.pledge = None

    def _answer(self, founder: str, status: Status) -> None:
        context, group = self._context, status.founding
        missing = tuple(m for m in status.invited if m != context.me and not context.liveness.up(m))
        self._invited_since = {founder: self._invited_since.get(founder, context.now)}
        if not missing and len(status.invited) >= self._terms.least:
            self.pledge = (founder, group)
            context.send([founder], Pledge(group))
        elif (
            missing and context.now - self._invited_since[founder] >= LINK_WAIT and self._complained != group
        ):
            self._complained = group
            context.send([founder], Pledge(group, missing))

    def _lead(self) -> None:
        context = self._context
        seekers = self.seekers() | {context.me: self._terms}
        # Where leaving out the badly linked leaves too few, keep inviting: the links may yet come up.
        choice = self._choose(seekers, self.unlinked) or self._choose(seekers, {})
        if choice != self._choice:
            self._choice, self._choice_since = choice, context.now
        if self.group and (choice != self.invited or context.now >= self._expires):
            self._withdraw()
        if not self.group:
            settle = 0.0 if self._terms.size and not self._terms.elastic else SETTLE
            lower = sum(peer < context.me for peer in seekers)
            if not choice or context.now - self._choice_since < settle + DEFERENCE * lower:
                return
            self.group, self.invited = context.new_group_id(), choice
            self._expires = context.now + INVITATION_LIFE * context.random.uniform(1, 1.5)
        if len(self._pledges) + 1 == len(self.invited):
            self._announce([seekers[member] for member in self.invited])

    def _choose(self, seekers: dict[str, Terms], unlinked: dict[str, tuple[str, ...]]) -> tuple[str, ...]:
        """The members in rank order, or nothing if there are too few."""
        me = self._context.me
        limit = MAX_MEMBERS if self._terms.elastic else self._terms.size or MAX_MEMBERS
        chosen = [me]
        ranks = {self._terms.rank}
        places = {peer: (not terms.primary, not terms.stand_in, peer) for peer, terms in seekers.items()}
        for peer in sorted(seekers.keys() - {me}, key=places.__getitem__):
            rank = seekers[peer].rank
            if len(chosen) == limit or (rank is not None and rank in ranks):
                continue
            if seekers[peer].primary and any(seekers[peer].clashes(seekers[member]) for member in chosen):
                continue
            if unlinked and any(m in unlinked.get(peer, ()) or peer in unlinked.get(m, ()) for m in chosen):
                continue
            chosen.append(peer)
            ranks.add(rank)
        if len(chosen) < max(seekers[member].least for member in chosen):
            return ()
        return tuple(sorted(chosen, key=lambda m: (seekers[m].rank or 0, places[m])))

    def _announce(self, terms: list[Terms]) -> None:
        """`terms` are those of the invited, in their order."""
        context = self._context
        if not self._terms.elastic and any(status.group for status in context.statuses.values()):
            context.actions.append(Warn("a group of this name is already full, so a second one has formed"))
        self.pledge = (context.me, self.group)
        primary = self.invited[0] if self._terms.elastic and (terms[0].primary or terms[0].stand_in) else ""
        view = View.first(self.group, self.invited, any(each.encrypt for each in terms), primary)
        context.send(self.invited, Decided(view))

    def _withdraw(self) -> None:
        self.group, self.invited = "", ()
        self._pledges.clear()
