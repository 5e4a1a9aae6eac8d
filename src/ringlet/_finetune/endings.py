"""What a model's files say about the tokens that can end an answer."""

import functools
from typing import Any

import torch

from ringlet._finetune.data.stopping import Stopping
from ringlet._models import files
from ringlet._models.folder import naming
from ringlet._models.origin import Origin
from ringlet._safetensors import DTYPES

GENERATION = "generation_config.json"
# Tokens that training never saw have all had the same gradient, so their rows of the output layer are nearly
# one. As a share of its length, the row of `<|im_end|>` is 0.014 from another in SmolLM2-135M, and 0.137 in
# the model that was tuned from it.
_SAME_ROW = 0.03
# Such tokens are added together, so a twin is near.
_NEIGHBOURS = 8
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def generation_settings(origin: Origin, model_files: dict[str, bytes]) -> dict[str, Any]:
    """Without a file of them, transformers takes the special tokens of config.json."""
    if found := model_files.get(GENERATION):
        return files.settings(GENERATION, found)
    return {name: token for name in _TOKENS if (token := getattr(origin.config, name, None)) is not None}


def stopping_for(origin: Origin, tokenizer: Any, generation: dict[str, Any], look: bool) -> Stopping:
    """Unless it may `look` at the weights, every token counts as one that can be learnt."""
    given = generation.get("eos_token_id")
    configured = [
        token for token in (given if isinstance(given, list) else [given]) if isinstance(token, int)
    ]
    return Stopping(tokenizer, configured, functools.cache(lambda token: not look or _seen(origin, token)))


def _seen(origin: Origin, token: int) -> bool:
    size = origin.config.vocab_size
    tables = [
        t for t in origin.listed if len(t.shape) == 2 and t.shape[0] == size and "per_layer" not in t.name
    ]
    heads = [t for t in tables if t.name.endswith(("head.weight", "out.weight", "output.weight"))]
    if not tables or token >= size:
        return True
    head, first = (heads or tables)[0], max(token - _NEIGHBOURS, 0)
    count, width = min(token + _NEIGHBOURS + 1, size) - first, head.nbytes // size
    with naming(origin.name):
        data = bytearray(origin.read(head.shard, count * width, head.offset + first * width))
    rows = torch.frombuffer(data, dtype=getattr(torch, DTYPES[head.dtype])).view(count, -1).float()
    row = rows[token - first]
    return bool((rows - row).norm(dim=1).sort().values[1] > _SAME_ROW * row.norm() > 0)
