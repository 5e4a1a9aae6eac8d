"""Checking what a program gives a pipeline."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ringlet._models.config import configure
from ringlet._pipeline.progress import Job
from ringlet._pipeline.running import tasks
from ringlet._settings import whole
from ringlet._text import printable
from ringlet.torch._stage.hf import self_check
from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.model import MicroBatch, Model
from ringlet.torch._stage.sequence import ModuleSequence
from ringlet.torch._stage.weights import Weights, of_language_model, of_modules


def job(
    batches: Any,
    validation: Any,
    lr: Any,
    weight_decay: Any,
    max_grad_norm: Any,
    seed: Any,
    split: Any,
    compression: Any,
) -> Job:
    if not callable(batches):
        raise TypeError(
            "batches must be a function from a step's index to its micro-batches, as steps are replayed "
            f"after a loss. It is a {type(batches).__name__}."
        )
    if not hasattr(validation, "__len__"):
        raise TypeError(f"validation must be a list of micro-batches, not a {type(validation).__name__}.")
    if split not in ("auto", "data", "pipeline"):
        raise ValueError(f'split must be "auto", "data" or "pipeline", not {printable(repr(split))}.')
    if compression not in (None, "auto", "bf16", "int8"):
        raise ValueError(
            f'compression must be None, "auto", "bf16" or "int8", not {printable(repr(compression))}.'
        )
    rate = 0.0 if callable(lr) else _amount("lr", lr)
    return Job(
        batches,
        validation,
        lr if callable(lr) else lambda index: rate,
        _amount("weight_decay", weight_decay),
        None if max_grad_norm is None else _amount("max_grad_norm", max_grad_norm),
        whole("seed", seed, least=0),
        split,
        compression,
    )


def model(
    given: Any, loss: Any, weights: Any, lora_rank: Any, seed: int, dtype: torch.dtype, device: torch.device
) -> Model:
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"dtype must be torch.float32 or torch.bfloat16, not {printable(repr(dtype))}.")
    if isinstance(given, str | os.PathLike | Weights):
        if loss is not None or weights is not None:
            raise TypeError("loss and weights are for a sequence of modules. A language model has its own.")
        rank = None if lora_rank is None else whole("lora_rank", lora_rank, least=1, most=4096)
        source = given if isinstance(given, Weights) else of_language_model(given)
        config = configure(source.config)
        layout = self_check.verified_layout(config)
        return LanguageModel(config, layout, source, lora_rank=rank, seed=seed, dtype=dtype, device=device)
    if not isinstance(given, Sequence | nn.Sequential | nn.ModuleList):
        raise TypeError(
            "model must be a language model's folder or name, so that each machine loads only its own "
            f"layers, or a sequence of modules. It is a {type(given).__name__}."
        )
    if not callable(loss):
        raise TypeError("A sequence of modules needs loss=, a function of the output and the targets.")
    if lora_rank is not None:
        raise TypeError("lora_rank is for a language model. Freeze modules with requires_grad_(False).")
    return ModuleSequence(given, loss, None if weights is None else of_modules(weights), dtype, device)


def identity(job: Job, model: Model, first: list[MicroBatch], dtype: torch.dtype) -> dict[str, str]:
    """What must be equal on all members."""
    validation = tasks.prepare_all(model, job.validation, "validation") if len(job.validation) else []
    settings = {"seed": job.seed, "split": job.split, "dtype": dtype, "weight_decay": job.weight_decay}
    return model.identity | {
        **{name: str(value) for name, value in settings.items()},
        "compression": str(job.compression),
        "max_grad_norm": str(job.max_grad_norm),
        "lr": f"{tasks.learning_rate(job, 0):.6g}",
        "batches": tasks.digest_of_all(first),
        "validation": tasks.digest_of_all(validation),
    }


def _amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {printable(repr(value))}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more, not {value}.")
    return float(value)
