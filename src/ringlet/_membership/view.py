"""The values that members agree on. A member is named by its member id."""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta, field

from ringlet._wire import Count, Packed
from ringlet._wording import setting

MAX_MEMBERS = 64
# Separates a subgroup's name from the id of the group that it is part of.
SUBGROUP = "/"

Members = Annotated[tuple[str, ...], Meta(max_length=MAX_MEMBERS)]


class Terms(Packed, frozen=True):
    """What a process asks of the group that it joins."""

    elastic: bool = False
    # Exact in a fixed group. None takes everyone who appears within the settling time.
    size: Count | None = None
    # The fewest members that this process will start with.
    least: Count = 2
    min_size: Count = 1
    fork: bool = False
    encrypt: bool = True
    # Set only where the user lists the nodes.
    rank: Count | None = None
    primary: bool = False
    # It is the primary while no member asks for that. Several may offer to stand in.
    stand_in: bool = False

    def conflict(self, other: "Terms") -> str:
        """Why a process on `other` terms cannot share a group with this one, or nothing if it can."""
        pairs: list[tuple[str, object, object]] = [("elastic", other.elastic, self.elastic)]
        if self.elastic:
            choice = {True: "fork", False: "wait"}
            pairs.append(("min_size", other.min_size, self.min_size))
            pairs.append(("on_quorum_loss", choice[other.fork], choice[self.fork]))
        else:
            pairs.append(("size", other.size, self.size))
        for name, theirs, ours in pairs:
            if theirs != ours:
                there, here = ("no " * (value is None) + setting(name, value) for value in (theirs, ours))
                return f"it has {there} and this process has {here}"
        if self.rank is not None and self.rank == other.rank:
            return f"it has rank={self.rank} too"
        return f"it has {setting('primary', True)} too" if self.clashes(other) else ""

    def clashes(self, other: "Terms | None") -> bool:
        """Whether both claim to be the primary. Ranks that the user lists overrule that claim."""
        return other is not None and all(terms.primary and terms.rank is None for terms in (self, other))


class Call(Packed, frozen=True):
    """The operation that a member has entered and not completed."""

    number: Count
    signature: int
    text: str = ""
    # One text per array. Sent only once a mismatch is suspected, as it can be long.
    leaves: tuple[str, ...] = ()
    # In a training loop: the index of the step, and whether the member has left that step's body.
    step: Count | None = None
    past_body: bool = False

    @property
    def in_body(self) -> bool:
        return self.step is not None and not self.past_body


class Cause(IntEnum):
    LEFT = 1
    # Its group gave way to one that is further on.
    DISSOLVED = 2
    EVICTED = 3
    # It ended a step without making all the operations that the others made in it.
    SKIPPED = 4


class Removal(Packed, frozen=True):
    """Why a member is not in a view. `text` ends a sentence about it, and is only for showing."""

    cause: Cause
    text: str


class View(Packed, frozen=True):
    """The group during one epoch."""

    group: str
    epoch: Count
    # In rank order. Empty once everyone has left, or the group has dissolved into another.
    members: Members
    # The last operation that each member completed before this epoch.
    done: tuple[Count, ...]
    # The ranks in ring order.
    order: tuple[Count, ...]
    encrypt: bool = True
    # Ends the pause at a step boundary. Only such a view adds members.
    release: bool = False
    joined: Members = ()
    # Why each member of the previous view is not in this one.
    removed: dict[str, Removal] = field(default_factory=dict)
    # If set, these members entered the next operation with these calls, and it fails for everyone.
    mismatch: dict[str, str] = field(default_factory=dict)
    # The group that this one forked from, in the view that forks.
    parent: str = ""
    # Rank 0, if that is the primary of an elastic group.
    primary: str = ""

    def __post_init__(self) -> None:
        size = len(self.members)
        if len(set(self.members)) != size or len(self.done) != size:
            raise ValueError("a view lists each member once, with its last operation")
        if sorted(self.order) != list(range(size)):
            raise ValueError("a view's ring holds each rank once")
        if self.primary and self.members[:1] != (self.primary,):
            raise ValueError("a view's primary is its rank 0")

    @classmethod
    def first(cls, group: str, members: tuple[str, ...], encrypt: bool, primary: str = "") -> "View":
        size = len(members)
        return cls(group, 0, members, (0,) * size, tuple(range(size)), encrypt, primary=primary)

    @property
    def ring(self) -> tuple[str, ...]:
        return tuple(self.members[rank] for rank in self.order)

    def skippers(self) -> list[str]:
        return [member for member, removal in self.removed.items() if removal.cause is Cause.SKIPPED]

    def holders(self) -> tuple[str, ...]:
        """The members that completed the latest operation, and so hold its result."""
        latest = max(self.done)
        return tuple(m for m, done in zip(self.members, self.done, strict=True) if done == latest)
