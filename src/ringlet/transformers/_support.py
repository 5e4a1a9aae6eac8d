"""Refuses the trainers and settings that the elastic loop would run wrongly."""

import os
from typing import Any

import torch.distributed
import transformers

from ringlet._extras import how_to_install, lacking
from ringlet._log import log

# The loop calls private methods of Trainer. The `transformers` extra in pyproject.toml has the same range.
OLDEST, NEWEST = (5, 19), (5, 27)

_FIXED = "Start the script with `ringlet run --backend ringlet`, without ringlet.transformers.elastic."


def check_versions() -> None:
    found = transformers.__version__
    release = tuple(map(int, found.split(".")[:2]))
    tested = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if release < OLDEST:
        raise ImportError(
            f"ringlet.transformers needs transformers {tested}, and this is {found}. "
            + how_to_install("transformers")
        )
    # The loop replaces these, or looks for them in subclasses. It may not come to one for hours.
    for name in "_inner_training_loop", "_run_epoch", "_evaluate", "_save_checkpoint", "_load_best_model":
        if not hasattr(transformers.Trainer, name):
            raise lacking("transformers", f"Trainer.{name}")
    if release > NEWEST:
        log.warning("ringlet.transformers is tested with transformers %s, and this is %s", tested, found)


def check_settings(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}.")
    args, kind = trainer.args, type(trainer)
    optimizer = str(getattr(args.optim, "value", args.optim))
    own_loop = [name for name in ("_inner_training_loop", "_run_epoch") if overriders(trainer, name)]
    refusals = [
        (
            trainer.is_deepspeed_enabled or args.deepspeed,
            "DeepSpeed",
            "Remove deepspeed= from the arguments.",
        ),
        (trainer.is_fsdp_enabled or args.fsdp, "FSDP", _FIXED),
        (
            args.parallelism_config is not None or trainer.is_distributed_loading_by_transformers,
            "tensor, context or sequence parallelism",
            _FIXED,
        ),
        (args.device.type == "xla", "XLA devices", "Pass use_cpu=True, or use another machine."),
        (
            _under_a_launcher(trainer),
            "a launcher, such as ringlet run, torchrun or accelerate launch, or a torch.distributed group",
            "Start the script with plain `python` on each machine.",
        ),
        (
            args.n_gpu > 1,
            "DataParallel over several GPUs",
            "Start the script once for each GPU, with CUDA_VISIBLE_DEVICES naming it.",
        ),
        (
            args.auto_find_batch_size,
            "auto_find_batch_size",
            "Set per_device_train_batch_size on each machine.",
        ),
        (
            optimizer.endswith(("lomo", "_layerwise")),
            f"optim={optimizer!r}, which changes weights before their gradients can be averaged",
            "Choose another optimiser.",
        ),
        (own_loop, f"{kind.__name__}, which has its own {' and '.join(own_loop)}", _FIXED),
        (
            hasattr(args, "num_generations") or hasattr(args, "steps_per_generation"),
            f"{kind.__name__}, which keeps generated batches from one step to the next",
            _FIXED,
        ),
    ]
    for applies, what, advice in refusals:
        if applies:
            raise unsupported(what, advice)


def unsupported(what: str, advice: str = _FIXED) -> ValueError:
    return ValueError(f"An elastic Trainer does not support {what}. {advice}")


def overriders(trainer: Any, method: str) -> list[type]:
    """The classes that replace this method of Trainer's."""
    kinds = type(trainer).__mro__
    return [kind for kind in kinds[: kinds.index(transformers.Trainer)] if method in vars(kind)]


def _under_a_launcher(trainer: Any) -> bool:
    # On a CPU, accelerate may ignore the launcher's variables.
    return (
        os.environ.get("WORLD_SIZE", "1") not in ("", "1")
        or trainer.accelerator.distributed_type != "NO"
        or (torch.distributed.is_available() and torch.distributed.is_initialized())
    )
