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
        model = architecture.as_saved(architecture.build(config, torch.float32, empty=True), config)
        self.names = StoredNames(model, of_modules(result.base.folder))
        self.shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        scale = result.adapter_config["lora_alpha"] / result.adapter_config["r"]
        modules = {f"{path}.weight": module for path, module in model.named_modules()}
        self.changes: dict[str, Change] = {}
        factors = safetensors.torch.load_file(result.folder / output.ADAPTER)
        for found in filter(None, map(_FIRST_FACTOR.fullmatch, list(factors))):
            name, second = f"{found[1]}.weight", found[0][: found.start(2)] + found[2].replace("A", "B")
            a, b = factors.pop(found[0]).float(), factors.pop(second).float()
            inputs_first = not isinstance(modules.get(name), torch.nn.Linear)
            left, right = (a.T, b.T) if inputs_first else (b, a)
            if self.shapes.get(name) != (len(left), right.shape[1]):
                raise ValueError(f"The adapter does not fit {result.base.name}, at {printable(name)}.")
            self.changes[name] = Change(left, right, scale, inputs_first)
        if factors:
            raise ValueError(f"{result.folder} holds {printable(min(factors))}, which is no part of LoRA.")
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        self.embedding, self.head = (next(name for name in modules if modules[name] is end) for end in ends)
        tied = ends[0].weight is ends[1].weight
        #: Whether the base's embedding is its head, and the adapter makes them differ.
        self.unties = tied and (self.embedding in self.changes or self.head in self.changes)
