"""The one policy for resuming, of the loop, the Trainer and the pipeline. There is no I/O here.

A group goes forward to the latest whole checkpoint of its own run, whoever brings it, and says so.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from ringlet._log import log
from ringlet._text import printable
from ringlet._training.loop.ports import Checkpoint, LoopProgress

T = TypeVar("T")


def latest(checkpoints: Mapping[T, Checkpoint], held: LoopProgress) -> T | None:
    """Which checkpoint to go on from, if any is better than the state that the group has `held`."""

    def continues(checkpoint: Checkpoint) -> bool:
        return checkpoint.finite and checkpoint.progress.step > held.step and is_of_run(checkpoint, held.run)

    usable = [key for key, checkpoint in checkpoints.items() if not held.run or continues(checkpoint)]
    return max(
        usable, key=lambda key: (checkpoints[key].finite, checkpoints[key].progress.step), default=None
    )


def is_of_run(checkpoint: Checkpoint, run: str) -> bool:
    """One of format 1 does not name its run. Nor does a pipeline's, whose folder refuses another run."""
    return checkpoint.progress.run in ("", run)


def announce(step: int, held: int, path: str, machine: str, notes: Iterable[str]) -> None:
    action = f"going forward from step {held} to" if 0 < held < step else "resuming at"
    log.warning("%s", ". ".join([f"{action} step {step}, from {printable(path, 500)} on {machine}", *notes]))
