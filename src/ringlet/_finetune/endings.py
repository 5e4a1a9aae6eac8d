"""What a model's files say about the tokens that can end an answer."""

import functools
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch

from ringlet._finetune.data.stopping import Stopping, spares
from ringlet._models import files
from ringlet._models.folder import naming
from ringlet._models.origin import Origin
from ringlet._recipe import Recipe
from ringlet._safetensors import DTYPES
from ringlet.torch._stage.hf import lora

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


def stopping_for(
    origin: Origin, tokenizer: Any, generation: dict[str, Any], look: bool, swapped: Sequence[int] = ()
) -> Stopping:
    """Unless it may `look` at the weights, every token counts as one that can be learnt."""
    learnable = functools.cache(lambda token: not look or _seen(origin, token) != (token in swapped))
    return Stopping(tokenizer, _configured(generation), learnable)


def loan(origin: Origin, tokenizer: Any, generation: dict[str, Any]) -> tuple[int, int] | None:
    """If the base stops only on tokens that it never saw: one of those, and a spare one that it did see.

    Tools that put an adapter on its base take the stop tokens from the base, so no other will do there.
    """
    stops = [token for token in _configured(generation) if 0 <= token < len(tokenizer)]
    if not stops or any(_seen(origin, token) for token in stops):
        return None
    template = str(tokenizer.chat_template)
    stop = min(stops, key=lambda token: tokenizer.convert_ids_to_tokens(token) not in template)
    usable = (spare for spare in spares(tokenizer) if len(_rows(origin, spare, 1)))
    return next(((stop, spare) for spare in usable if _seen(origin, spare)), None)


def swapping(origin: Origin, stop: int, spare: int, recipe: Recipe) -> bytes:
    """An adapter for the head that swaps two rows. One that starts from nothing learns too slowly."""
    rank, size = recipe.lora_rank or 0, origin.config.vocab_size
    change = _rows(origin, spare, 1) - _rows(origin, stop, 1)
    a, b = torch.nn.functional.pad(change, (0, 0, 0, rank - 1)), torch.zeros(size, rank)
    b[[stop, spare], 0] = torch.tensor([1, -1]) * rank / (recipe.lora_alpha or lora.SCALE * rank)
    return safetensors.torch.save({"head.lora_A.weight": a, "head.lora_B.weight": b})


def _configured(generation: dict[str, Any]) -> list[int]:
    given = generation.get("eos_token_id")
    return [token for token in (given if isinstance(given, list) else [given]) if isinstance(token, int)]


def _seen(origin: Origin, token: int) -> bool:
    first = max(token - _NEIGHBOURS, 0)
    if len(rows := _rows(origin, first, token + _NEIGHBOURS + 1 - first)) <= token - first:
        return True
    row = rows[token - first]
    return bool((rows - row).norm(dim=1).sort().values[1] > _SAME_ROW * row.norm() > 0)


def _rows(origin: Origin, first: int, count: int) -> torch.Tensor:
    """Of the output layer, as far as it goes."""
    size = origin.config.vocab_size
    tables = [t for t in origin.listed if t.shape[:-1] == (size,) and "per_layer" not in t.name]
    heads = [t for t in tables if t.name.endswith(("head.weight", "out.weight", "output.weight"))]
    if not tables or (count := min(count, size - first)) <= 0:
        return torch.empty(0)
    head = (heads or tables)[0]
    with naming(origin.name):
        data = origin.read(head.shard, count * head.nbytes // size, head.offset + first * head.nbytes // size)
    return torch.frombuffer(bytearray(data), dtype=getattr(torch, DTYPES[head.dtype])).view(count, -1).float()
