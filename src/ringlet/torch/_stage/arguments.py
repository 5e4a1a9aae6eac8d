"""Checking what a program gives a pipeline."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ringlet._models.config import configure
from ringlet._recipe import Recipe
from ringlet.torch._stage.hf import self_check
from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.hf.objectives import Preference, next_token
from ringlet.torch._stage.model import Model, Objective
from ringlet.torch._stage.sequence import MeanLoss, ModuleSequence
from ringlet.torch._stage.weights import Weights, of_modules


def model(
    given: Any, loss: Any, weights: Any, recipe: Recipe, device: torch.device
) -> tuple[Model, Objective]:
    dtype = getattr(torch, recipe.dtype)
    if isinstance(given, Weights):
        if loss is not None or weights is not None:
            raise TypeError("loss and weights are for a sequence of modules. A language model has its own.")
        config = configure(given.config)
        layout = self_check.verified_layout(given.config)
        objective = Preference(recipe.beta) if recipe.objective == "dpo" else next_token
        return LanguageModel(config, layout, given, recipe, device), objective
    if not isinstance(given, Sequence | nn.Sequential | nn.ModuleList):
        raise TypeError(
            "model must be a language model's folder or name, so that each machine loads only its own "
            f"layers, or a sequence of modules. It is a {type(given).__name__}."
        )
    if not callable(loss):
        raise TypeError("A sequence of modules needs loss=, a function of the output and the targets.")
    if recipe.lora_rank is not None:
        raise TypeError("lora_rank is for a language model. Freeze modules with requires_grad_(False).")
    return ModuleSequence(given, None if weights is None else of_modules(weights), dtype, device), MeanLoss(
        loss
    )
