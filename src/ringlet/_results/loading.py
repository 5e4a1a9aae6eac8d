"""A result and its base in this machine's memory, by transformers and peft."""

import math
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ringlet._log import log
from ringlet._models.config import configure
from ringlet._models.origin import Origin
from ringlet._recipe import Resources
from ringlet._results.adapter import Adapter
from ringlet._results.result import Result
from ringlet.torch._stage import devices
from ringlet.torch._stage.hf import architecture, four_bits

# For the cache of keys and values, the activations and the logits, as a share of the weights.
_MARGIN = 1.1
_NF4_BYTES = 0.52


def load(result: Result, resources: Resources, compare: bool) -> dict[str, Callable[[], Any]]:
    """By name, a function that gives that model. An adapter shares the weights of its base, so the model is
    good only until the next call of either."""
    four_bits.library()  # Before peft and transformers import it, which would let it download code.
    import peft

    device = devices.choose(resources.device)
    origins = [result.weights, result.base] if result.full and compare else [result.weights]
    form = _fitting(result, origins, (resources.memory or devices.usable(device)) - devices.used(device))
    if result.full:
        both = [_pretrained(origin, form, device) for origin in origins]
        return ({"base": lambda: both[1]} if compare else {}) | {"result": lambda: both[0]}
    Adapter(result)  # It refuses a base with other layers, which peft might take in silence.
    model = _pretrained(result.base, form, device)
    lora = peft.PeftModel.from_pretrained(model, str(result.folder), torch_device=str(device)).base_model
    base = {"base": lambda: lora.disable_adapter_layers() or model} if compare else {}
    return base | {"result": lambda: lora.enable_adapter_layers() or model}


def _fitting(result: Result, origins: list[Origin], room: int) -> dict[str, Any]:
    """The arguments for the run's own type, or else for the first smaller form that fits."""
    own, vocabulary = result.recipe.dtype, result.weights.config.vocab_size
    tensors = [tensor for origin in origins for tensor in origin.listed]
    packed = sum(tensor.nbytes for tensor in tensors if tensor.dtype == "U8")
    count = sum(math.prod(tensor.shape) for tensor in tensors if tensor.dtype != "U8")
    # transformers quantises only linear maps, and the experts of a mixture are not those.
    maps = (t for t in tensors if len(t.shape) == 2 and vocabulary not in t.shape and "expert" not in t.name)
    saving = 0 if packed else (2 - _NF4_BYTES) * sum(math.prod(tensor.shape) for tensor in maps)
    sizes = {own: count * getattr(torch, own).itemsize, "bfloat16": 2 * count, "4 bits": 2 * count - saving}
    for form, size in sizes.items():
        if (needed := _MARGIN * (size + packed)) > room:
            continue
        if form != own:
            log.warning("loading the model in %s, as it does not fit in %s", form, own)
        if form != "4 bits":
            return {"dtype": form}
        how = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": "bfloat16"}
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": how[k] for k in how})
        return {"dtype": "bfloat16", "quantization_config": config}
    raise ValueError(
        f"Even in 4 bits the model needs {needed / 2**30:,.1f} GiB, and {max(room, 0) / 2**30:,.1f} GiB are "
        f"free. `ringlet export {result.folder} --format gguf --output DIR` needs little memory, and "
        "llama.cpp and Ollama run what it makes from the disk, or on a card and the CPU together."
    )


def _pretrained(origin: Origin, form: dict[str, Any], device: torch.device) -> Any:
    """Of the class that an adapter's names are for. Settings that could name code are not passed on."""
    config = configure(origin.settings)
    kind: Any = type(architecture.as_saved(architecture.build(config, torch.float32, empty=True), config))
    safe = {"config": config, "generation_config": transformers.GenerationConfig(), "use_safetensors": True}
    model = kind.from_pretrained(origin.folder, device_map=device, trust_remote_code=False, **safe, **form)
    for module in model.modules():  # bitsandbytes repacks weights for some CPUs, and fails on these shapes.
        if hasattr(module, "quant_state") and (module.in_features % 64 or module.out_features % 32):
            module.support_avx512bf16_for_cpu = False
    return model
