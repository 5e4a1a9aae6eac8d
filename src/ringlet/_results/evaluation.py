"""Loss and exact answers. One pass gives both: greedy decoding writes an answer if, and only if, each of its
tokens is the likeliest after those before it."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from ringlet._finetune import data
from ringlet._finetune.data.encoding import encode
from ringlet._finetune.data.examples import IGNORED, Example
from ringlet._finetune.data.records import Text
from ringlet._results.result import Result


def read(
    result: Result, name: str, columns: str | None, subset: str | None, most: int | None, length: int | None
) -> tuple[list[Example], set[int], list[str]]:
    """The examples, the tokens that end their answers, and notes on how they were read."""
    recipe, limit = result.recipe, getattr(result.weights.config, "max_position_embeddings", None)
    if length and limit and length > limit:
        raise ValueError(f"The model takes at most {limit} tokens, which is less than --max-length {length}.")
    source = data.held_out(name, recipe.columns if columns is None else columns, subset, most, name)
    with data.naming(name):
        dataset = encode(source, result.tokenizer, result.stopping, length or recipe.max_length, recipe.seed)
    plain = all(isinstance(record, Text) for record in source.validation)
    return dataset.validation.all(), set() if plain else result.stopping.ids, dataset.notes


@torch.inference_mode()
def score(model: Any, examples: Iterable[Example], stop: Collection[int]) -> dict[str, float]:
    """The mean loss of the trained tokens. Answers count if they reach a stop token, so if they are uncut."""
    loss, tokens, exact = 0.0, 0, list[bool]()
    for ids, labels in examples:
        places = np.flatnonzero(labels != IGNORED)
        logits = model(input_ids=torch.tensor(ids, device=model.device)[None], use_cache=False).logits
        logits, wanted = logits[0, places - 1].float().cpu(), ids[places]
        loss += torch.nn.functional.cross_entropy(logits, torch.tensor(wanted), reduction="sum").item()
        tokens += len(places)
        chosen = logits.argmax(-1).numpy()
        for answer in np.split(np.arange(len(places)), np.flatnonzero(np.diff(places) > 1) + 1):
            # Generation ends at the first stop token, and any of them will do.
            if (end := next((at for at in answer if wanted[at] in stop), None)) is not None:
                text = slice(answer[0], end)
                exact.append(chosen[end] in stop and bool((chosen[text] == wanted[text]).all()))
    return {"loss": loss / tokens, "exact": sum(exact), "answers": len(exact)}
