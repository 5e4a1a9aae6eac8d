"""A transformers model without its weights, built from its configuration by transformers' own code."""

import contextlib
import copy
import hashlib
import json
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ringlet._extras import require
from ringlet._text import printable


class Unsupported(ValueError):
    def __init__(self, model_type: object, reason: str) -> None:
        super().__init__(f"Models of type {printable(repr(model_type))} cannot be trained here: {reason}.")


def configure(settings: dict[str, Any]) -> Any:
    """The configuration that config.json describes. Code that it points to is neither fetched nor run."""
    transformers = require("transformers", "finetune")
    kind = settings.get("model_type")
    if not isinstance(kind, str):
        raise ValueError("The model has no config.json that names its model_type.")
    if kind not in transformers.CONFIG_MAPPING:
        raise Unsupported(
            kind,
            f"transformers {transformers.__version__} does not know it, and code from a model's repository "
            "is never run. A newer transformers may have it",
        )
    if settings.get("quantization_config"):
        raise Unsupported(kind, "these weights are quantised. Use the model that they were made from")
    try:
        known = json.loads(json.dumps(settings), object_hook=_harmless)
        config = transformers.CONFIG_MAPPING[kind].from_dict(known)
    except Exception as error:
        raise ValueError(f"The model's config.json is not valid: {printable(str(error), 400)}") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise Unsupported(kind, "it is not a causal language model")
    return config


# These settings can name code or kernels on the hub. `attribute_map` can give any of them another name.
_NAMES_CODE = frozenset(
    {"attribute_map", "auto_map", "custom_pipelines", "attn_implementation", "experts_implementation"}
    | {f"_{kind}_implementation{suffix}" for kind in ("attn", "experts") for suffix in ("", "_internal")}
)


def _harmless(fields: dict[str, Any]) -> Any:
    """For objects at every depth, as transformers sets each field as an attribute of a configuration."""
    if fields.keys() == {"__float__"}:  # JSON has no infinity, so it writes {"__float__": "Infinity"}.
        return float(fields["__float__"])
    return {
        name: value for name, value in fields.items() if not (name in _NAMES_CODE or name.startswith("__"))
    }


def digest_of_settings(settings: dict[str, Any]) -> str:
    """Without those that say only where and how the model was saved."""
    ignored = _NAMES_CODE | {"_name_or_path", "transformers_version", "use_cache"}
    kept = {name: value for name, value in settings.items() if name not in ignored}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:12]


def build(config: Any, dtype: torch.dtype, *, empty: bool) -> Any:
    """If `empty`, parameters are on the meta device. Buffers are always real, as files lack some of them."""
    factory = require("transformers", "finetune").AutoModelForCausalLM
    with _parameters_on_meta() if empty else contextlib.nullcontext():
        return factory.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)


def layers_of(model: Any) -> str:
    """The name of the model's list of decoder layers."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for scope in model.get_decoder(), model:
        lists = [
            found for found in scope.modules() if isinstance(found, nn.ModuleList) and len(found) == count
        ]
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
