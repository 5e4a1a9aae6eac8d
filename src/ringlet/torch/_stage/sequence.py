"""A plain sequence of modules, as a chain of units."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ringlet._pipeline.planning.estimate import Cost
from ringlet.torch._stage import profile
from ringlet.torch._stage.arithmetic import BFLOAT16, fastest
from ringlet.torch._stage.model import Model, Objective
from ringlet.torch._stage.units import MicroBatch, Pass, Unit, digest_of, move_buffers, slots_of
from ringlet.torch._stage.weights import Weights

Loss = Callable[[Tensor, Tensor], Tensor]
Modules = Sequence[nn.Module] | nn.Sequential | nn.ModuleList


class ModuleSequence(Model):
    """Works on a copy of the modules. Modules that share a tensor form one unit with those between them."""

    def __init__(
        self, modules: Modules, weights: Weights | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(device, autocast=dtype != torch.float32 and fastest(device) == BFLOAT16)
        given = modules if isinstance(modules, nn.Sequential) else nn.Sequential(*modules)
        self.weights, self._given = weights, given.state_dict()
        self._costs: dict[object, Cost] = {}
        empty = {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in given.parameters()}
        self.root = root = copy.deepcopy(given, empty)
        self._modules, slots = list(root), slots_of(root)
        if not any(slot.trained for slot in slots.values()):
            raise ValueError("The modules have no parameter to train.")
        # A file holds a tied tensor under any one of its names.
        tensors = root.state_dict(keep_vars=True)
        stored = {id(tensors[name]): name for name in weights.shapes if name in tensors} if weights else {}
        self._stored = {name: stored[id(tensors[name])] for name in slots if id(tensors[name]) in stored}
        for name, slot in slots.items():
            slot.statistic = not isinstance(slot.meta, nn.Parameter) and _tracks(slot.places[0][0])
            self._check(name, slot.meta)
            if weights and isinstance(slot.meta, nn.Parameter) and not slot.trained and len(slot.places) == 1:
                slot.streams, slot.working = True, slot.meta.dtype
        if lacking := [name for name, b in root.named_buffers() if b.is_meta and name not in tensors]:
            raise ValueError(f"The buffer {lacking[0]} is on the meta device, and no file holds its values.")

        inside = [set(module.modules()) for module in self._modules]
        users = {
            name: [n for n, parts in enumerate(inside) if any(owner in parts for owner, _ in slot.places)]
            for name, slot in slots.items()
        }
        ends = [0, len(inside) - 1]
        self.tied = len(inside) > 2 and ends in users.values()
        spans = [used for used in users.values() if not (self.tied and used == ends)]
        cuts = [n for n in range(1, len(inside)) if not any(used[0] < n <= used[-1] for used in spans)]
        self.units = [Unit(layers=range(a, b)) for a, b in zip([0, *cuts], [*cuts, len(inside)], strict=True)]
        self.tied = self.tied and bool(cuts)
        for name, slot in slots.items():
            next(unit for unit in self.units if users[name][-1] in unit.layers).slots[name] = slot
        shapes = [torch.tensor([slot.trained, *slot.meta.shape]) for slot in slots.values()]
        self.identity = {
            "the modules": digest_of(shapes),
            "the initial weights": weights.digest if weights else digest_of(self._given),
        }
        move_buffers(root, device)

    def prepare(self, batch: Any) -> MicroBatch:
        if not (isinstance(batch, tuple | list) and [isinstance(x, Tensor) for x in batch] == [True, True]):
            raise TypeError("A micro-batch must be a pair of tensors, inputs and targets.")
        inputs, targets = (tensor.detach() for tensor in batch)
        if not (inputs.ndim and targets.ndim and len(inputs) == len(targets) > 0):
            raise ValueError(
                f"Inputs {list(inputs.shape)} and targets {list(targets.shape)} must have the same number of "
                "examples on their first axis."
            )
        return MicroBatch(inputs, targets, len(inputs), len(inputs))

    def forward(self, units: range, hidden: Tensor, batch: MicroBatch, how: Pass) -> Tensor:
        for unit in units:
            hidden = self._run(unit, hidden, how)
        return hidden

    def output(self, hidden: Tensor, how: Pass) -> Tensor:
        """Run the last unit."""
        return self._run(len(self.units) - 1, hidden, how._replace(recompute=0))

    def fetch(self, names: Collection[str]) -> None:
        if self.weights:
            self.weights.fetch([self._stored[name] for name in names])

    def initial(self, name: str, *, mapped: bool = False) -> Tensor:
        if self.weights:
            return self.weights.read(self._stored[name], mapped=mapped)
        value: Tensor = self._given[name].clone()
        return value

    def measure(self, example: MicroBatch, room: int, objective: Objective) -> list[Cost]:
        """Run the units on random weights. One that needs more than `room` bytes is not run."""
        costs: list[Cost] = []
        hidden = example.inputs
        for number, unit in enumerate(self.units):
            if unit.nbytes + unit.trained_bytes > room:
                # Its output is needed for the next unit. The planner takes the others' word for the rest.
                return costs + [Cost()] * (len(self.units) - number)
            shared = len(self.units) - 1 if self.tied and number == 0 else number
            with self.random_weights(shared) as tied, self.random_weights(number) as weights:
                cost, hidden = self._measure(number, hidden, example, tied + weights, objective)
            costs.append(profile.complete(cost, hidden.nbytes, unit.slots.values(), converted=False))
        return costs

    def _measure(
        self, unit: int, hidden: Tensor, example: MicroBatch, weights: list[Tensor], objective: Objective
    ) -> tuple[Cost, Tensor]:
        def forward(length: int = 1) -> Tensor:
            given = hidden.detach().requires_grad_(unit > 0 and hidden.is_floating_point())
            if unit < len(self.units) - 1:
                return self._run(unit, given, Pass())
            return objective(self, given, example, Pass(), 1.0)

        def constants() -> dict[str, str]:
            buffers = (
                (f"{type(part).__name__}.{name}", buffer)
                for layer in self.units[unit].layers
                for part in self._modules[layer].modules()
                if not _tracks(part)
                for name, buffer in part.named_buffers(recurse=False)
            )
            return {name: digest_of([buffer]) for name, buffer in buffers}

        before, output = constants(), forward().detach()
        if changed := sorted(name for name, digest in constants().items() if digest != before.get(name)):
            raise ValueError(
                f"The buffer {changed[0]} changes in training, which only a norm's statistics may."
            )
        key = repr([self._modules[n] for n in self.units[unit].layers]), hidden.shape, output.shape
        if key not in self._costs:
            allowed = 2 * profile.TIMING_SECONDS / max(len(self.units), 2)
            seconds = profile.timed(forward, self.device, allowed)
            self._costs[key] = Cost(*seconds, profile.kept_at(1, 1, forward, weights))
        return self._costs[key], output

    def _run(self, unit: int, hidden: Tensor, how: Pass) -> Tensor:
        def call(hidden: Any) -> Any:
            hidden = hidden.clone()  # A module may work in place, on an input that is needed again.
            for layer in self.units[unit].layers:
                hidden = self._modules[layer](hidden)
            return hidden

        with self.arithmetic():
            output = self.run_unit(unit, how, call, hidden.to(self.device))
        if not isinstance(output, Tensor):
            raise TypeError(
                f"Module {self.units[unit].layers[-1]} returns a {type(output).__name__}, and only one "
                "tensor can go between machines. Wrap it and the next module in one."
            )
        return output

    def _check(self, name: str, meta: Tensor) -> None:
        if self.weights is None:
            if self._given[name].is_meta:
                raise ValueError(f"{name} is on the meta device. Give weights=, a safetensors file with it.")
        elif name not in self._stored:
            raise ValueError(f"The weights lack {name}. Names are those of nn.Sequential's state_dict.")
        elif (shape := self.weights.shapes[self._stored[name]]) != meta.shape:
            raise ValueError(f"{name} is {list(shape)} in the weights, and {list(meta.shape)} in the module.")


def _tracks(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


def mean_loss(
    function: Loss, model: ModuleSequence, hidden: Tensor, batch: MicroBatch, how: Pass, scale: float | None
) -> Tensor:
    """The `Objective` of modules, given the program's own `function` for the mean over a micro-batch."""
    output = model.output(hidden, how)
    with model.arithmetic():
        loss = function(output, batch.targets.to(model.device))
    if not isinstance(loss, Tensor) or loss.ndim:
        raise ValueError("loss must return one number as a tensor: the mean over its micro-batch.")
    if scale is not None and loss.requires_grad:
        (loss * (batch.count * scale)).backward()  # type: ignore[no-untyped-call]
    return loss.detach().float() * batch.count
