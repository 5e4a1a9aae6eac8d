"""A result and its base in this machine's memory, by transformers and peft."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ringlet._models.config import configure
from ringlet._models.origin import Origin
from ringlet._recipe import Resources
from ringlet._results.result import Result
from ringlet.torch._stage import devices
from ringlet.torch._stage.hf import four_bits

log = logging.getLogger("ringlet")

BASE, RESULT = "base", "result"
# For the cache of keys and values, the activations and the logits, as a share of the weights.
_MARGIN = 1.1


def load(result: Result, resources: Resources, compare: bool) -> dict[str, Callable[[], Any]]:
    """By name, a function that gives that model. An adapter shares the weights of its base, so the model is
    good only until the next call of either."""
    four_bits.library()  # Before peft imports it.
    import peft

    device = devices.choose(resources.device)
    origins = [result.weights, result.base] if result.full and compare else [result.weights]
    dtype = _fitting(result, origins, (resources.memory or devices.usable(device)) - devices.used(device))
    tuned, *others = (_pretrained(origin, dtype, device) for origin in origins)
    if result.full:
        return ({BASE: lambda: others[0]} if compare else {}) | {RESULT: lambda: tuned}
    adapted = peft.PeftModel.from_pretrained(tuned, str(result.folder), torch_device=str(device))

    def switched(on: bool) -> Any:
        (adapted.base_model.enable_adapter_layers if on else adapted.base_model.disable_adapter_layers)()
        return tuned

    return ({BASE: lambda: switched(False)} if compare else {}) | {RESULT: lambda: switched(True)}


def _fitting(result: Result, origins: list[Origin], room: int) -> torch.dtype:
    """The run's own type, or the next smaller one that fits."""
    count = sum(math.prod(tensor.shape) for origin in origins for tensor in origin.listed)
    for name in dict.fromkeys([result.recipe.dtype, "bfloat16"]):
        dtype: torch.dtype = getattr(torch, name)
        if (needed := _MARGIN * count * dtype.itemsize) <= room:
            if name != result.recipe.dtype:
                log.warning("loading the model in %s, as it does not fit in %s", name, result.recipe.dtype)
            return dtype
    raise ValueError(
        f"The model needs {needed / 2**30:,.1f} GiB here, and {max(room, 0) / 2**30:,.1f} GiB are free. "
        f"`ringlet export {result.folder} --format gguf --output DIR` needs little memory, and llama.cpp and "
        "Ollama run what it makes in less."
    )


def _pretrained(origin: Origin, dtype: torch.dtype, device: torch.device) -> Any:
    """Of the class that an adapter's names are for. Settings that could name code are not passed on."""
    config = configure(origin.settings)
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    kind = whole if not causal or (whole and whole.__name__ in (config.architectures or ())) else causal
    return kind.from_pretrained(
        origin.folder,
        config=config,
        generation_config=transformers.GenerationConfig(),
        dtype=dtype,
        device_map=device,
        use_safetensors=True,
        trust_remote_code=False,
    )
