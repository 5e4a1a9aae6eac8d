"""What the elastic loop needs of the place where its checkpoints are kept."""

from pathlib import Path
from typing import Protocol

from ringlet._checkpoints.file import Label
from ringlet._state.state import State


class Stored(Protocol):
    """One checkpoint."""

    path: Path
    step: int
    #: Names the state that its run began with. Empty if that is unknown.
    run: str

    @property
    def finite(self) -> bool: ...

    def check(self, state: State) -> None:
        """Raise MismatchError if it cannot be loaded into `state`."""

    def load(self, state: State) -> None: ...

    def close(self) -> object:
        """The members have met, and it will not be loaded after this."""


class Store(Protocol):
    """`Checkpoints` documents each method. The elastic Trainer has a store of Trainer's own folders."""

    def newest(self) -> Stored | None: ...

    def load_local(self, state: State, step: int, owner: str, *, run: str, rank: int | None) -> object: ...

    def mark(self, state: State, label: Label) -> None: ...

    def save(self, state: State, label: Label, *, background: bool) -> None: ...

    def forget(self) -> None: ...

    def rescue(self) -> object: ...

    def wait(self) -> None: ...

    def close(self) -> None: ...
