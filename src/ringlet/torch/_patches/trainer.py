"""Resuming Hugging Face's Trainer on machines that share no disk.

Trainer saves on rank 0 and loads on every rank. Here one process for each disk saves, and before a resume
they agree on a checkpoint that all hold whole. No file travels, since an optimizer's state is a pickle.
"""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch.distributed as dist
from transformers import TrainerCallback

from ringlet._launch import takeover
from ringlet._log import log
from ringlet._text import printable
from ringlet.torch._backend.process_group import ProcessGroupRinglet
from ringlet.torch._backend.work import BackendError

# In a checkpoint: the id of the launch that saved it. Two runs may have left checkpoints of the same step.
LAUNCH_FILE = "ringlet-round"
_LATEST = 1 << 62


class _Checkpoint(msgspec.Struct, frozen=True, order=True):
    step: int
    launch: str


class _Holdings(msgspec.Struct, frozen=True):
    """What one rank could resume from."""

    folder: str
    whole: list[_Checkpoint]
    # The latest step that its script asks for, or None if the script asks for no resume.
    wanted: int | None


class _Stamp(TrainerCallback):  # type: ignore[misc]
    def __init__(self, launch: str) -> None:
        self._launch = launch

    def on_save(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and folder.is_dir():
            (folder / LAUNCH_FILE).write_text(self._launch)


def train(
    original: Callable[..., Any],
    trainer: Any,
    resume_from_checkpoint: Any = None,
    *rest: Any,
    **keywords: Any,
) -> Any:
    request, group = takeover.current(), dist.group.WORLD
    if (
        request
        and isinstance(group, ProcessGroupRinglet)
        and trainer.args.world_size > 1
        and not _is_sharded(trainer)
    ):
        if trainer.args.save_strategy != "no":
            trainer.args.save_on_each_node |= _is_first_on_its_disk(group, trainer.args, request.launch)
            trainer.remove_callback(_Stamp)
            trainer.add_callback(_Stamp(request.launch))
        resume_from_checkpoint = _agree(group, resume_from_checkpoint, Path(trainer.args.output_dir))
    return original(trainer, resume_from_checkpoint, *rest, **keywords)


def save(original: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> None:
    """In some releases a whole model writes itself on rank 0 alone, whatever `save_on_each_node` says."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if trainer.args.should_save and not _is_sharded(trainer):
        model.should_save_on_this_rank = bool
    try:
        original(trainer, *arguments, **keywords)
    finally:
        vars(model).pop("should_save_on_this_rank", None)


def _is_sharded(trainer: Any) -> bool:
    """Such a model has checkpoints of another kind, to which every rank adds its part."""
    ways = ("is_fsdp_enabled", "is_deepspeed_enabled", "is_distributed_loading_by_transformers")
    return any(getattr(trainer, way, False) for way in ways)


def _is_first_on_its_disk(group: ProcessGroupRinglet, args: Any, launch: str) -> bool:
    """Two processes that saved into one folder would spoil each other's files."""
    marks = [Path(args.output_dir, f".ringlet-{launch}-{rank}") for rank in range(group.rank() + 1)]
    marks[-1].parent.mkdir(parents=True, exist_ok=True)
    marks[-1].touch()
    try:
        group.barrier().wait()
        first = not any(mark.exists() for mark in marks[:-1])
        group.barrier().wait()
    finally:
        marks[-1].unlink()
    return first


def _agree(group: ProcessGroupRinglet, asked: Any, output: Path) -> Any:
    """The checkpoint to resume from. Raises where the ranks would start from different steps."""
    named = Path(asked) if asked and asked is not True else None
    folder = named.parent if named else output
    numbered = [path for path in folder.glob("checkpoint-*") if _step_in(path.name) is not None]
    paths = {found: path for path in [*numbered, *filter(None, [named])] if (found := _read(path))}
    exact = _read(named) if named else None
    step = exact.step if exact else _step_in(named.name) if named else _LATEST
    mine = _Holdings(str(folder), sorted(paths), (step or -1) if asked else None)
    everyone = group.gather_values(mine, _Holdings)

    wishes = [theirs.wanted for theirs in everyone if theirs.wanted is not None]
    if not wishes:
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and group.rank() == 0:
            log.warning("this restart begins at step 0, as the script passes no resume_from_checkpoint")
        return asked
    held = [{found for found in theirs.whole if found.step <= max(wishes)} for theirs in everyone]
    if not any(held):
        if named and named in numbered and not exact:
            log.warning("starting from step 0, as %s was never finished", printable(str(named), 500))
            return None
        return asked
    newest = max(set().union(*held))
    if not (common := set.intersection(*held)):
        raise BackendError(_explain(group, everyone, newest))
    if max(common) != newest and group.rank() == 0:
        log.warning("resuming from step %d, as not every machine has step %d", max(common).step, newest.step)
    return str(paths[max(common)])


def _step_in(name: str) -> int | None:
    match = re.fullmatch(r"checkpoint-([0-9]{1,18})", name)
    return int(match[1]) if match else None


def _read(path: Path) -> _Checkpoint | None:
    """None unless the checkpoint is whole. Trainer writes its state last."""
    try:
        step = json.loads((path / "trainer_state.json").read_bytes())["global_step"]
    except (OSError, ValueError, KeyError):
        return None
    stamp = path / LAUNCH_FILE
    return _Checkpoint(step, stamp.read_text() if stamp.exists() else "")


def _explain(group: ProcessGroupRinglet, everyone: list[_Holdings], newest: _Checkpoint) -> str:
    places = [
        f"{printable(theirs.folder, 300)} on {group.label(rank)}" for rank, theirs in enumerate(everyone)
    ]
    holds = [newest in theirs.whole for theirs in everyone]
    lacking = ", ".join(place for place, has in zip(places, holds, strict=True) if not has)
    return (
        f"Trainer cannot resume, as the machines have no checkpoint in common. Copy the one of step "
        f"{newest.step} from {places[holds.index(True)]} to {lacking}, or start in a new output_dir."
    )
