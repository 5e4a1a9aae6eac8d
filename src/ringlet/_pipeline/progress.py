"""How far a run has come."""

import re
from collections.abc import Iterable
from enum import IntEnum

from ringlet._pipeline.planning.plan import Plan
from ringlet._wire import Count, Packed

FOLDER = re.compile(r"step-(\d{8,18})-([0-9a-f]{12})-([0-9a-f]{12})")
# Where a program is: the last step that was reported to it, and the calls that it has made since.
Position = tuple[Count, Count]


class Version(Packed, frozen=True, order=True):
    """The weights after a step. A replayed step may round otherwise, so the attempt that made it is named."""

    step: Count
    #: Names one start of the job, which lasts as long as any of its members.
    run: str = ""
    tag: str = ""

    def __post_init__(self) -> None:
        if (self.step or self.run or self.tag) and not FOLDER.fullmatch(self.folder):
            raise ValueError("not a version")

    @property
    def folder(self) -> str:
        return f"step-{self.step:08d}-{self.run}-{self.tag}"


INITIAL = Version(0)


class Report(Packed, frozen=True):
    """A step that the group has made."""

    #: Counts from 1.
    step: Count
    loss: float
    #: Of a language model, without padding. Examples, for a sequence of modules.
    tokens: Count
    members: Count
    split: str
    seconds: float
    #: Before clipping.
    grad_norm: float


class Progress(Packed, frozen=True):
    """The same on every member. A newcomer takes it from one that was there."""

    run: str
    #: The checkpoint that this run started from, and the weights now. After a loss those may be of an
    #: earlier step than the run has reached, which is the number of `losses`.
    origin: Version
    version: Version
    losses: list[float]
    position: Position = (0, 0)
    report: Report | None = None
    #: The latest plan whose units were loaded.
    plan: Plan | None = None
    #: Whether `origin` was trained at another rate.
    new_rate: bool = False

    def newest(self, versions: Iterable[Version]) -> Version:
        """Of this run's. What other starts of the job have made after its origin is another history."""
        own = (v for v in versions if v.step <= (len(self.losses) if v.run == self.run else self.origin.step))
        return max(own, key=lambda each: (each.step, each == self.version), default=INITIAL)


class Wish(IntEnum):
    """What a member's user has asked for."""

    STAY = 0
    LEAVE = 1
    #: Every member leaves.
    STOP = 2


class Stopped(KeyboardInterrupt):
    """This member has left the run as it was asked to. To a program that is the same as Ctrl-C."""
