"""What a node tells `ringlet status` and `ringlet doctor` about itself."""

import time
from collections import deque

from msgspec import field

from ringlet._membership.actions import Ended, Installed
from ringlet._membership.view import SUBGROUP, Terms
from ringlet._node.member import Member
from ringlet._node.node import News, Node
from ringlet._telemetry.stats import Metrics
from ringlet._topology.cluster import ClusterTopology, Link
from ringlet._wire import Packed

MAX_EVENTS = 8
# The step rate is that of this many steps.
RATE_STEPS = 50
_HOLDUPS = {
    "waiting": "out of the group, and looking for it",
    "paused": "paused for a machine to join",
    "recovering": "agreeing on who is left",
}


class Event(Packed, frozen=True):
    # An age, as clocks may differ.
    seconds_ago: float
    text: str


class Load(Packed, frozen=True):
    """Of the last seconds: the part that went on moving data, and the bits sent per second of that."""

    wire_share: float = 0.0
    bits_per_second: int = 0


class Course(Packed, frozen=True):
    """What a program has told of its run."""

    steps: int | None = None
    loss: float | None = None
    # What it does in place of making new steps, such as "validating".
    activity: str = ""


class Report(Packed, frozen=True):
    # None while it is not looking for a group.
    terms: Terms | None = None
    # Empty while it has none. `members` are then the nodes that it is connected to, and itself.
    group: str = ""
    epoch: int = 0
    state: str = "waiting"  # or running, paused, recovering
    members: tuple[Member, ...] = ()
    # Places in `members`, and the links between neighbours in that ring.
    ring: tuple[int, ...] = ()
    links: tuple[Link, ...] = ()
    step: int | None = None
    steps_per_second: float | None = None
    # The members that hold up the operation in progress, each with what is known of why.
    waiting_for: dict[str, str] = field(default_factory=dict)
    # The entries of `peers` that gave no answer, and why.
    unanswered: dict[str, str] = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    metrics: Metrics = Metrics()
    load: Load = Load()
    # The part of a model that it trains, in words.
    stage: str = ""
    course: Course = Course()


class Journal:
    """The recent past of a node: its steps, and who came and went."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._steps: deque[tuple[float, int]] = deque(maxlen=RATE_STEPS)
        self._events: deque[tuple[float, str]] = deque(maxlen=MAX_EVENTS)
        self.stage: str | None = None
        self.course = Course()
        node.listeners.append(self._note)

    def step(self, index: int) -> None:
        """The group has completed `index` steps. From the thread that runs the loop."""
        if self._steps and self._steps[-1][1] == index and self.stage is not None:
            return
        if self._steps and self._steps[-1][1] != index - 1:
            self._steps.clear()
        self._steps.append((time.monotonic(), index))

    def report(self, laggards: list[str], topology: ClusterTopology, metrics: Metrics, load: Load) -> Report:
        """On the node's thread."""
        membership, now = self._node.membership(), time.monotonic()
        ring = tuple(topology.nodes.index(member) for member in topology.ring_order())
        hops = {frozenset(hop) for hop in zip(ring, ring[1:] + ring[:1], strict=True)}
        steps = self._steps.copy()
        return Report(
            terms=self._node.search().terms,
            group=membership.view.group if membership else "",
            epoch=membership.view.epoch if membership else 0,
            state=self._state(),
            members=topology.nodes,
            ring=ring,
            links=tuple(link for link in topology.links if frozenset(link.ends) in hops),
            step=steps[-1][1] if steps else None,
            steps_per_second=_rate(steps, now),
            waiting_for=self._waiting_for(laggards),
            unanswered={str(entry): why for entry, why in self._node.finder.unanswered.items() if why},
            events=tuple(Event(now - then, text) for then, text in self._events),
            metrics=metrics,
            load=load,
            stage=self.stage or "",
            course=self.course,
        )

    def holdup(self) -> str:
        """Under the node's lock."""
        state = self._state()
        if late := self._waiting_for([]):
            return "waiting for " + "; ".join(f"{self._node.name(m)}, which {why}" for m, why in late.items())
        return _HOLDUPS.get(state, self.course.activity) if self._node.search().terms else ""

    def _state(self) -> str:
        if (membership := self._node.membership()) is None:
            return "waiting"
        return "paused" if membership.parked is not None else "recovering" if membership.frozen else "running"

    def _waiting_for(self, laggards: list[str]) -> dict[str, str]:
        membership = self._node.membership()
        late = dict.fromkeys(laggards, "has not made the call yet")
        for member in membership.others if membership else ():
            if not (health := self._node.health(member)).up or health.quiet_for >= 1:
                late[member] = health.trouble
        return late

    def _note(self, news: News) -> None:
        for text in changes(self._node, news):
            self._events.append((time.monotonic(), text))


def changes(node: Node, news: News) -> list[str]:
    """Who came and went, in words that read the same on any machine."""

    def name(member: str) -> str:
        return node.member(member).name

    match news:
        case Installed(view) if SUBGROUP not in view.group:
            founded = view.epoch == 0 or view.parent
            return [
                *([f"formed by {', '.join(map(name, view.members))}"] if founded else []),
                *(f"{name(member)} {removal.text}" for member, removal in view.removed.items()),
                *(f"{name(member)} joined" for member in view.joined),
            ]
        case Ended(group, _, reason) if SUBGROUP not in group:
            return [f"{name(node.id)} is out of the group: {reason}"]
    return []


def _rate(steps: deque[tuple[float, int]], now: float) -> float | None:
    if len(steps) < 2:
        return None
    count, span = len(steps) - 1, steps[-1][0] - steps[0][0]
    # A step that is overdue counts, so that the rate of a stuck job falls.
    span += max(0.0, now - steps[-1][0] - span / count)
    return count / span if span else None
