"""All that the loop's decisions need from outside. A real process supplies it, and so does the simulator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from ringlet._group.runner import Runner
from ringlet._membership.driver import Driver, GroupHandle
from ringlet._membership.view import Members, View
from ringlet._settings import Settings
from ringlet._state.summary import Summary
from ringlet._wire import Count, Packed


class LoopProgress(Packed, frozen=True):
    """How far a state has been trained."""

    step: Count = 0
    # Names the run by the digest of the state that it began with. Empty if it has not begun, or is unknown.
    run: str = ""


class Checkpoint(Packed, frozen=True):
    progress: LoopProgress
    finite: bool
    path: str


class Peers(Protocol):
    """The group, through any number of memberships. Its collectives raise what `Runner.run` raises."""

    node: Driver
    settings: Settings

    def runner(self) -> Runner | None:
        """None until this process is admitted."""

    def attach(self, membership: GroupHandle | None) -> None:
        """Run later operations in this membership. The last one has ended."""

    def set_schema(self, owner: object, schema: str) -> None:
        """Say what state this process can give and take. Only the latest `owner` can set it to none."""

    def barrier(self) -> None: ...

    def all_gather(self, payload: bytes) -> dict[str, bytes]:
        """Each contributor's payload, in rank order. Their lengths may differ."""

    def finish_operations(self) -> None:
        """Wait for the non-blocking collectives that were started."""

    def drop_messages(self, keep: Members) -> None:
        """Drop the unreceived messages of all other senders."""

    def wait_to_enter(self, condition: Callable[[], object], timeout: float) -> None:
        """Raises `JoinTimeout`, with what stands in the way."""

    def note_step(self, index: int, count: int) -> None: ...


class Replica(Protocol):
    """This process's copy of the training state, with its checkpoints."""

    schema: str
    progress: LoopProgress

    def begin_step(self, members: Members) -> None: ...
    def end_step(self, contributors: Members) -> None: ...

    def align(self) -> None:
        """Make equal what the members have let differ between steps. It may run collectives."""

    def reach(self, step: int, view: View) -> None:
        """The state is now that of a whole step, and of `progress.run`."""

    def spoil(self) -> None:
        """The state is that of no step: this member has left out a part of one."""

    def digest(self) -> bytes:
        """Of all that is shared."""

    def summary(self) -> Summary:
        """Of the part that must stay equal on all members."""

    def non_finite(self) -> list[str]: ...

    def fingerprint(self) -> bytes:
        """Of the program and settings that this process was started with."""

    def differences(self, fingerprint: bytes) -> list[str]: ...

    def overridden(self) -> list[str]:
        """Phrases on the settings that loading has changed."""

    def newest_checkpoint(self) -> Checkpoint | None:
        """Raises `MismatchError` if it does not fit."""

    def load_checkpoint(self) -> None:
        """The one that `newest_checkpoint` gave."""

    def settle(self, view: View) -> None:
        """The members have met, and will go on from the state as it is."""

    def save(self, step: int, view: View, *, last: bool) -> None: ...

    def rescue(self) -> None:
        """Save the last whole step, if there are checkpoints."""

    def close(self, *, for_good: bool) -> None:
        """Stop serving, and finish writing. Unless `for_good`, `rescue` may follow."""

    def serving(self, key: str) -> AbstractContextManager[None]:
        """Give the state to whoever asks for it by `key`. It must not change meanwhile."""

    def fetch(self, donor: str, key: str) -> None:
        """Take the donor's state and progress. Raises `OSError` or `MismatchError`, with both unchanged."""

    def fetch_frozen(self, donor: str) -> None:
        """Take the frozen entries that differ, while the donor trains. Raises as `fetch` does."""
