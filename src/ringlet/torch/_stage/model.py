"""A model as the pipeline sees it: a chain of units, each of which is in memory or not."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from ringlet.torch._stage import devices
from ringlet.torch._stage.frozen import BACKWARD, FORWARD, Frozen
from ringlet.torch._stage.units import MicroBatch, Pass, Slot, Unit, Write
from ringlet.torch._stage.weights import Weights


class Model(ABC):
    """Owns the tensors of the units that are loaded. For one thread at a time."""

    root: nn.Module
    units: list[Unit]
    weights: Weights | None
    #: The first and the last unit share a tensor, so one machine holds both.
    tied: bool = False
    #: The bytes that the user lets this process hold.
    limit: int | None = None
    #: The type of the layers' inputs here, if it depends on the machine.
    activations: torch.dtype | None = None
    #: What must be equal wherever the trained tensors are used, in words.
    identity: dict[str, str]

    def __init__(self, device: torch.device, autocast: bool) -> None:
        self.device, self._autocast = device, autocast

    @abstractmethod
    def prepare(self, batch: Any) -> MicroBatch:
        """Check one of the program's micro-batches."""

    @abstractmethod
    def forward(self, units: range, hidden: Tensor, batch: MicroBatch, how: Pass) -> Tensor:
        """Run `units`, which end before the last. The first unit's `hidden` is `batch.inputs`."""

    def pieces(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        """The smallest parts of a step that machines can share out."""
        return batches

    def join(self, pieces: list[MicroBatch], capacity: int) -> list[MicroBatch]:
        """Make micro-batches of pieces. They are the same, one for one, if the model has dropout."""
        return pieces

    @abstractmethod
    def fetch(self, names: Collection[str]) -> None:
        """Have the source make the initial values of these slots readable."""

    @abstractmethod
    def initial(self, name: str, *, mapped: bool = False) -> Tensor:
        """A slot's value before any training, in memory of its own unless it may be `mapped` from a file."""

    @cached_property
    def frozen(self) -> Frozen:
        return Frozen(self.units, self.device)

    def writing(self, write: Write) -> Write:
        """Takes the slots' values, and gives them to `write` as a result should hold them."""
        return write

    @property
    def slots(self) -> dict[str, Slot]:
        return {name: slot for unit in self.units for name, slot in unit.slots.items()}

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

    def stream(self, unit: int, wanted: bool) -> None:
        """Leave those of its tensors in the files that can be. Or else they are for `load` again."""
        for name, slot in self.units[unit].slots.items():
            if slot.streams:
                slot.source = partial(self.initial, name, mapped=True) if wanted else None
                # It takes no memory, and code that reads it by mistake gives no finite loss.
                nan = torch.tensor(torch.nan, device=self.device)
                slot.fill(nan.to(slot.meta.dtype).expand_as(slot.meta))
            if slot.source and slot.working:
                slot.source = devices.staged(slot.source, slot.meta, self.device)

    def unload(self, unit: int) -> None:
        self.frozen.forget()
        for slot in self.units[unit].slots.values():
            slot.source = None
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
            with devices.using(self.device), torch.set_grad_enabled(training):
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

        def check(*_: object) -> None:
            how.check()
            devices.keep_within(self.limit, self.device)

        def seeded(*args: Any) -> Any:
            if recompute and self.device.type == "cpu":
                devices.trim_heap()  # The inputs that are kept would pin the freed activations between them.
            devices.seed(self.device, *how.key, unit)
            with self.frozen.brought(unit, next(directions, BACKWARD), again=not recompute):
                return call(*args, **kwargs)

        slots, directions = self.units[unit].slots.values(), iter([FORWARD])
        # A second run would count the micro-batch twice in the running statistics.
        recompute = unit < how.recompute and not any(slot.statistic for slot in slots)
        check()
        if args[0].requires_grad:
            args[0].register_hook(check)
        if recompute:
            return torch.utils.checkpoint.checkpoint(
                seeded, *args, use_reentrant=False, preserve_rng_state=False
            )
        return seeded(*args)


class Objective(Protocol):
    """What training makes smaller."""

    def __call__(
        self, model: Any, hidden: Tensor, batch: MicroBatch, how: Pass, scale: float | None
    ) -> Tensor:
        """From the last unit's input to the sum of the loss's `batch.count` terms, left on the device.

        Given a `scale`, it also runs the backward pass of that sum times the scale.
        """
