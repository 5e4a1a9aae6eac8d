"""A transformers model without its weights, built from its configuration by transformers' own code."""

import contextlib
import copy
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ringlet._extras import require
from ringlet._models.config import Unsupported


def build(config: Any, dtype: torch.dtype, *, empty: bool, whole: bool = False) -> Any:
    """If `empty`, parameters are on the meta device. Buffers are always real, as files lack some of them.

    A model that also takes images is built without those parts if it can be, and is not wanted `whole`.
    """
    transformers = require("transformers", "finetune")
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not whole
    factory = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    with _parameters_on_meta() if empty else contextlib.nullcontext():
        return factory.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)


def as_saved(model: Any, config: Any) -> Any:
    """`model`, or if that is only the text part of the class that config.json names, an empty one of that."""
    whole = require("transformers", "finetune").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if whole is None or isinstance(model, whole) or whole.__name__ not in (config.architectures or ()):
        return model
    return build(config, torch.float32, empty=True, whole=True)


def is_random(config: Any) -> bool:
    """Whether it may draw random numbers in training."""
    parts = {**config.to_dict(), **config.get_text_config().to_dict()}
    return any(is_a_chance(name, value) and value > 0 for name, value in parts.items())


def is_a_chance(name: str, value: object) -> bool:
    return isinstance(value, float) and any(word in name for word in ("drop", "jitter"))


def fixed_positions(config: Any) -> float:
    """The tokens up to which rotary tables do not depend on an example's length."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("dynamic", "longrope"):
        return math.inf
    return int(rope.get("original_max_position_embeddings", config.max_position_embeddings))


def layers_of(model: Any) -> str:
    """The name of the model's list of decoder layers."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for scope in model.get_decoder(), model:
        lists = [each for each in scope.modules() if isinstance(each, nn.ModuleList) and len(each) == count]
        if count and lists:
            return str(next(name for name, module in model.named_modules() if module is lists[0]))
    raise Unsupported(model.config.model_type, "it has no single list of layers")


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    thread = threading.current_thread()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # One that is there already is being tied. The hook is global, and other threads are left alone.
        if parameter.is_meta or threading.current_thread() is not thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
