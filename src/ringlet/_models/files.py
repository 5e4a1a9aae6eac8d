"""The small files that travel with a job. Their names are fixed, and nothing in them may name code to run."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ringlet._text import printable

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_FILES = (TOKENIZER, "tokenizer_config.json", "chat_template.jinja")
# Text needs no processor, but other tools do not open a model that also takes images without one.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
NAMES = (CONFIG, "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)
TEMPLATES = "additional_chat_templates"
NAMED_TEMPLATE = re.compile(rf"{TEMPLATES}/\w[\w.-]{{0,99}}\.jinja")

# transformers would import code from a repository, or open another file, for the values of these keys.
# `attribute_map` can give any of them another name.
_UNSAFE_KEYS = ("attribute_map", "auto_map", "custom_pipelines", "custom_generate", "transformers_weights")
_UNSAFE_ENDINGS = ("_implementation", "_file", "_files")
# JSON has no infinity, so transformers writes {"__float__": "Infinity"}.
INFINITY = {"__float__"}


def checked(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files without their unsafe settings. Raises `ValueError`."""
    if unknown := [name for name in files if name not in NAMES and not NAMED_TEMPLATE.fullmatch(name)]:
        raise ValueError(f"'{printable(min(unknown))}' is not one of a model's files")
    if missing := {CONFIG, TOKENIZER} - files.keys():
        raise ValueError(f"it has no {min(missing)}")
    return {
        name: to_json(settings(name, data)) if name.endswith("config.json") else data
        for name, data in files.items()
    }


def safe(fields: dict[str, Any]) -> dict[str, Any]:
    """For objects at every depth, as transformers sets each field as an attribute of a configuration."""
    return {
        key: value
        for key, value in fields.items()
        if fields.keys() == INFINITY
        or not (key.startswith("_") or key in _UNSAFE_KEYS or key.endswith(_UNSAFE_ENDINGS))
    }


def settings(name: str, data: bytes, hook: Callable[[Any], Any] = safe) -> dict[str, Any]:
    """The safe part of a JSON file of settings. Raises `ValueError`."""
    try:
        found = json.loads(data, object_hook=hook)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {name} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"its {name} is not a JSON object")
    return found


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
