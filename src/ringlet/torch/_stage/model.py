"""A model as the pipeline sees it: a chain of units, each of which is in memory or not."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from ringlet._pipeline.planning.estimate import Cost
from ringlet.torch._stage import devices


@dataclass
class Slot:
    """A parameter or buffer of the model. A tied one has several places."""

    meta: Tensor
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    trained: bool = False
    #: A running statistic: training changes it, but not by a gradient.
    statistic: bool = False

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

    @property
    def tensors(self) -> list[Tensor]:
        return [self.inputs, self.targets] + ([] if self.mask is None else [self.mask])


class Pass(NamedTuple):
    """How a micro-batch goes through the model."""

    #: Seeds dropout, together with the unit's number.
    key: tuple[int, ...] = ()
    #: Keep only each unit's input, and run the unit again for the backward pass.
    recompute: bool = False
    #: Called between units in both directions. It raises to end the pass, which may take minutes on a CPU.
    check: Callable[[], None] = lambda: None


class Model(ABC):
    """Owns the tensors of the units that are loaded. For one thread at a time."""

    root: nn.Module
    units: list[Unit]
    #: The first and the last unit share a tensor, so one machine holds both.
    tied: bool = False
    #: What must be equal wherever the trained tensors are used, in words.
    identity: dict[str, str]
    #: From a value that older checkpoints have in their identity to today's.
    former: dict[str, str]

    def __init__(self, device: torch.device, autocast: bool) -> None:
        self.device, self._autocast = device, autocast

    @abstractmethod
    def prepare(self, batch: Any) -> MicroBatch:
        """Check one of the program's micro-batches."""

    @abstractmethod
    def forward(self, units: range, hidden: Tensor, batch: MicroBatch, how: Pass) -> Tensor:
        """Run `units`, which end before the last. The first unit's `hidden` is `batch.inputs`."""

    @abstractmethod
    def outputs(self, hidden: Tensor, batch: MicroBatch, how: Pass) -> Iterator[tuple[Tensor, Tensor]]:
        """Run the last unit, perhaps in several pieces. Yields the output of each, with its targets."""

    @abstractmethod
    def measure(self, example: MicroBatch, room: int, objective: "Objective") -> list[Cost]:
        """Run the units on random weights. One that needs more than `room` bytes is not run."""

    @abstractmethod
    def fetch(self, names: Collection[str]) -> None:
        """Have the source make the initial values of these slots readable."""

    @abstractmethod
    def initial(self, name: str) -> Tensor:
        """A slot's value before any training, in memory of its own."""

    def writing(self, write: Callable[[str, Tensor], object]) -> Callable[[str, Tensor], object]:
        """Takes the slots' values, and gives them to `write` as a result should hold them."""
        return write

    @property
    def trained(self) -> dict[str, Tensor]:
        """The tensors of a result, on the meta device."""
        found: dict[str, Tensor] = {}
        write = self.writing(found.__setitem__)
        for name, slot in (item for unit in self.units for item in unit.changing.items()):
            write(name, slot.meta.detach())
        return found

    def load(self, unit: int, names: Collection[str], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        slots, values = self.units[unit].slots, {}
        # The largest first, as converting one needs room for both of its forms.
        for name in sorted(names, key=lambda name: -slots[name].meta.nbytes):
            values[name] = slots[name].fill(read(name).to(self.device, slots[name].meta.dtype).contiguous())
        return {name: values[name] for name in names}

    def unload(self, unit: int) -> None:
        for slot in self.units[unit].slots.values():
            slot.fill(slot.meta.detach())

    @contextlib.contextmanager
    def random_weights(self, unit: int) -> Iterator[list[Tensor]]:
        def random(name: str) -> Tensor:
            value = torch.zeros_like(self.units[unit].slots[name].meta, device=self.device)
            return value.uniform_(0, 0.01) if value.is_floating_point() else value

        try:
            yield list(self.load(unit, self.units[unit].slots, random).values())
        finally:
            self.unload(unit)

    @contextlib.contextmanager
    def running(self, *, training: bool) -> Iterator[None]:
        """Modules that the program put in evaluation mode stay so in training."""
        changed = [] if training else [module for module in self.root.modules() if module.training]
        for module in changed:
            module.training = False
        try:
            with devices.private_random_state(self.device), torch.set_grad_enabled(training):
                yield
        finally:
            for module in changed:
                module.training = True

    def arithmetic(self) -> contextlib.AbstractContextManager[object]:
        if not self._autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def run_unit(self, unit: int, how: Pass, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a unit so that its random numbers do not depend on which machine holds it."""

        def seeded(*args: Any) -> Any:
            if how.recompute and self.device.type == "cpu":
                devices.trim_heap()  # The inputs that are kept would pin the freed activations between them.
            devices.seed(self.device, *how.key, unit)
            return call(*args, **kwargs)

        how.check()
        if args[0].requires_grad:
            args[0].register_hook(lambda gradient: how.check())
        # A second run would count the micro-batch twice in the running statistics.
        if how.recompute and not any(slot.statistic for slot in self.units[unit].slots.values()):
            return torch.utils.checkpoint.checkpoint(
                seeded, *args, use_reentrant=False, preserve_rng_state=False
            )
        return seeded(*args)


class Objective(Protocol):
    """What training makes smaller."""

    def losses(self, model: Model, hidden: Tensor, batch: MicroBatch, how: Pass) -> Iterator[Tensor]:
        """From the last unit's input. What it yields adds up to the sum of the loss's `batch.count` terms."""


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
