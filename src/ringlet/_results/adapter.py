"""What an adapter adds to each of its base's weights."""

import re
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ringlet._finetune import output
from ringlet._models.config import configure
from ringlet._results.result import Result
from ringlet._text import printable
from ringlet.torch._stage.hf import architecture
from ringlet.torch._stage.hf.stored_names import StoredNames
from ringlet.torch._stage.weights import of_modules

_FIRST_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_(A\.weight|embedding_A)")


class Change(NamedTuple):
    """`scale * left @ right` is added to the weight."""

    left: Tensor
    right: Tensor
    scale: float
    #: As an embedding has, and GPT-2's linear maps.
    inputs_first: bool


class Adapter:
    """By the names that the base's weights have in memory. Raises `ValueError`."""

    def __init__(self, result: Result) -> None:
        config = configure(result.base.settings)
        self.model = architecture.as_saved(architecture.build(config, torch.float32, empty=True), config)
        self.names = StoredNames(self.model, of_modules(result.base.folder))
        scale = result.adapter_config["lora_alpha"] / result.adapter_config["r"]
        self.changes: dict[str, Change] = {}
        factors = safetensors.torch.load_file(result.folder / output.ADAPTER)
        for found in filter(None, map(_FIRST_FACTOR.fullmatch, list(factors))):
            name, second = f"{found[1]}.weight", found[0][: found.start(2)] + found[2].replace("A", "B")
            a, b = factors.pop(found[0]).float(), factors.pop(second).float()
            inputs_first = not isinstance(self.model.get_submodule(found[1]), torch.nn.Linear)
            left, right = (a.T, b.T) if inputs_first else (b, a)
            self.names.check(name, torch.Size([len(left), right.shape[1]]))
            self.changes[name] = Change(left, right, scale, inputs_first)
        if factors:
            raise ValueError(f"{result.folder} holds {printable(min(factors))}, which is no part of LoRA.")
        paths = {module: f"{path}.weight" for path, module in self.model.named_modules()}
        self.embedding = paths[self.model.get_input_embeddings()]
        self.head = paths[self.model.get_output_embeddings()]
        self.tied = self.names.stored([self.embedding]) == self.names.stored([self.head])
        one, other = (self.changes.get(name) for name in (self.embedding, self.head))
        alike = all(map(torch.equal, one[:2], other[:2])) if one and other else not (one or other)
        #: Whether the base's embedding is its head, and the adapter makes them differ.
        self.unties = self.tied and not alike
