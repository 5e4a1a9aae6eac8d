"""`elastic`, which gives one Trainer object another training loop."""

import functools
from typing import Any, TypeVar
from unittest.mock import patch

from ringlet._api import join
from ringlet._collectives.compression import Compression
from ringlet._settings import Settings
from ringlet._training.arguments import twin
from ringlet._training.averaging.ladder import AUTO
from ringlet.transformers._folder import find
from ringlet.transformers._run import Run
from ringlet.transformers._support import check_settings, check_versions

T = TypeVar("T")


def elastic(
    trainer: T, name: str | None = None, *, compression: Compression | str | None = None, **options: Any
) -> T:
    """Make `trainer.train()` share its work with the same script on other machines. Returns `trainer`.

    Each call of `train` joins the group, and leaves it when training ends. Every machine takes its own
    `per_device_train_batch_size` and `gradient_accumulation_steps` in a step, and ends with the same weights.

    Args:
        trainer: A `transformers.Trainer`, or an object of a subclass.
        name, options: The arguments of `ringlet.join`. Here `elastic` defaults to True.
        compression: For the gradients: a `ringlet.Compression`, or the name of its method. "auto" takes
            the mildest method that hides the transfer, up to streamed rounds.

    Raises ValueError, naming the setting, for what cannot be trained this way, such as DeepSpeed.
    """
    check_versions()
    check_settings(trainer)
    options |= {"name": name, "elastic": True if options.get("elastic") is None else options["elastic"]}
    Settings.resolve(**options)
    method = compression
    if compression != AUTO:
        method = twin(Compression(compression) if isinstance(compression, str) else compression)

    @functools.wraps(type(trainer).train)  # type: ignore[attr-defined]
    def train(*args: Any, **keywords: Any) -> Any:
        return _train(trainer, method, options, list(args), keywords)

    vars(trainer)["train"] = train
    return trainer


def _train(
    trainer: Any, method: Compression | str | None, options: dict[str, Any], args: list[Any], keywords: Any
) -> Any:
    check_settings(trainer)
    # Trainer raises for a checkpoint that is not on this machine, although another may hold one.
    if asked := args[0] if args else keywords.get("resume_from_checkpoint"):
        found = find(asked, trainer.args.output_dir)
        if args:
            args[0] = found
        else:
            keywords["resume_from_checkpoint"] = found
    shared = False

    def training_loop(
        resume_from_checkpoint: str | None, trial: object, ignore_keys_for_eval: list[str] | None, **_: object
    ) -> Any:
        nonlocal shared
        if trial is not None:
            raise ValueError("An elastic Trainer does not support hyperparameter_search. Call train().")
        run = Run(trainer, resume_from_checkpoint, bool(asked), ignore_keys_for_eval, method)
        with join(**options) as group:
            run.train(group)
        shared = True
        return run.finalize()

    with patch.object(trainer, "_inner_training_loop", training_loop):
        output = type(trainer).train(trainer, *args, **keywords)
    if not shared:
        raise RuntimeError(
            f"{type(trainer).__name__}.train did not call Trainer.train, so this machine has trained alone. "
            "Start such a script with `ringlet run --backend ringlet`, without ringlet.transformers.elastic."
        )
    return output
