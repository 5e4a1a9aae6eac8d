"""The pieces of a model: its tensors, the units that hold them, and the micro-batches that pass through."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Takes the name of a tensor, and its value.
Write = Callable[[str, Tensor], object]


@dataclass
class Slot:
    """A parameter or buffer of the model. A tied one has several places."""

    meta: Tensor
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    trained: bool = False
    #: A running statistic: training changes it, but not by a gradient.
    statistic: bool = False
    #: Of a frozen tensor: the type that it is used in, if that is not the one that it is kept in.
    working: torch.dtype | None = None
    #: From the form that it is kept in, and that type, to the form that it is used in.
    decode: Callable[[Tensor, Any], Tensor] = Tensor.to
    #: Whether it can be left in the model's files, and while it is, what reads it from there.
    streams: bool = False
    source: Callable[[], Tensor] | None = None

    @property
    def brought(self) -> bool:
        return bool(self.working and (self.source or self.value.dtype != self.working))

    @property
    def value(self) -> Tensor:
        value: Tensor = getattr(*self.places[0])
        return value

    def fill(self, value: Tensor) -> Tensor:
        if isinstance(self.meta, nn.Parameter):
            value = nn.Parameter(value, requires_grad=self.trained)
        for module, attribute in self.places:
            setattr(module, attribute, value)
        return value


@dataclass
class Unit:
    """What is never split between machines."""

    slots: dict[str, Slot] = field(default_factory=dict)
    #: "embedding" or "head". Empty for the numbered layers.
    role: str = ""
    layers: range = range(0)

    @property
    def changing(self) -> dict[str, Slot]:
        return {name: slot for name, slot in self.slots.items() if slot.trained or slot.statistic}

    @property
    def trained_bytes(self) -> int:
        return sum(slot.meta.nbytes for slot in self.slots.values() if slot.trained)

    @property
    def nbytes(self) -> int:
        return sum(slot.meta.nbytes for slot in self.slots.values())

    @property
    def streamable_bytes(self) -> int:
        return sum(slot.meta.nbytes for slot in self.slots.values() if slot.streams)

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Units with the same signature cost the same."""
        return tuple((slot.meta.shape, slot.trained) for slot in self.slots.values())


@dataclass
class MicroBatch:
    inputs: Tensor
    targets: Tensor
    #: The terms of its loss, and the tokens or examples that it has.
    count: int
    tokens: int
    mask: Tensor | None = None
    #: If examples are packed end to end in one row: their lengths, and each token's place in its own.
    lengths: tuple[int, ...] = ()
    positions: Tensor | None = None
    #: What the layers have kept of earlier tokens, if this continues an example.
    cache: dict[Any, Any] | None = None
    #: If this only stands for examples that must share a micro-batch: those.
    parts: tuple["MicroBatch", ...] = ()
    #: For each pair, the reference model's loss on the chosen example less that on the rejected.
    reference: Tensor | float = 0.0


class Pass(NamedTuple):
    """How a micro-batch goes through the model."""

    #: Seeds dropout, together with the unit's number.
    key: tuple[int, ...] = ()
    #: The units before this one keep only their input, and run again for the backward pass.
    recompute: int = 0
    #: Called between units in both directions. It raises to end the pass, which may take minutes on a CPU.
    check: Callable[[], None] = lambda: None


def slots_of(root: nn.Module) -> dict[str, Slot]:
    """Every tensor of the state dict, under the first of its names."""
    slots: dict[int, tuple[str, Slot]] = {}
    for name, tensor in root.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            meta = tensor.detach().to("meta")
            meta = nn.Parameter(meta, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta
            _, slot = slots.setdefault(id(tensor), (name, Slot(meta, trained=tensor.requires_grad)))
            owner, _, attribute = name.rpartition(".")
            slot.places.append((root.get_submodule(owner), attribute))
    return dict(slots.values())


def move_buffers(root: nn.Module, device: torch.device) -> None:
    """Buffers that no file holds, such as rotary frequencies, are small and stay on every machine."""
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_meta:
                setattr(module, name, buffer.to(device))


def digest_of(tensors: Iterable[Tensor] | Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in (tensors[name] for name in sorted(tensors)) if isinstance(tensors, Mapping) else tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(bytes_of(tensor))
    return digest.hexdigest()[:32]


def bytes_of(tensor: Tensor) -> memoryview:
    """Shares the memory of a contiguous tensor on the CPU."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
