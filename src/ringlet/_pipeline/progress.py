"""What the program asks for, and how far the members have come with it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.recovery.snapshots import Version
from ringlet._wire import Count, Packed

# Where a program is: the last step that was reported to it, and the calls that it has made since.
Position = tuple[Count, Count]


@dataclass(frozen=True)
class Job:
    batches: Callable[[int], Iterable[Any]]
    validation: Sequence[Any]
    lr: Callable[[int], float]
    weight_decay: float
    max_grad_norm: float | None
    seed: int
    split: str
    compression: str | None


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
