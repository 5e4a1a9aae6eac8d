"""The loop's `Replica` in a real process: the user's state, with its transfers and checkpoints."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import msgspec

from ringlet._checkpoints.checkpoints import Checkpoints
from ringlet._checkpoints.file import Label
from ringlet._errors import MismatchError
from ringlet._group.engine import Engine
from ringlet._membership.view import Members, View
from ringlet._network.security.records import decode
from ringlet._participant import participant_of
from ringlet._state.snapshot import Snapshot
from ringlet._state.state import State
from ringlet._state.summary import Summary
from ringlet._text import printable
from ringlet._training.loop.fingerprint import Fingerprint, differences, fingerprint
from ringlet._training.loop.ports import Checkpoint, LoopProgress
from ringlet._transfer import Download, Spool
from ringlet._wire import Packed

# The key under which a member serves its frozen entries for as long as its loop runs.
FROZEN = "frozen"


class Stored(Protocol):
    """One checkpoint of a `Store`."""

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


class Store:
    """Where the loop's checkpoints are kept. This one keeps none, and `Checkpoints` documents each method."""

    def newest(self) -> Stored | None:
        return None

    def load_local(self, state: State, step: int, owner: str, *, run: str, rank: int | None) -> None: ...
    def mark(self, state: State, label: Label) -> None: ...
    def save(self, state: State, label: Label, *, background: bool) -> None: ...
    def forget(self) -> None: ...
    def rescue(self) -> None: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...


class Cover(Packed, frozen=True):
    """The manifest of a state's transfer."""

    progress: LoopProgress
    manifest: bytes


class LiveReplica:
    """Belongs to one loop, and to the thread that runs it."""

    def __init__(self, engine: Engine, state: State, checkpoints: Store | Checkpoints | None) -> None:
        self._node, self._transfers = engine.node, engine.transfers
        self._state, self._checkpoints = state, checkpoints or Store()
        self._participants = list(filter(None, map(participant_of, state.objects)))
        self.schema, self.progress = state.schema(), LoopProgress()
        self._settings = state.settings()
        self._fingerprint = fingerprint(
            state.objects, self._settings, self._node.fingerprint_key, state.stream_positions()
        )
        self._owner = f"{self._node.transport.info.machine[:8]}-{self._node.id}"
        self._saved: Stored | None = None
        self._frozen: Snapshot | None = None
        # It outlasts a failed transfer, so that the next donor sends only the rest.
        self._spool = Spool()

    def begin_step(self, members: Members) -> None:
        for participant in self._participants:
            participant.begin_step(members, self._node.id)

    def end_step(self, contributors: Members) -> None:
        for participant in self._participants:
            participant.end_step(contributors)

    def align(self) -> None:
        for participant in self._participants:
            participant.align()

    def reach(self, step: int, view: View) -> None:
        self.progress = LoopProgress(step, self.progress.run)
        self._checkpoints.mark(self._state, self._label(step, view))

    def spoil(self) -> None:
        self._checkpoints.forget()

    def digest(self) -> bytes:
        return self._state.snapshot().digest()

    def summary(self) -> Summary:
        return self._state.summary()

    def non_finite(self) -> list[str]:
        return self._state.non_finite()

    def fingerprint(self) -> bytes:
        return msgspec.msgpack.encode(self._fingerprint)

    def differences(self, fingerprint: bytes) -> list[str]:
        return differences(self._fingerprint, decode(fingerprint, Fingerprint))

    def overridden(self) -> list[str]:
        loaded = self._state.settings()
        return [
            printable(f"{name} is {loaded[name]}, not {own}")
            for name, own in self._settings.items()
            if loaded.get(name, own) != own
        ]

    def newest_checkpoint(self) -> Checkpoint | None:
        if not (saved := self._checkpoints.newest()):
            return None
        try:
            saved.check(self._state)
        except MismatchError as error:
            raise MismatchError(
                f"cannot resume from its checkpoint of step {saved.step}, {printable(str(saved.path), 500)}. "
                f"{error} To start afresh, give checkpoint= another directory."
            ) from None
        self._saved = saved
        return Checkpoint(LoopProgress(saved.step, saved.run), saved.finite, str(saved.path))

    def load_checkpoint(self) -> None:
        assert self._saved is not None
        self.spoil()
        self._saved.load(self._state)
        self.progress = LoopProgress(self._saved.step, self._saved.run)

    def settle(self, view: View) -> None:
        if self._frozen is None:
            label = self._label(self.progress.step, view)
            self._checkpoints.load_local(self._state, label.step, self._owner, run=label.run, rank=label.rank)
        if self._saved:
            self._saved.close()
        self._saved, self._frozen = None, self._state.frozen()
        if any(leaf.adapter.is_tied_to_thread(leaf.array) for leaf, *_ in self._frozen.groups.values()):
            self._frozen = State({}).frozen()  # They go in the pause, as Apple's GPU is busy until then.
        self._transfers.offer(FROZEN, self._frozen)

    def save(self, step: int, view: View, *, last: bool) -> None:
        self._checkpoints.save(self._state, self._label(step, view), background=not last)

    def rescue(self) -> None:
        self._checkpoints.rescue()

    def close(self, *, for_good: bool) -> None:
        self._spool.clear()
        self._transfers.withdraw(FROZEN, self._frozen)
        if for_good:
            checkpoints, self._checkpoints = self._checkpoints, Store()
            checkpoints.close()
        else:
            self._checkpoints.wait()

    def serving(self, key: str) -> AbstractContextManager[None]:
        snapshot = self._state.snapshot()
        snapshot.manifest = msgspec.msgpack.encode(Cover(self.progress, snapshot.manifest))
        return self._transfers.serving(key, snapshot)

    def fetch(self, donor: str, key: str) -> None:
        download = Download(self._node, donor, key)
        manifest, entries = download.describe()
        cover: Cover = decode(manifest, Cover)
        download.fetch(self._state.missing(cover.manifest, entries), self._spool)
        self.spoil()
        with self._spool:
            self._state.load(cover.manifest, entries, self._spool.read_into)
        self.progress = taken = cover.progress
        if taken.run:  # This may be the only copy by the time that the donor dies.
            self._checkpoints.mark(self._state, Label(taken.step, run=taken.run, owner=self._owner))

    def fetch_frozen(self, donor: str) -> None:
        if self._state.frozen().entries:  # Hashing them now keeps that out of the pause too.
            download = Download(self._node, donor, FROZEN)
            _, entries = download.describe()
            download.fetch(self._state.missing_frozen(entries), self._spool)
            with self._spool:
                self._state.load_frozen(entries, self._spool.read_into)

    def _label(self, step: int, view: View) -> Label:
        rank = view.members.index(self._node.id) if self._node.id in view.members else None
        return Label(step, view.group, view.epoch, self.progress.run, self._owner, rank)
