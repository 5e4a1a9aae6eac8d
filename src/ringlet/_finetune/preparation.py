"""Makes a job from what the user asked for. The quick checks come before the download of any weight."""

import contextlib
import math
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ringlet._finetune import data
from ringlet._finetune.data.encoding import Dataset, encode
from ringlet._finetune.job import Description, Job, examples_digest
from ringlet._finetune.output import Record
from ringlet._finetune.reporter import Reporter
from ringlet._finetune.request import Request
from ringlet._membership.view import Terms
from ringlet._models import files
from ringlet._models.folder import naming
from ringlet._models.origin import Origin
from ringlet._models.tensors import Tensor, model_digest
from ringlet._recipe import FULL_LR, LORA_LR, MAX_LENGTH, Dtype, Recipe
from ringlet.torch._stage.hf import self_check

# A smaller model trains in float32, which is quicker on most processors and gives the same loss on any split.
BFLOAT16_FROM = 10**9


def prepare(
    asked: Request, source: data.Source, terms: Terms, reporter: Reporter, stored: Record | None = None
) -> tuple[Job, Path]:
    """The job, and the folder that holds the model's weights. Raises `ValueError`."""
    chosen = (stored.defaults() if stored else {}) | asked.given
    with contextlib.ExitStack() as stack:
        with naming(asked.model):
            origin = Origin(asked.model, _revision(asked, stored))
            hashed = stack.enter_context(origin.hashing())
            tokenizer = origin.tokenizer()
            chosen["max_length"] = _max_length(chosen.get("max_length"), origin.config)
        recipe = Recipe(**chosen)
        with data.naming(asked.data):
            dataset = encode(source, tokenizer, recipe.max_length, recipe.seed)
        reporter.data(dataset)
        with naming(asked.model):
            _check_vocabulary(dataset, origin.config)
            model_files = origin.files(tokenizer)
            self_check.verified_layout(files.settings(files.CONFIG, model_files[files.CONFIG]))
            reporter.say(f"Reading the weights of {asked.model}...")
            tensors = hashed()

    found = {
        "model": model_digest(tensors, model_files[files.CONFIG]),
        "examples": examples_digest(dataset.training, dataset.validation),
        "steps": asked.given.get("steps")
        or math.ceil(recipe.epochs * len(dataset.training) / recipe.batch_size),
    }
    defaults = {
        "lr": LORA_LR if recipe.lora_rank else FULL_LR,
        "dtype": _dtype(tensors),
        "lora_routers": False,
    }
    recipe = replace(recipe, **defaults | chosen | found)
    stop = _stop_tokens(tokenizer, model_files)
    description = Description(
        recipe, terms, origin.name, asked.data, origin.hub, tensors, stop, [*asked.given]
    )
    return Job(description, dataset.training, dataset.validation, model_files), origin.folder


def _revision(asked: Request, stored: Record | None) -> str | None:
    """A run resumes on the commit that it began with, wherever its branch has moved since."""
    revision: str | None = asked.given.get("revision")
    if stored and stored.model == asked.model and revision in (None, stored.recipe.revision):
        return stored.commit or revision
    return revision


def _max_length(asked: int | None, config: Any) -> int:
    most: int | None = getattr(config, "max_position_embeddings", None)
    if asked and most and asked > most:
        raise ValueError(f"it takes at most {most} tokens, which is less than --max-length {asked}")
    return asked or min(MAX_LENGTH, most or MAX_LENGTH)


def _check_vocabulary(dataset: Dataset, config: Any) -> None:
    highest = max(examples.tokens.max(initial=0) for examples in (dataset.training, dataset.validation))
    if highest >= config.vocab_size:
        raise ValueError(
            f"its tokenizer gives the token {highest}, but it has only {config.vocab_size} embeddings"
        )


def _dtype(tensors: list[Tensor]) -> Dtype:
    stored_so = sum(math.prod(tensor.shape) for tensor in tensors if tensor.dtype == "BF16")
    return "bfloat16" if stored_so >= BFLOAT16_FROM else "float32"


def _stop_tokens(tokenizer: Any, model_files: dict[str, bytes]) -> list[int]:
    name = "generation_config.json"
    given = files.settings(name, model_files.get(name, b"{}")).get("eos_token_id")
    tokens = [tokenizer.eos_token_id, *(given if isinstance(given, list) else [given])]
    return sorted({token for token in tokens if isinstance(token, int) and token >= 0})
