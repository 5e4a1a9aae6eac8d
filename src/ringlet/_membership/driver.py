"""The membership protocol as the rest of ringlet uses it: methods, and no field that can be written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar

from ringlet._membership.actions import Ended
from ringlet._membership.core import Core
from ringlet._membership.messages import Offer, Status
from ringlet._membership.view import Call, Terms, View

T = TypeVar("T")


class GroupHandle(Protocol):
    """This node's place in one group, as `Membership` documents it.

    Any thread may read it. Changes go through `Driver.post` or `Driver.call`; `complete` needs only the lock,
    and `finished` not even that.
    """

    calm: bool
    finished: int

    @property
    def view(self) -> View: ...
    @property
    def released(self) -> View: ...
    @property
    def terms(self) -> Terms: ...
    @property
    def others(self) -> tuple[str, ...]: ...
    @property
    def leavers(self) -> Mapping[str, int]: ...
    @property
    def frozen(self) -> bool: ...
    @property
    def parked(self) -> int | None: ...
    @property
    def pause_wanted(self) -> bool: ...
    @property
    def skippers(self) -> Set[str]: ...
    @property
    def loading(self) -> Mapping[str, float]: ...
    @property
    def ended(self) -> Ended | None: ...

    def report_calls_with(self, describe: Callable[[bool], Call | None]) -> None: ...
    def is_running(self, view: View | None, number: int) -> bool: ...
    def complete(self, number: int, epoch: int) -> bool: ...
    def take_mismatch(self, number: int) -> dict[str, str] | None: ...
    def leaver_before(self, number: int) -> str | None: ...
    def compare_call(self, epoch: int, theirs: Call) -> bool: ...
    def link_failed(self, epoch: int, peer: str, how: str) -> None: ...
    def link_troubles(self) -> dict[str, str]: ...
    def calls_differ(self, epoch: int) -> None: ...
    def freeze(self) -> None: ...
    def park(self, step: int) -> None: ...
    def unparked(self) -> list[str]: ...
    def leave(self) -> None: ...
    def can_be_let_go(self) -> bool: ...


class Search(NamedTuple):
    """How the search for a group stands."""

    terms: Terms | None
    active: bool
    # The group that the last search led to, even if that has ended.
    entered: GroupHandle | None
    # Founding: whether this node has pledged itself, and the links that those whom it invited lack.
    pledged: bool
    unlinked: Mapping[str, tuple[str, ...]]
    # Joining: the running group, its members that cannot be reached, and whether it has offered its state.
    target: Status | None
    unreached: Sequence[str]
    offered: bool
    # A peer that claimed to be the primary, as this node does.
    other_primary: str


class Health(NamedTuple):
    up: bool
    # For how many seconds an answer has been overdue, and what is wrong, as the rest of a sentence.
    quiet_for: float
    trouble: str
    status: Status | None


class Driver(ABC):
    """Feeds a core with events: `Node` from sockets, and the simulator from its models.

    Any thread may call these methods. The ones that change something wait for the driver's thread, so they
    must not be called under `lock` unless they say that they do not wait.
    """

    lock: AbstractContextManager[object]

    def __init__(self, core: Core) -> None:
        self.id, self._core = core.context.me, core

    @abstractmethod
    def post(self, change: Callable[..., object], *arguments: object) -> None:
        """Make a change soon, on the driver's thread."""

    @abstractmethod
    def call(self, change: Callable[[], T]) -> T:
        """Make a change on the driver's thread, and wait until it is done."""

    @abstractmethod
    def wait(self, condition: Callable[[], T | None], check: Callable[[], None] = lambda: None) -> T:
        """Return the first true value of `condition`. Both functions run under the lock, and may raise."""

    @abstractmethod
    def name(self, member: str) -> str:
        """How a member is named to the user."""

    def names(self, members: Iterable[str]) -> str:
        return ", ".join(map(self.name, members))

    def now(self) -> float:
        """Seconds on a clock that leaves out this process's own pauses."""
        return self._core.liveness.now

    def membership(self) -> GroupHandle | None:
        return self._core.membership

    def memberships(self) -> Sequence[GroupHandle]:
        """The group and the subgroups that have not ended."""
        with self.lock:
            return self._core.memberships()

    def connected(self) -> tuple[str, ...]:
        with self.lock:
            return self._core.liveness.connected()

    def health(self, peer: str) -> Health:
        with self.lock:
            liveness, status = self._core.liveness, self._core.context.statuses.get(peer)
            return Health(liveness.up(peer), liveness.quiet_for(peer), liveness.trouble(peer), status)

    def search(self) -> Search:
        with self.lock:
            core, founding, candidacy = self._core, self._core.founding, self._core.candidacy
            return Search(
                core.terms,
                founding is not None,
                core.entered,
                *((bool(founding.pledge), dict(founding.unlinked)) if founding else (False, {})),
                candidacy.target if candidacy else None,
                candidacy.unreached() if candidacy else (),
                bool(candidacy and candidacy.offer),
                founding.other_primary if founding else "",
            )

    def seek(self, terms: Terms) -> None:
        self.call(lambda: self._core.seek(terms))

    def stop_seeking(self) -> None:
        self.call(self._core.stop_seeking)

    def add_subgroup(self, view: View) -> GroupHandle:
        """Enter a fixed group whose first view each of its members works out for itself."""
        return self.call(lambda: self._core.add_subgroup(view))

    def order_rings_with(self, arrange: Callable[[Sequence[str]], Sequence[str]]) -> None:
        """`arrange` gives the best ring for members in their present order. Call before the driver starts."""
        self._core.context.arrange = arrange

    def probe(self, peers: Iterable[str]) -> None:
        """Ping these peers, so that a stopped process is noticed. Does not wait."""
        self.post(self._core.context.probe, peers)

    def set_schema(self, schema: str) -> None:
        """Name the shape of the state that this node can give and take, or none. Does not wait."""
        self.post(setattr, self._core, "schema", schema)

    def set_repeatable(self, repeatable: bool) -> None:
        """Say whether the program's steps come out the same in any group. Does not wait."""
        self.post(setattr, self._core.context, "repeatable", repeatable)

    def take_offer(self) -> tuple[str, Offer] | None:
        """The latest offer of a group's state, and its donor. What was loaded before stops counting."""
        return self.call(lambda: self._core.candidacy.take_offer() if self._core.candidacy else None)

    def state_loaded(self, offer: Offer) -> None:
        self.call(lambda: self._core.candidacy.load(offer) if self._core.candidacy else None)

    def note_loading(self) -> None:
        """A candidate has got further with taking the state, so its group should wait. Does not wait."""
        with self.lock:
            if candidacy := self._core.candidacy:
                candidacy.loading_at = self.now()

    def stop_loading(self, refusal: str = "") -> None:
        """`refusal` tells the group why its state does not fit."""

        def stop() -> None:
            if candidacy := self._core.candidacy:
                candidacy.loading_at = None
                if refusal:
                    candidacy.say_loading(refusal)

        self.call(stop)
