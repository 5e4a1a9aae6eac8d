"""How a node enters an elastic group that is already running.

It takes the state before it becomes a member. So every voter holds the model, and a candidate that fails
midway cannot leave a healthy single member in a two-node tie.
"""

from ringlet._membership.context import Context
from ringlet._membership.messages import Loading, Offer, Ready, Status
from ringlet._membership.view import Terms, View


class Candidacy:
    def __init__(self, context: Context, terms: Terms, former: View | None, not_before: float) -> None:
        self._context = context
        self._terms = terms
        # The last view known of the group that this node was in. Older news of that group is stale.
        self._former = former
        self._not_before = not_before
        # The running group, as one of its members describes it.
        self.target: Status | None = None
        # The latest offer and its donor, until the driver has tried it.
        self.offer: tuple[str, Offer] | None = None
        # The offer whose state is loaded. Only a view of that boundary can admit this node.
        self.loaded: Offer | None = None
        # While the driver is taking the state: when it last got further.
        self.loading_at: float | None = None
        self._next_reminder = 0.0
        # The peers whose status was known at the last event.
        self._in_touch: set[str] = set()

    def unreached(self) -> list[str]:
        """The members of the target that this node has no link to."""
        members = self.target.members if self.target else ()
        return [m for m in members if m != self._context.me and not self._context.liveness.up(m)]

    def wants(self) -> str:
        if self.target is None or self._context.now < self._not_before:
            return ""
        if any(member not in self._awaited() for member in self.unreached()):
            return ""
        if self._context.other_primary(self._terms):
            return ""
        return self.target.group

    def advance(self, schema: str) -> None:
        statuses = self._context.statuses
        running = [status for status in (self._awaited() | statuses).values() if self._is_running(status)]
        # A group that may be admitting this node counts on its vote, so it is not left for another.
        awaited = self.loaded and (self.loaded.group, self.loaded.step)
        self.target = max(
            running,
            key=lambda s: (
                (s.group, s.parked) == awaited,
                s.schema == schema,
                bool(s.schema),
                s.group,
                s.epoch,
            ),
            default=None,
        )
        if self._in_touch != statuses.keys():  # A link that broke may have lost what was said on it.
            self._in_touch, self._next_reminder = set(statuses), 0.0
            if self.loaded:
                self._say_ready(self.loaded)
        now, liveness = self._context.now, self._context.liveness
        if self.loading_at is not None and self._next_reminder <= now < self.loading_at + liveness.stall:
            self._next_reminder = now + liveness.silence / 4
            self.say_loading()

    def say_loading(self, refusal: str = "") -> None:
        if self.target:
            self._context.send(self.target.members, Loading(self.target.group, refusal))

    def receive(self, sender: str, offer: Offer) -> None:
        if self.loaded == offer:
            self._say_ready(offer)
        elif not (self.loaded and self.loaded.group == offer.group and self.loaded.done > offer.done):
            self.offer = (sender, offer)

    def take_offer(self) -> tuple[str, Offer] | None:
        """The driver is about to overwrite the state, so what was loaded before no longer counts."""
        offer, self.offer = self.offer, None
        if offer is None or self.target is None or offer[1].group != self.target.group:
            return None
        if offer[1] == self.loaded:
            self._say_ready(offer[1])
            return None
        self.loaded = None
        return offer

    def load(self, offer: Offer) -> None:
        self.loaded = offer
        self._say_ready(offer)

    def is_admitted_by(self, view: View) -> bool:
        if self.loaded is None or self._context.me not in view.joined:
            return False
        return (view.group, max(view.done, default=0)) == (self.loaded.group, self.loaded.done)

    def _awaited(self) -> dict[str, Status]:
        """The peers whose dropout is waited out, so that the group stays paused for this node."""
        return self._context.dropouts if self.loaded or self.loading_at is not None else {}

    def _is_running(self, status: Status) -> bool:
        if not status.members or status.terms is None or self._terms.conflict(status.terms):
            return False
        former = self._former
        return not (former and former.group == status.group and status.epoch < former.epoch)

    def _say_ready(self, offer: Offer) -> None:
        reach = self._context.liveness.connected()
        members = [peer for peer, status in self._context.statuses.items() if status.group == offer.group]
        terms = self._terms
        ready = Ready(offer.group, offer.done, reach, terms.encrypt, terms.primary, terms.stand_in)
        self._context.send(members, ready)
