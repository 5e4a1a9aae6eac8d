"""A model's configuration, as transformers' own code reads it."""

import hashlib
import json
from typing import Any

from ringlet._extras import require
from ringlet._models import files
from ringlet._text import printable

# These say only where and how a model was saved. Checkpoints record the digest, so the set cannot change.
_INCIDENTAL = frozenset(
    {"_name_or_path", "attribute_map", "auto_map", "custom_pipelines", "transformers_version", "use_cache"}
    | {f"{kind}_implementation" for kind in ("attn", "experts", "_attn", "_experts")}
    | {"_attn_implementation_internal", "_experts_implementation_internal"}
)
_QUANTISED = ("quantization_config", "quantization")


class Unsupported(ValueError):
    def __init__(self, model_type: object, reason: str) -> None:
        super().__init__(f"Models of type {printable(repr(model_type))} cannot be trained here: {reason}.")


def configure(settings: dict[str, Any]) -> Any:
    """The configuration that config.json describes. Code that it points to is neither fetched nor run."""
    transformers = require("transformers", "finetune")
    if not isinstance(kind := settings.get("model_type"), str):
        raise ValueError("its config.json names no model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise Unsupported(
            kind,
            f"transformers {transformers.__version__} does not know it, and code from a model's repository "
            "is never run. A newer transformers may have it",
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(
            json.loads(json.dumps(settings), object_hook=_read)
        )
    except Exception as error:  # Each model checks its settings in its own way.
        raise ValueError(f"its config.json is not valid: {printable(str(error), 400)}") from error
    text = config.get_text_config()
    for how in (getattr(part, key, None) for part in (config, text) for key in _QUANTISED):
        named = how if isinstance(how, dict) else {}
        if how is not None and not named.get("load_in_4bit"):
            method = printable(str(named.get("quant_method", "an unnamed method")))
            raise ValueError(
                f"it is quantised by {method}, and only bitsandbytes' 4 bits can be read. Give a copy of it "
                "in 16 bits: what does not fit is streamed"
            )
    # Of a model that also takes images, the part that reads and writes text is trained.
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.is_encoder_decoder or not any(type(config) in each for each in classes):
        raise Unsupported(kind, "it is not a causal language model")
    return config


def digest_of_settings(settings: dict[str, Any]) -> str:
    kept = {name: value for name, value in settings.items() if name not in _INCIDENTAL}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:12]


def _read(fields: dict[str, Any]) -> Any:
    return float(fields["__float__"]) if fields.keys() == files.INFINITY else files.safe(fields)
