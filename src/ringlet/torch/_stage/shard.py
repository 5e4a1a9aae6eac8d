"""The units that this machine holds, with their gradients and AdamW's state."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ringlet._pipeline.recovery.snapshots import Version
from ringlet.torch._stage import devices
from ringlet.torch._stage.model import Model

MOMENTS = (".exp_avg", ".exp_avg_sq")


class Shard:
    """For one thread at a time."""

    def __init__(self, model: Model) -> None:
        self._model = model
        #: Which step the units are at. None while they are not all at one.
        self.version: Version | None = None
        # By unit: what training changes, and the moments, named as in a snapshot.
        self._state: dict[int, dict[str, Tensor]] = {}
        # The units whose frozen tensors are loaded.
        self._frozen: set[int] = set()
        self._statistics: list[tuple[Tensor, Tensor]] = []

    @property
    def units(self) -> list[int]:
        return sorted(self._state)

    def state(self, unit: int) -> dict[str, Tensor]:
        return self._state[unit]

    def keep(self, units: Iterable[int], version: Version) -> None:
        """Free the other units, and forget what is of another version."""
        if version != self.version:
            self._state.clear()
        self.version = version
        for unit in self._frozen - set(units):
            self._frozen.remove(unit)
            self._state.pop(unit, None)
            self._model.unload(unit)
        devices.release(self._model.device)

    def fetch(self, units: Iterable[int], *, initial: bool) -> None:
        """Have the source of weights get what `load` will read. It may be called beside a running step."""
        names = []
        for number in units:
            unit = self._model.units[number]
            frozen = () if number in self._frozen else unit.slots.keys() - unit.changing.keys()
            names += [*sorted(frozen), *(unit.changing if initial else ())]
        self._model.fetch(names)

    def load_frozen(self, units: Iterable[int]) -> None:
        model = self._model
        for unit in sorted(set(units) - self._frozen, key=lambda unit: -model.units[unit].resident_bytes):
            model.load(
                unit, model.units[unit].slots.keys() - model.units[unit].changing.keys(), model.initial
            )
            self._frozen.add(unit)

    def load_state(self, unit: int, read: Callable[[str], Tensor] | None) -> None:
        """From a snapshot, or without one as it is before the first step."""
        model, changing = self._model, self._model.units[unit].changing
        for slot in changing.values():
            slot.fill(slot.meta.detach())  # There may be no room for both the old and the new.
        state = model.load(unit, changing, read or model.initial)
        for name in (name for name, slot in changing.items() if slot.trained):
            state[name].grad = torch.zeros_like(state[name])
            for moment in MOMENTS:
                stored = read(name + moment).to(model.device) if read else None
                state[name + moment] = torch.zeros_like(state[name]) if stored is None else stored
        self._state[unit] = state

    def weights(self) -> dict[str, Tensor]:
        """Those that are trained."""
        return {name: weight for _, name, weight in self._trained()}

    def moments(self) -> list[Tensor]:
        return [self._state[unit][name + moment] for unit, name, _ in self._trained() for moment in MOMENTS]

    def gradients(self) -> list[Tensor]:
        return [weight.grad for _, _, weight in self._trained() if weight.grad is not None]

    def statistics(self) -> list[Tensor]:
        return [
            self._state[unit][name]
            for unit in self.units
            for name, slot in self._model.units[unit].slots.items()
            if slot.statistic
        ]

    def begin_step(self) -> None:
        for gradient in self.gradients():
            gradient.zero_()
        self._statistics = [(value, value.clone()) for value in self.statistics()]

    def undo_step(self) -> None:
        """Before `update`, a step has changed nothing but the running statistics."""
        while self._statistics:
            value, before = self._statistics.pop()
            value.copy_(before)

    def squared_norm(self) -> float:
        norms = [torch.linalg.vector_norm(gradient) for gradient in self.gradients()]
        return float(torch.stack(norms).cpu().double().square().sum()) if norms else 0.0

    @torch.no_grad()
    def update(self, version: Version, lr: float, weight_decay: float, scale: float) -> None:
        self.version, self._statistics = None, []
        trained, gradients = list(self._trained()), self.gradients()
        if scale != 1:
            for gradient in gradients:
                gradient.mul_(scale)
        if trained:
            # The fused form needs no temporary tensors. It adds one to each count of steps.
            adamw(
                [weight for _, _, weight in trained],
                gradients,
                [self._state[unit][name + MOMENTS[0]] for unit, name, _ in trained],
                [self._state[unit][name + MOMENTS[1]] for unit, name, _ in trained],
                [],
                [
                    torch.tensor(version.step - 1, dtype=torch.float32, device=self._model.device)
                    for _ in trained
                ],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=lr,
                weight_decay=weight_decay,
                eps=1e-8,
                maximize=False,
            )
        self.version = version

    def _trained(self) -> Iterator[tuple[int, str, Tensor]]:
        for unit in self.units:
            for name, slot in self._model.units[unit].slots.items():
                if slot.trained:
                    yield unit, name, self._state[unit][name]
