"""The units that this machine holds, with their gradients and the optimiser's state."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from ringlet._pipeline.planning.estimate import Size
from ringlet._pipeline.progress import Version
from ringlet.torch._stage import devices
from ringlet.torch._stage.model import Model
from ringlet.torch._stage.optimizer import Optimizer
from ringlet.torch._stage.units import Slot, Unit, digest_of
from ringlet.torch._stage.weights import safetensors


@contextlib.contextmanager
def reading_state(file: Path) -> Iterator[Callable[[str], Tensor]]:
    """Gives the tensors of a unit's file by name. Raises `OSError` if one is damaged."""

    def read(name: str) -> Tensor:
        tensor: Tensor = tensors.get_tensor(name)
        if digest_of([tensor]) != digests.get(name):
            raise OSError(f"{name} does not match its digest")
        return tensor

    # Without a memory map, whose pages would count as this process's memory.
    with safetensors() as library, library.safe_open(file, "pt", backend="pread") as tensors:
        digests = tensors.metadata() or {}
        yield read


class TorchShard:
    """A `Shard`."""

    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        self._model, self.optimizer = model, optimizer
        self.version: Version | None = None
        #: By unit: what training changes, and the moments, named as in a snapshot.
        self.state: dict[int, dict[str, Tensor]] = {}
        # The units whose frozen tensors are ready, and whether they are streamed.
        self._frozen: dict[int, bool] = {}
        self._statistics: list[tuple[Tensor, Tensor]] = []

    @property
    def units(self) -> list[int]:
        return sorted(self.state)

    def keep(self, units: Iterable[int], version: Version) -> None:
        if version != self.version:
            self.state.clear()
        self.version = version
        for unit in self._frozen.keys() - set(units):
            del self._frozen[unit]
            self.state.pop(unit, None)
            self._model.unload(unit)
        devices.release(self._model.device)

    def fetch(self, units: Iterable[int], *, initial: bool) -> None:
        names = []
        for number in units:
            unit = self._model.units[number]
            frozen = () if number in self._frozen else unit.slots.keys() - unit.changing.keys()
            names += [*sorted(frozen), *(unit.changing if initial else ())]
        self._model.fetch(names)

    @devices.allocating()
    def load_frozen(self, units: Iterable[int], streamed: Collection[int]) -> None:
        model, due = self._model, [unit for unit in units if self._frozen.get(unit) != (unit in streamed)]
        for unit in due:
            self._frozen.pop(unit, None)
            model.stream(unit, unit in streamed)
        model.frozen.forget()
        devices.release(model.device)
        for unit in sorted(due, key=lambda unit: -model.units[unit].nbytes):
            held = {name for name, slot in model.units[unit].slots.items() if not slot.source}
            model.load(unit, held - model.units[unit].changing.keys(), model.initial)
            self._frozen[unit] = unit in streamed

    @devices.allocating()
    def load_state(self, unit: int, file: Path | None) -> None:
        model, changing = self._model, self._model.units[unit].changing
        with reading_state(file) if file else contextlib.nullcontext() as read:
            for slot in changing.values():
                slot.fill(slot.meta.detach())  # There may be no room for both the old and the new.
            state = model.load(unit, changing, read or model.initial)
            for name in (name for name, slot in changing.items() if slot.trained):
                state[name].grad = torch.zeros_like(state[name])
                for moment in (name + end for end in self.optimizer.moments):
                    state[moment] = read(moment).to(model.device) if read else torch.zeros_like(state[name])
        self.state[unit] = state

    def capture(self, unit: int, *, copy: bool) -> Callable[[Path], None]:
        tensors = {name: tensor.detach().to("cpu", copy=copy) for name, tensor in self.state[unit].items()}

        def save(file: Path) -> None:
            with safetensors() as library:
                library.torch.save_file(tensors, file, {name: digest_of([t]) for name, t in tensors.items()})

        return save

    def size(self, unit: Unit) -> Size:
        trained = unit.trained_bytes
        moments = len(self.optimizer.moments) * trained
        changing = sum(slot.meta.nbytes for slot in unit.changing.values())
        sizes = unit.nbytes + trained + moments, trained, changing + moments, unit.streamable_bytes
        return Size(unit.role, unit.layers, *sizes)

    def weights(self) -> dict[str, Tensor]:
        """Those that are trained."""
        return {name: state[name] for state, name, slot in self._held() if slot.trained}

    def moments(self) -> list[list[Tensor]]:
        """The first moment of each weight, and then the next."""
        trained = [(state, name) for state, name, slot in self._held() if slot.trained]
        return [[state[name + end] for state, name in trained] for end in self.optimizer.moments]

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights().values() if weight.grad is not None]

    def statistics(self) -> list[Tensor]:
        return [state[name] for state, name, slot in self._held() if slot.statistic]

    def begin_step(self) -> None:
        if gradients := self.gradients():
            torch._foreach_zero_(gradients)
        self._statistics = [(value, value.clone()) for value in self.statistics()]

    def undo_step(self) -> None:
        """Before `update`, a step has changed nothing but the running statistics."""
        while self._statistics:
            value, before = self._statistics.pop()
            value.copy_(before)

    def squared_norm(self) -> float:
        norms = torch._foreach_norm(gradients) if (gradients := self.gradients()) else ()
        return float(torch.stack(norms).cpu().double().square().sum()) if norms else 0.0

    @torch.no_grad()
    def update(self, version: Version, lr: float, scale: float) -> None:
        self.version, self._statistics = None, []
        if weights := list(self.weights().values()):
            if scale != 1:
                torch._foreach_mul_(self.gradients(), scale)
            self.optimizer.update(weights, self.moments(), version.step, lr)
        self.version = version

    def _held(self) -> list[tuple[dict[str, Tensor], str, Slot]]:
        """Each slot, after its unit's state and its name."""
        return [(self.state[n], *item) for n in self.units for item in self._model.units[n].slots.items()]
