"""Low-rank adapters, with the arithmetic, the initial distribution and the names of peft's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ringlet.torch._stage import devices
from ringlet.torch._stage.arithmetic import product
from ringlet.torch._stage.units import Slot

# lora_alpha divided by the rank, unless it is given.
SCALE = 2
PREFIX = "base_model.model."


@dataclass
class Use:
    """Shared by a model's adapters."""

    scale: float
    dropout: float
    #: The ending of the tensors that are used. With None, the adapters are off.
    copy: str | None = ""


def targets_of(model: nn.Module, layers: str, routers: bool) -> dict[str, nn.Module]:
    """The linear maps of the layers, less those that peft would refuse, and perhaps those in `routers`.

    A router may extend `Linear` and return more than a tensor. Mamba's kernels read `out_proj` uncalled.
    """

    def below(parent: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        for name, module in parent.named_children():
            called_so = "Router" in type(module).__name__
            routes = called_so or name == "router" or (name == "gate" and hasattr(parent, "experts"))
            if routes and not routers:
                continue
            if not (isinstance(module, nn.Linear) or _transposed(module)):
                yield from below(module, f"{path}.{name}")
            elif not (called_so or (name == "out_proj" and type(parent).__name__.endswith("Mixer"))):
                yield f"{path}.{name}", module

    return dict(below(model.get_submodule(layers), layers))


def candidates(model: Any, layers: str) -> dict[str, nn.Module]:
    """All that can have an adapter, from the embedding to the head."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return {names[embedding]: embedding, **targets_of(model, layers, routers=True), names[head]: head}


def attach(module: Any, rank: int, use: Use, copy: str) -> dict[str, Slot]:
    """Add an adapter to `module`, or a frozen `copy`. The slots' names end as in peft's file."""
    table = isinstance(module, nn.Embedding)
    outputs, inputs = reversed(module.weight.shape) if table or _transposed(module) else module.weight.shape
    if not copy:  # With a partial, each layer would be compiled anew.
        module.forward = partial(_look_up, module, module.forward) if table else MethodType(_adapt, module)
        module.lora = use
    return {
        f"lora_embedding_{part}" if table else f"lora_{part}.weight": Slot(
            nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta")),
            [(module, f"lora_{part}{copy}")],
            trained=not copy,
        )
        for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }


def added(module: Any, rows: Tensor, output: Tensor) -> Tensor:
    """`output`, with what any adapter adds. Its weights are in float32, and multiply in the layer's type."""
    if (use := getattr(module, "lora", None)) is None or use.copy is None:
        return output
    a, b = (getattr(module, part + use.copy).to(output.dtype) for part in ("lora_A", "lora_B"))
    rows = functional.dropout(rows, use.dropout, module.training) if use.dropout else rows
    return output.addmm_(rows.to(output.dtype) @ a.T * use.scale, b.T)


def is_multiplied(module: nn.Module) -> bool:
    """Whether its own weight goes through `product`."""
    adapted = getattr(module.forward, "__func__", None) is _adapt
    return adapted and (type(module) is nn.Linear or _transposed(module))


def initial(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Seeded by name, so that it does not depend on which machine makes it, or in which order."""
    value, bound = torch.zeros(shape, dtype=torch.float32, device="cpu"), 1 / math.sqrt(shape[1])
    generator = torch.Generator().manual_seed(devices.seed_of(seed, name))
    if name.endswith(".lora_A.weight"):
        value.uniform_(-bound, bound, generator=generator)
    return value.normal_(generator=generator) if name.endswith(".lora_embedding_B") else value


def adapter_config(model: nn.Module, targets: set[str], *, paths: bool) -> dict[str, Any]:
    """For peft's adapter_config.json. With `paths`, it refuses a class that has other names."""
    short = {name.rpartition(".")[2] for name in targets}
    # peft matches a short name anywhere, such as in a vision tower or among the tensors of experts.
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    exact = {name for name in names if name.rpartition(".")[2] in short} == targets
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "bias": "none",
        "target_modules": sorted(short if exact and not paths else targets),
        "fan_in_fan_out": any(_transposed(model.get_submodule(name)) for name in targets),
    }


def _transposed(module: nn.Module) -> bool:
    """GPT-2's linear maps are of this class, whose weight has the inputs first."""
    return type(module).__name__ == "Conv1D"


def _adapt(module: Any, inputs: Tensor) -> Tensor:
    rows, weight = inputs.reshape(-1, inputs.shape[-1]), module.weight
    if type(module) is nn.Linear or _transposed(module):
        output = product(rows, weight if _transposed(module) else weight.T)
        output = output if module.bias is None else output.add_(module.bias)
    else:
        output = type(module).forward(module, inputs).flatten(0, -2).clone()
    return added(module, rows, output).view(*inputs.shape[:-1], output.shape[-1])


def _look_up(module: Any, forward: Any, ids: Tensor) -> Tensor:
    """An embedding that scales its rows, as Gemma's does, scales the adapter's too."""
    output: Tensor = forward(ids)
    if (use := module.lora).copy is None:
        return output
    a, b = (getattr(module, part + use.copy) for part in ("lora_A", "lora_B"))
    scale: float = use.scale * getattr(module, "embed_scale", 1)
    return output + functional.linear(functional.embedding(ids, a.T), b) * scale
