"""What makes two Trainers the same job, beyond their states. Members compare it when they meet."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import transformers

from ringlet._participant import Participant
from ringlet._training.loop.fingerprint import portable
from ringlet.transformers._data import Data

# With another value of one of these, a member would make other weights from the same gradients, or stop
# elsewhere. The optimiser's own settings are part of its state.
_MUST_BE_EQUAL = (
    "max_steps",
    "max_grad_norm",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "metric_for_best_model",
    "greater_is_better",
    "load_best_model_at_end",
)
# These change the loss, as most of the arguments that a subclass adds do.
_SHOULD_BE_EQUAL = ("label_smoothing_factor", "neftune_noise_alpha")
_OF_A_MACHINE = frozenset(
    {
        "activation_offloading",
        "base_model_name_or_path",
        "dataset_num_proc",
        "model_init_kwargs",
        "peft_version",
        "precompute_ref_batch_size",
        "transformers_version",
        "use_cache",
    }
)


class TrainerFacts(Participant):
    """A difference in `facts` is refused, and one in `samples` gets a warning."""

    def __init__(self, trainer: Any, data: Data, compression: object) -> None:
        self._trainer, self._data = trainer, data
        self.facts = {name: getattr(trainer.args, name) for name in _MUST_BE_EQUAL} | {
            "num_train_epochs": float(trainer.args.num_train_epochs),
            "examples": data.length,
            "order_of_examples": data.order_digest,
            "compression": compression,
        }

    def samples(self) -> dict[str, dict[str, bytes]]:
        args, model = self._trainer.args, self._trainer.model
        common = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
        added = [field.name for field in dataclasses.fields(args) if field.name not in common]
        parts = [(type(args).__name__, {name: getattr(args, name) for name in (*_SHOULD_BE_EQUAL, *added)})]
        for config in getattr(model, "config", None), *getattr(model, "peft_config", {}).values():
            if to_dict := getattr(config, "to_dict", None):
                parts.append((type(config).__name__, to_dict()))
        settings = {name: {"": value.encode()} for part in parts for name, value in _settings(*part)}
        return {"the data": self._data.sample()} | settings


def _settings(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Leaves out objects, whose text may hold an address."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            if isinstance(key, str) and not key.startswith("_") and key not in _OF_A_MACHINE:
                yield from _settings(f"{name}.{key}", child)
    elif isinstance(value, list | tuple | set):
        texts = [text for child in value for _, text in _settings("", child)]
        yield name, str(sorted(texts) if isinstance(value, set) else texts)
    elif isinstance(value, str):
        yield name, portable(value)
    elif value is None or isinstance(value, int | float):
        yield name, str(value and float(value))
