"""Fetches the pretrained models that tests load, as the tests themselves have no network."""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
_FILES = ["*config.json", "*tokens_map.json", "model.safetensors", "tokenizer*", "vocab.*", "merges.txt"]


def cached(name: str) -> str | None:
    try:
        folder = snapshot_download(name, allow_patterns=_FILES, local_files_only=True)
    except OSError:
        return None
    return folder if Path(folder, "model.safetensors").exists() else None


def fetch(name: str) -> str:
    return cached(name) or snapshot_download(name, allow_patterns=_FILES)


if __name__ == "__main__":
    for model in MODELS:
        try:
            fetch(model)
        except OSError as error:
            print(f"Could not fetch {model}, which some tests need: {error}", file=sys.stderr)
