"""Reads one of Trainer's `checkpoint-N` folders, and the two files that an elastic Trainer adds to it."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from ringlet._errors import MismatchError
from ringlet._log import log
from ringlet._state.state import State
from ringlet._text import listed, shown
from ringlet.torch._auto import Auto
from ringlet.transformers._state import MODEL, Counters

# Trainer writes this last, so a folder without it was cut short.
TRAINER_STATE = "trainer_state.json"
PROGRESS, BASE, VERSION = "ringlet_progress.json", "ringlet_base.json", 1


def numbered(output_dir: str | Path) -> dict[int, Path]:
    """The checkpoints' folders by step, the latest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in Path(output_dir).glob("*"))
    return dict(sorted(((int(m[1]), Path(output_dir, m[0])) for m in matches if m), reverse=True))


def find(asked: bool | str | os.PathLike[str], output_dir: str) -> str | None:
    """The whole checkpoint on this machine that `resume_from_checkpoint` means, if there is one."""
    for folder in numbered(output_dir).values() if isinstance(asked, bool) else [Path(asked)]:
        if "global_step" in trainer_state(folder):
            return str(folder)
        problem = "is not a whole checkpoint" if folder.exists() else "is not on this machine"
        log.warning("%s %s", shown(folder), problem)
    return None


def trainer_state(folder: Path) -> dict[str, Any]:
    """Empty, unless the checkpoint is whole."""
    try:
        return dict(json.loads((folder / TRAINER_STATE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def base_of(state: State) -> dict[str, list[str]]:
    """Each frozen weight's type and digest. peft does not use an `original_module`, which may be random."""
    return {
        entry.name: [entry.kind, entry.digest.hex()[:16]]
        for entry in state.frozen().entries
        if entry.name.startswith(MODEL) and ".original_module." not in entry.name
    }


class Folder:
    """A whole checkpoint, as the elastic loop resumes from it. For the training thread only.

    Make it after `Trainer.train` has loaded its weights. The rest is loaded only if the group chooses it.
    """

    finite = True  # An elastic Trainer writes no other.

    def __init__(self, path: str, trainer: Any, counters: Counters) -> None:
        self.path, self._trainer, self._counters = Path(path), trainer, counters
        self._saved = self._read(PROGRESS, "progress", "best", "run")
        self.step: int = trainer_state(self.path)["global_step"]
        #: Empty if a plain Trainer wrote it.
        self.run: str = self._saved.get("run", "")
        self.loaded = self.closed = False

    def check_base(self, state: State) -> None:
        """An adapter is of no use on other frozen weights. The same model in another dtype cannot be told."""
        saved = self._read(BASE, "weights").get("weights", {})
        differing = [
            name
            for name, (kind, digest) in (base_of(state) if saved else {}).items()
            if name in saved and saved[name][0] == kind and saved[name][1] != digest
        ]
        if differing:
            raise MismatchError(
                f"{shown(self.path)} was trained on another base model: {listed(differing)} differ. "
                f"Load that model, or delete {BASE} from the folder to resume on this one."
            )

    def check(self, state: State) -> None:
        """Trainer has refused weights that do not fit."""

    def load(self, state: State) -> None:
        trainer, path = self._trainer, str(self.path)
        if state.loads:  # A running group's weights have taken the place of this folder's.
            trainer._load_from_checkpoint(path)
        trainer._init_training_state(trainer.state.max_steps, 1, trainer.state.num_train_epochs, path, None)
        trainer._load_optimizer_and_scheduler(path)
        trainer._load_scaler(path)
        self._counters.restart()
        for auto in (each for each in state.objects if isinstance(each, Auto)):
            # A running group's outer weights do not belong to this folder's.
            auto.load_state_dict({"for_adam": self._saved.get("for_adam") if self._saved else auto.for_adam})
        self._restore_position()
        best = trainer.state.best_global_step, trainer.state.best_metric
        if self._saved:
            self._counters.best = self._saved["best"] and tuple(self._saved["best"])
        elif (trainer.state.best_model_checkpoint or "").endswith(f"-{best[0]}"):
            self._counters.best = best
        self.loaded = True

    def close(self) -> None:
        self.closed = True

    def _read(self, name: str, *keys: str) -> dict[str, Any]:
        path = self.path / name
        try:
            saved = json.loads(path.read_bytes())
            if saved["version"] != VERSION:
                raise ValueError("it is from another release of ringlet")
            return {key: saved[key] for key in keys}
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"Cannot read {shown(path)}: {reason}. Resume from another checkpoint."
            ) from None

    def _restore_position(self) -> None:
        progress, saved = self._counters.progress, self._saved.get("progress")
        if saved and saved["length"] == progress.length:
            progress.load_state_dict(saved)
        else:
            if saved:
                log.warning("%s was saved with a data set of another length", shown(self.path))
            self._estimate_position()
        progress.sizes = {}  # So that the members meet.
        if self._trainer.args.ignore_data_skip and not progress.epoch_over:
            progress.start_epoch(progress.epoch)

    def _estimate_position(self) -> None:
        """From `TrainerState` alone. For a plain Trainer on one device the result is exact."""
        progress, state, args = self._counters.progress, self._trainer.state, self._trainer.args
        length, batch = progress.length, state.train_batch_size or args.train_batch_size
        progress.planned_batch = batch * args.gradient_accumulation_steps
        epoch, fraction = divmod(state.epoch or 0, 1)
        if length is None:
            return progress.start_epoch(
                int(epoch), round(fraction * state.max_steps) * progress.planned_batch
            )
        progress.start_epoch(int(epoch), round(fraction * math.ceil(length / batch)) * batch)
        if progress.schedule_step(state.global_step) != state.global_step and state.epoch:
            progress.planned_batch = math.ceil(length * state.epoch / state.global_step)
