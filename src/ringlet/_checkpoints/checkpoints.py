"""Saves the state while training goes on, and when it is interrupted."""

import os
import time
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from functools import partial
from pathlib import Path

from ringlet._checkpoints import file as checkpoint_file
from ringlet._checkpoints.directory import Directory
from ringlet._checkpoints.disk import replacing
from ringlet._checkpoints.file import Label, Saved
from ringlet._checkpoints.local_files import LocalFiles, traits_of
from ringlet._checkpoints.savepoints import Kept, Savepoints
from ringlet._log import log
from ringlet._network.tasks import in_thread
from ringlet._state.savepoint import Savepoint
from ringlet._state.snapshot import Snapshot
from ringlet._state.state import State
from ringlet._text import listed, shown

# A smaller file is on disk before `save` returns: a thread would take about as much from training.
_BACKGROUND_BYTES = 1 << 20
_REPORT_EVERY = 10.0


class _Torn(Exception):
    """Frozen arrays, which are not copied, changed while they were being saved."""


class Checkpoints:
    """Owns one member's writes to `directory`, and its savepoints. For the thread that trains.

    Makes the directory if need be, and raises ValueError if it cannot be listed and written to. A disk that
    fails later gets a warning, and the earlier files stay. Any other error of a write in the background is
    raised by the next call.
    """

    def __init__(self, directory: str | os.PathLike[str], save_frozen: bool = True) -> None:
        if not os.fspath(directory):
            raise ValueError("The checkpoint directory is an empty string. Give a path, or None.")
        path = Path(directory).expanduser().absolute()
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError("it is read-only, or this user lacks permission")
            self._directory = Directory(path)
        except OSError as error:
            raise ValueError(f"Cannot keep checkpoints in {shown(path)}: {error}.") from None
        self._locals = LocalFiles(path / "ringlet-local")
        self._save_frozen, self._pid = save_frozen, os.getpid()
        self._savepoints = Savepoints()
        self._writing: Future[Path | None] | None = None
        self._on_disk: Label | None = None  # The last that was written, or found by `newest`.
        self._torn = self._spoilt = False
        self._marked: tuple[State, int] | None = None  # With the step in flight.
        self._loads = 0
        self._between_steps: Label | None = None  # Set while the live state is known to be whole.

    def save(self, state: State, label: Label, *, background: bool = True) -> None:
        """Store the state with which the label's step begins, after any write that is still going on.

        If memory allows, it returns once the arrays that are not frozen have been copied.
        """
        self._marked, self._between_steps = (state, label.step), label
        self.wait()
        self._note_loads(state)
        self._torn = False
        savepoint = state.savepoint()
        size = savepoint.nbytes(with_frozen=self._save_frozen)
        background = background and size >= _BACKGROUND_BYTES and not savepoint.is_tied_to_thread
        if background and self._savepoints.copy(savepoint, label):
            write = partial(self._write, state, label, savepoint, *savepoint.snapshots())
            # No daemon, so a program that ends without `close` still finishes its checkpoint.
            self._writing = in_thread(write, "ringlet-checkpoint", daemon=False)
        else:
            self._write(state, label, savepoint, *savepoint.snapshots())
        self._between_steps = None

    def mark(self, state: State, label: Label) -> None:
        """Note that the label's step begins with `state`, for `rescue`. It mostly only reads the clock."""
        self._marked, self._between_steps = (state, label.step), None
        if self._writing and self._writing.done():
            self.wait()
        if self._torn and not self._writing:
            self.save(state, label)
        elif state.loads != self._loads or time.perf_counter() >= self._savepoints.due:
            self._between_steps = label
            self._note_loads(state)
            self._savepoints.take(state, label, may_copy=not self._writing)
            self._between_steps = None

    def forget(self) -> None:
        """The live state is of no step, or is about to be replaced: rescue nothing until the next `mark`."""
        self._marked = None
        self._savepoints.forget()

    def rescue(self) -> None:
        """Save the last whole step, wherever in a step training stopped, and log what was kept or lost.

        It may be called more than once.
        """
        if os.getpid() != self._pid:  # A forked worker may collect the loop.
            return
        self.wait()
        if self._marked is not None:
            (state, step), self._marked = self._marked, None
            self._rescue(state, step)

    def wait(self) -> None:
        """Until no write is going on."""
        if self._writing is None or os.getpid() != self._pid:
            return
        while not wait_for([self._writing], _REPORT_EVERY).done:
            log.warning("Waiting for a checkpoint to be written to %s.", shown(self._directory.path))
        writing, self._writing = self._writing, None
        writing.result()

    def close(self) -> None:
        """Wait, and then give up the savepoints' memory and this member's claim on its `Local` files."""
        try:
            self.wait()
        finally:
            self._marked = None
            self._savepoints.release()
            self._locals.release()

    def newest(self) -> Saved | None:
        """The last sound and finite checkpoint, or else the last sound one. It warns of those passed over.

        Raises RingletError if a later release wrote that file, since going back would lose its work.
        """
        self.wait()
        saved = self._directory.newest()
        self._on_disk = saved.label if saved else None
        return saved

    def load_local(
        self, state: State, step: int, owner: str, *, run: str | None = None, rank: int | None = None
    ) -> None:
        """Load this member's last `Local` values of `run` up to `step`.

        `owner` begins with the machine's id, up to a hyphen. If they are older or absent, it warns.
        """
        self.wait()
        if state.local_origin:
            self._locals.load(state, step, owner, run, rank)

    def _note_loads(self, state: State) -> None:
        if state.loads != self._loads:
            self._loads = state.loads
            self._savepoints.forget()

    def _rescue(self, state: State, step: int) -> None:
        kept: Kept | None
        if label := self._between_steps:
            kept, obstacle = Kept(label, state.savepoint()), ""
        else:
            kept, obstacle = self._savepoints.last_whole(state)
        self._between_steps = None
        if kept and kept.label.step > self._step_on_disk(kept.label):
            obstacle = obstacle if kept.label.step < step else "it could not be written"
            if path := self._write(state, *kept, *kept.savepoint.snapshots()):
                log.warning("Saved the start of step %d in %s.", kept.label.step, shown(path))
        saved = self._on_disk.step if self._on_disk else 0
        if saved < step:
            log.warning(
                "Could not save the start of step %d: %s. A restart from %s begins at step %d.",
                step,
                obstacle,
                shown(self._directory.path),
                saved,
            )

    def _step_on_disk(self, label: Label) -> int:
        """How far the run of `label` can do without another checkpoint."""
        return self._on_disk.step if self._on_disk and self._on_disk.run == label.run else 0

    def _write(
        self, state: State, label: Label, savepoint: Savepoint, shared: Snapshot, local: Snapshot | None
    ) -> Path | None:
        """On either thread, but never on both at once."""
        non_finite = state.non_finite_in(shared.tree, shared.contents)
        path = self._directory.path_for(label, finite=not non_finite)
        try:
            if local:  # First, so that no checkpoint is without them.
                self._locals.write(local, label, traits_of(state, label.owner))
            hashed = savepoint.hash_frozen(shared, again=self._save_frozen)
            with replacing(path) as file:
                checkpoint_file.write(
                    file, shared, label, with_frozen=self._save_frozen, non_finite=non_finite
                )
                if torn := savepoint.settle_frozen(shared, hashed):
                    raise _Torn(listed(torn))
        except _Torn as error:
            log.info("%s changed while step %d was being saved, so the next step is saved", error, label.step)
            self._torn = True
            return None
        except OSError as error:
            log.warning(
                "Could not save the checkpoint of step %d in %s: %s. Earlier ones are kept.",
                label.step,
                shown(self._directory.path),
                error,
            )
            return None
        if non_finite and not self._spoilt:
            log.warning(
                "The checkpoint of step %d has NaN or infinite values in %s. "
                "The last finite one, if there is one, is kept, and a restart goes back to it.",
                label.step,
                listed(non_finite),
            )
        self._on_disk, self._spoilt = label, bool(non_finite)
        try:
            self._directory.prune(path, label, finite=not non_finite)
            if local:
                self._locals.prune(label.step, self._directory.steps())
        except OSError as error:
            log.warning("Could not remove old checkpoints from %s: %s.", shown(self._directory.path), error)
        return path
