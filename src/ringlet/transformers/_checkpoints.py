"""Trainer's own checkpoints, as the store of the elastic loop. Each machine has its own disk."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ringlet._api import Group
from ringlet._checkpoints.file import Label
from ringlet._checkpoints.savepoints import Savepoints
from ringlet._errors import MismatchError
from ringlet._log import log
from ringlet._state.state import State
from ringlet._text import listed, shown
from ringlet._training.loop.replica import Store
from ringlet.torch._auto import Auto
from ringlet.transformers._folder import BASE, PROGRESS, TRAINER_STATE, VERSION, Folder, base_of, numbered
from ringlet.transformers._gather import own_id
from ringlet.transformers._state import MODEL, OPTIMIZER, Counters

# Trainer does not push names with an underscore to the Hub.
_MARKER = "_ringlet-"


class Checkpoints(Store):
    """Owns the Trainer's output folder during a run. For the training thread only."""

    def __init__(
        self, trainer: Any, group: Group, state: State, counters: Counters, resumed: Folder | None
    ) -> None:
        self._trainer, self._group, self._state = trainer, group, state
        self._counters, self._resumed = counters, resumed
        self._output, self._write_trainers = Path(trainer.args.output_dir), trainer._save_checkpoint
        self._wanted = trainer.args.save_strategy != "no"
        self._savepoints = Savepoints()
        self._run, self._written = "", 0
        # Whether the state is the group's, and whether an update of it was begun and not ended.
        self._marked = self._torn = False
        self._finished = self._spoilt = False

    @contextlib.contextmanager
    def in_charge(self, me: str) -> Iterator[None]:
        """Members that see each other's markers share the folder, and only the first of them writes."""
        self._output.mkdir(parents=True, exist_ok=True)
        self._marker(me).touch()
        try:
            with patch.object(self._trainer, "_save_checkpoint", self._save_for_trainer):
                yield
            for marker in self._output.glob(f"{_MARKER}*"):  # Killed processes leave theirs.
                marker.unlink(missing_ok=True)
        finally:
            self._marker(me).unlink(missing_ok=True)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """For the stretch in which the weights, the optimiser and the counts are not of one step."""
        self._torn = True
        yield
        self._torn = False

    def finish(self) -> None:
        """The weights are about to be those of the best step, so they must not be saved as the last."""
        self._finished = True

    def warn_of_later(self) -> None:
        step = self._trainer.state.global_step
        latest, folder = next(iter(numbered(self._output).items()), (0, self._output))
        if self._wanted and latest > step and not self._resumed:
            log.warning(
                "this run is at step %d, and may overwrite or delete %s and earlier checkpoints. "
                "To go on from there, pass resume_from_checkpoint=True",
                *(step, shown(folder)),
            )

    # As a `Store`. Trainer's callbacks decide when to save, and the state has no `Local` value.

    def newest(self) -> Folder | None:
        return self._resumed

    def mark(self, state: State, label: Label) -> None:
        resumed, step, run = self._resumed, label.step, label.run
        if resumed and not resumed.closed and resumed.step > step and resumed.run not in ("", run):
            raise MismatchError(
                f"{shown(resumed.path)} is of another run than the group's, which is at step {step} and "
                "would overwrite it. To resume from it, start all machines together. To join them, give this "
                "one another output_dir, and leave out resume_from_checkpoint."
            )
        if resumed and resumed.loaded:
            self._written = self._written or resumed.step
        self._run, self._marked = run, True
        if self._wanted and time.perf_counter() >= self._savepoints.due:
            self._savepoints.take(state, label, may_copy=True)

    def forget(self) -> None:
        self._marked = False
        self._savepoints.forget()

    def rescue(self) -> None:
        """The run cannot go on: keep its last whole step, unless the user wants no checkpoints."""
        marked, self._marked = self._marked, False
        if not (marked and self._wanted) or self._finished or (self._torn and not self._undo_update()):
            return
        if (step := self._trainer.state.global_step) <= self._written:
            return
        # The member that writes to a shared folder may be the one that was lost, so any may claim this.
        claim = self._marker(f"{self._run} {step}")
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            return
        try:
            if folder := self._write(self._trainer.model_wrapped):
                log.warning("saved the last whole step in %s", shown(folder))
        finally:
            claim.unlink(missing_ok=True)

    def close(self) -> None:
        self._marked = False
        self._savepoints.release()

    def _undo_update(self) -> bool:
        kept, obstacle = self._savepoints.last_whole(self._state)
        if kept is None:
            log.warning("the interrupted step is not saved, as its update was half done: %s", obstacle)
            return False
        snapshot, _ = kept.savepoint.snapshots()

        def read_into(entry: Any, buffer: memoryview) -> None:
            buffer[:] = snapshot.read(entry).data

        self._state.load(snapshot.manifest, snapshot.entries, read_into)
        history = self._trainer.state.log_history
        history[:] = [line for line in history if line.get("step", 0) <= kept.label.step]
        return True

    def _save_for_trainer(self, model: Any, trial: object = None) -> None:
        state, me = self._trainer.state, own_id(self._group)
        if state.best_global_step == state.global_step:
            self._counters.best = state.global_step, float(state.best_metric)
        sharers = (member.id for member in self._group.members if self._marker(member.id).exists())
        if next(sharers, me) == me:
            self._write(model)

    def _write(self, model: Any) -> Path | None:
        step = self._trainer.state.global_step
        # Under `save_total_limit`, a damaged checkpoint would push out the last sound one.
        if damaged := [name for name in self._state.non_finite() if name.startswith((MODEL, OPTIMIZER))]:
            if not self._spoilt:
                log.warning("step %d is not saved, as it has NaN or infinities in %s", step, listed(damaged))
            self._spoilt = True
            return None
        folder = self._output / f"checkpoint-{step}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / TRAINER_STATE).unlink(missing_ok=True)  # Else an earlier run's would vouch for it.
        counters = self._counters
        position = {"run": self._run, "progress": counters.progress.state_dict(), "best": counters.best}
        for_adam = any(each.for_adam for each in self._state.objects if isinstance(each, Auto))
        for name, content in (
            (PROGRESS, position | {"for_adam": for_adam}),
            (BASE, {"weights": base_of(self._state)}),
        ):
            (folder / name).write_text(json.dumps({"version": VERSION} | content))
        self._write_trainers(model, None)
        self._written, self._spoilt = step, False
        return folder

    def _marker(self, name: str) -> Path:
        return self._output / f"{_MARKER}{hashlib.sha256(name.encode()).hexdigest()[:16]}"
