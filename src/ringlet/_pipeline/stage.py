"""All that the pipeline's decisions need of a framework. torch supplies it, and so does the simulator."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import Version
from ringlet._pipeline.running.attempts import Attempt
from ringlet._wire import Count, Packed


class Part(Packed, frozen=True):
    """One member's part in a step."""

    #: What must be equal on all.
    facts: dict[str, str]
    #: Of the whole step.
    tokens: Count
    loss: float
    squared_norm: float
    seconds: float
    #: What this member has run.
    micro_batches: Count
    own_tokens: Count = 0


class Shard(Protocol):
    """The units in this machine's memory, with the optimiser's state. For one thread at a time."""

    #: Which step the units are at. None while they are not all at one.
    version: Version | None

    @property
    def units(self) -> list[int]: ...

    def fetch(self, units: Iterable[int], *, initial: bool) -> None:
        """Get the frozen weights onto this disk, and the `initial` ones. It may run beside a step."""

    def keep(self, units: Iterable[int], version: Version) -> None:
        """Free the other units, and forget what is of another version."""

    def load_frozen(self, units: Iterable[int], streamed: Collection[int]) -> None:
        """Those that are `streamed` leave their weights in the files."""

    def load_state(self, unit: int, file: Path | None) -> None:
        """Without a file, as it is before the first step. Raises `OSError` if the file is damaged."""

    def capture(self, unit: int, *, copy: bool) -> Callable[[Path], None]:
        """What writes the unit's state to a file. With a `copy` it may run later, on another thread."""


class Stage(Protocol):
    """Computes this member's share of a plan. Every member makes each call, even one that stands by.

    Those that a step is made of come first, in their order. A method that sends to other stages may
    raise `MemberLost`, once it has made all of its collectives. The others may raise `AttemptFailed`.
    """

    @property
    def shard(self) -> Shard: ...

    def begin_step(self, attempt: Attempt, plan: Plan, index: int) -> None: ...

    def accumulate(self, attempt: Attempt, plan: Plan) -> Part:
        """Run forward and backward. It sends."""

    def combine(self, attempt: Attempt, plan: Plan, parts: Mapping[str, Part]) -> float:
        """Complete the gradient, and return its norm, which must be the same on all members."""

    def undo_step(self) -> None:
        """In place of `update`."""

    def update(self, version: Version, norm: float) -> None:
        """Apply the gradient, which makes the shard that of `version`."""

    def align(self, attempt: Attempt, plan: Plan) -> None:
        """Before any of the tasks below: make equal what the members have let differ."""

    def evaluate(self, attempt: Attempt, plan: Plan) -> float:
        """This member's share of the validation loss. It sends."""

    def generate(
        self, attempt: Attempt, plan: Plan, prompt: list[int], most: int, stop: list[int]
    ) -> list[int]:
        """The tokens that follow the prompt, or none if another member has them. It sends."""

    def gather(
        self, attempt: Attempt, plan: Plan, taken: Mapping[str, int], write: Callable[[str, Any], None] | None
    ) -> None:
        """Give the trained tensors to the members in `taken`, past the number that each has. It sends."""
