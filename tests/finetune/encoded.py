"""Examples as text, under the chat templates that trl ships."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from lab import needs_module
from ringlet._finetune.data import Source, encoding
from ringlet._finetune.data.examples import IGNORED
from ringlet._finetune.data.records import records
from ringlet._finetune.data.rows import Row
from ringlet._finetune.data.stopping import Stopping
from tests.finetune import tiny

needs_module("trl")

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# What the generation settings of the templates' models stop on, besides the tokenizer's end.
STOPS = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|eot|END_OF_TURN_TOKEN|return|call|content_model_end_sampling)\|>"
    r"|<end_of_(?:turn|utterance)>|<turn\|>|<\|tool_response>|<.end.of.sentence.>|</assistant>"
)
_SPECIAL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</assistant>")


class Shown(NamedTuple):
    text: str
    # The untrained and the trained runs of tokens, which alternate.
    prompts: list[str]
    answers: list[str]


@functools.cache
def family(name):
    """A tokenizer with a template and its special tokens, and the tokens that its model stops on."""
    template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(sorted(set(_SPECIAL.findall(template))), special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": "</s>" if "mistral" in name else "<|endoftext|>"})
    stops = [] if "base" in name else STOPS.findall(template)
    stops += ["<|user|>", "<|observation|>"] * name.startswith("glm")
    if name == "llama3":
        tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
        tokenizer.add_bos_token = True
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)


def source(rows):
    table = [Row(f"line {number}", row) for number, row in enumerate(rows, 1)]
    return Source(records(table, (), lenient=False, file="")[0], [], [])


def encode(rows, tokenizer, stops=(), max_length=5000, learnable=lambda token: True, **options):
    data = rows if isinstance(rows, Source) else source(rows)
    return encoding.encode(data, tokenizer, Stopping(tokenizer, stops, learnable), max_length, 0, **options)


def shown(examples, tokenizer):
    found = []
    for ids, labels in examples.all():
        runs = itertools.groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORED)
        texts = [tokenizer.decode([token for token, _ in run]) for _, run in runs]
        found.append(Shown("".join(texts), texts[::2], texts[1::2]))
    return found


def chat(*texts, system=None):
    turns = zip(itertools.cycle(["user", "assistant"]), texts, strict=False)
    return [{"role": role, "content": text} for role, text in [("system", system), *turns] if text]
