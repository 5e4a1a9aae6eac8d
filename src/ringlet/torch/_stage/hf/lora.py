"""Low-rank adapters, with the arithmetic, the initial distribution and the names of peft's."""

import math
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ringlet.torch._stage import devices
from ringlet.torch._stage.arithmetic import product
from ringlet.torch._stage.units import Slot

# lora_alpha divided by the rank.
SCALE = 2


def targets_of(model: nn.Module, layers: str, routers: bool) -> dict[str, nn.Module]:
    """The linear maps of the layers, less those that peft would refuse, and perhaps those in `routers`.

    A router may extend `Linear` and return more than a tensor. Mamba's kernels read `out_proj` uncalled.
    """

    def below(parent: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        for name, module in parent.named_children():
            called_so = "Router" in type(module).__name__
            if not routers and (
                called_so or name == "router" or (name == "gate" and hasattr(parent, "experts"))
            ):
                continue
            if not (isinstance(module, nn.Linear) or _transposed(module)):
                yield from below(module, f"{path}.{name}")
            elif not (called_so or (name == "out_proj" and type(parent).__name__.endswith("Mixer"))):
                yield f"{path}.{name}", module

    return dict(below(model.get_submodule(layers), layers))


def attach(name: str, module: Any, rank: int) -> dict[str, Slot]:
    """Add an adapter to `module`. Its slots are named as in adapter_model.safetensors."""
    outputs, inputs = reversed(module.weight.shape) if _transposed(module) else module.weight.shape
    module.forward = MethodType(_adapt, module)  # With a partial, each layer would be compiled anew.
    return {
        f"base_model.model.{name}.{part}.weight": Slot(
            nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta")),
            [(module, part)],
            trained=True,
        )
        for part, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank)))
    }


def is_multiplied(module: nn.Module) -> bool:
    """Whether its own weight goes through `product`."""
    adapted = getattr(module.forward, "__func__", None) is _adapt
    return adapted and (type(module) is nn.Linear or _transposed(module))


def initial(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Seeded by name, so that it does not depend on which machine makes it, or in which order."""
    value, bound = torch.zeros(shape, dtype=torch.float32, device="cpu"), 1 / math.sqrt(shape[1])
    if name.endswith(".lora_A.weight"):
        value.uniform_(-bound, bound, generator=torch.Generator().manual_seed(devices.seed_of(seed, name)))
    return value


def adapter_config(
    model: nn.Module, targets: dict[str, nn.Module], rank: int, *, paths: bool
) -> dict[str, Any]:
    """What peft reads from adapter_config.json. With `paths`, it refuses a class that has other names."""
    short = {name.rpartition(".")[2] for name in targets}
    # peft matches a short name anywhere, such as in a vision tower or among the tensors of experts.
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    exact = {name for name in names if name.rpartition(".")[2] in short} == set(targets)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": SCALE * rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(short if exact and not paths else targets),
        "fan_in_fan_out": any(_transposed(module) for module in targets.values()),
    }


def _transposed(module: nn.Module) -> bool:
    """GPT-2's linear maps are of this class, whose weight has the inputs first."""
    return type(module).__name__ == "Conv1D"


def _adapt(module: Any, inputs: Tensor) -> Tensor:
    """The adapter's weights are kept in float32, and multiply in the layer's type."""
    rows, weight = inputs.reshape(-1, inputs.shape[-1]), module.weight
    if type(module) is nn.Linear or _transposed(module):
        output = product(rows, weight if _transposed(module) else weight.T)
        output = output if module.bias is None else output.add_(module.bias)
    else:
        output = type(module).forward(module, inputs).flatten(0, -2).clone()
    narrow = rows.to(output.dtype) @ module.lora_A.to(output.dtype).T
    output = output.addmm_(narrow * SCALE, module.lora_B.to(output.dtype).T)
    return output.view(*inputs.shape[:-1], output.shape[-1])
