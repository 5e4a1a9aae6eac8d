"""Makes a job from what the user asked for. The quick checks come before the download of any weight."""

import contextlib
import functools
import hashlib
import math
from typing import Any

import torch
from msgspec.structs import replace

from ringlet._finetune import data, endings
from ringlet._finetune.data.encoding import Dataset, encode
from ringlet._finetune.job import Description, Job, examples_digest
from ringlet._finetune.output import FIRST_RELEASE, Record
from ringlet._finetune.reporter import Reporter
from ringlet._membership.view import Terms
from ringlet._models import files
from ringlet._models.config import configure
from ringlet._models.folder import naming
from ringlet._models.origin import Origin
from ringlet._models.tensors import model_digest, stored_dtype
from ringlet._recipe import DPO_LR, FULL_LR, LORA_LR, MAX_LENGTH, WARMUP, Recipe, Request
from ringlet.torch._stage.hf import self_check
from ringlet.torch._stage.hf.adapters import read_adapter
from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.hf.quantizer import quantized
from ringlet.torch._stage.weights import listed_only, of_hashed


def prepare(
    asked: Request, source: data.Source, terms: Terms, reporter: Reporter, stored: Record | None = None
) -> tuple[Job, Origin]:
    """The job, and its model. In a dry run the tensors have no digests. Raises `ValueError`."""
    chosen = (stored.defaults() if stored else {}) | asked.given
    start, decided = read_adapter(path, asked.given) if (path := asked.given.get("adapter")) else (b"", {})
    chosen |= {"adapter_digest": ""} | decided
    Recipe(**chosen).check()
    source = source._replace(paired=chosen.get("objective") == "dpo")
    with contextlib.ExitStack() as stack:
        with naming(asked.model):
            origin = Origin(asked.model, _revision(asked, stored))
            hashed = None if asked.dry_run else stack.enter_context(origin.hashing())
            tokenizer = origin.tokenizer()
            chosen["max_length"] = _max_length(chosen.get("max_length"), origin.config)
            model_files, as_saved = origin.files(tokenizer), (tokenizer.eos_token, tokenizer.chat_template)
            layout = self_check.verified_layout(files.settings(files.CONFIG, model_files[files.CONFIG]))
            recipe, generation = Recipe(**chosen), endings.generation_settings(origin, model_files)
            # With --full the output layer learns too. A dry run fetches no weight, not even a row.
            here = all((origin.folder / tensor.shard).exists() for tensor in origin.listed)
            look = recipe.lora_rank is not None and (here or not asked.dry_run)
        loan = endings.loan(origin, tokenizer, generation) if look else None
        if loan and not start and "head" in (chosen.setdefault("lora_targets", "all-linear,head") or ""):
            start = endings.swapping(origin, *loan, recipe)
            recipe = replace(recipe, lora_targets=chosen["lora_targets"])
            chosen["adapter_digest"] = hashlib.sha256(start).hexdigest()
            reporter.say("The model never saw its end token, so its head gets an adapter too.")
        swapped = loan if loan and b"head.lora_A" in start else ()  # Also in an earlier result.
        if start or recipe.lora_targets:  # A wrong one is refused before any weight is downloaded.
            (weights := listed_only(origin)).adapter = start
            LanguageModel(configure(weights.config), layout, weights, recipe, torch.device("cpu"))
        with data.naming(asked.data):
            stopping = endings.stopping_for(origin, tokenizer, generation, look, swapped)
            encoded = functools.partial(encode, source, tokenizer, stopping, recipe.max_length, recipe.seed)
            dataset = encoded()
            if stored and stored.release == FIRST_RELEASE:
                first = encoded(first_format=True)
                dataset = first if examples_digest(*first[:2]) == stored.recipe.examples else dataset
        reporter.data(dataset)
        with naming(asked.model):
            _check_vocabulary(dataset, origin.config)
            stop = sorted(stopping.ids)
            if (tokenizer.eos_token, tokenizer.chat_template) != as_saved:
                model_files = origin.files(tokenizer)
            model_files[endings.GENERATION] = files.to_json(generation | {"eos_token_id": stop})
            if hashed:
                reporter.say(f"Reading the weights of {asked.model}...")
            tensors = hashed() if hashed else origin.listed

    rows = len(dataset.training) // (1 + source.paired)
    found = {
        "model": model_digest(tensors, model_files[files.CONFIG]),
        "examples": examples_digest(dataset.training, dataset.validation),
        "steps": asked.given.get("steps") or math.ceil(recipe.epochs * rows / recipe.batch_size),
    }
    defaults = {
        "lr": DPO_LR if source.paired else LORA_LR if recipe.lora_rank else FULL_LR,
        "dtype": stored_dtype(tensors),
        "lora_routers": False,
        "schedule": "linear",
        "warmup": WARMUP,
    }
    recipe = replace(recipe, **defaults | chosen | found)
    original = []
    if recipe.quantize and not asked.dry_run:
        packed = quantized(of_hashed(origin, tensors), recipe.model, reporter.say)
        original, tensors = tensors, [*packed.tensors.values()]
    description = Description(
        recipe, terms, origin.name, asked.data, origin.hub, tensors, stop, [*asked.given], original=original
    )
    return Job(description, dataset.training, dataset.validation, model_files, start), origin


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
