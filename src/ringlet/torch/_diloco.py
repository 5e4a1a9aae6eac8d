"""DiLoCo as a torch optimiser."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec import UNSET, UnsetType

from ringlet._collectives.compression import Compression
from ringlet._group.collectives import Collectives
from ringlet._text import listed
from ringlet._training.averaging import outer
from ringlet._training.averaging.diloco import Rounds
from ringlet._training.averaging.settings import FOR_ADAM, STREAMED, is_adam
from ringlet.torch._averager import start_alike
from ringlet.torch._names import parameter_names


class _LateRounds(Rounds):
    """Takes the outer weights at the first update, as a model may be loaded after its optimiser is made."""

    started = False

    def start(self, weights: list[torch.Tensor]) -> None:
        if not self.started:
            self.restart(outer.read(weights))
            self.started = True

    def outer_state(self) -> dict[str, Any]:
        return super().outer_state() if self.started else {}


class DiLoCo(torch.optim.Optimizer):
    """Wraps `optimizer` so that members train alone, and exchange only how their weights have changed.

    Use plain `loss.backward()`, with no DDP or Averager. The keywords are those of `ringlet.DiLoCo`. With
    none, Adam's changes travel sparse, and the outer step follows the number of members.
    Schedulers and GradScaler take it as any optimiser, and its `state_dict` holds the outer state too.
    The model's buffers stay each member's own. Parameters are matched by their names in the model.

    In a fixed group all members make it together, and take rank 0's weights. In `Group.steps`, put it in the
    state in place of `optimizer`, and make each step one round of `local_steps` updates.
    """

    __module__ = "ringlet.torch"

    # Otherwise GradScaler would skip `step` after an overflow, and this member would lose count of the round.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        group: Collectives,
        *,
        local_steps: int | UnsetType = UNSET,
        outer_lr: float | UnsetType = UNSET,
        outer_momentum: float | UnsetType = UNSET,
        fragments: int | UnsetType = UNSET,
        overlap: int | UnsetType = UNSET,
        compression: Compression | UnsetType | None = UNSET,
    ) -> None:
        # The base class is not initialised: its attributes are the inner optimiser's, by `__getattr__`.
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimiser, not {type(optimizer).__name__}.")
        self._inner = optimizer
        self._parameters = [parameter for each in optimizer.param_groups for parameter in each["params"]]
        # Frozen parameters, as under LoRA, would cost two copies and their bytes on the wire for nothing.
        self._trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        defaults = FOR_ADAM if is_adam(optimizer) else STREAMED
        given = (outer_lr, outer_momentum, fragments, overlap, compression)
        self._participant = self._rounds = _LateRounds(self._trained, group, defaults, local_steps, *given)
        self._rounds.parameters = self._trained
        self._rounds.facts["optimizer"] = type(optimizer).__name__
        self._names = parameter_names(optimizer)
        named = dict(zip(self._names, self._parameters, strict=True))
        self._trained_names = [name for name, parameter in named.items() if parameter.requires_grad]
        self._rounds.rename(self._trained_names)
        start_alike(group, "DiLoCo", named)

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    @property
    def local_steps(self) -> int:
        """This member's updates in the current round. A `Balancer` changes it between rounds."""
        return self._rounds.local_steps

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step of the inner optimiser, then whatever exchange is due. Raises what `all_reduce` raises."""
        if sum(parameter.requires_grad for parameter in self._parameters) > len(self._trained):
            raise RuntimeError("A parameter was thawed after this DiLoCo was made. Make a new one.")
        self._rounds.start(self._trained)
        loss = None
        if self._unscale():
            loss = self._inner.step() if closure is None else self._inner.step(closure)
        self._rounds.step(self._trained)
        return loss

    def synchronize(self) -> None:
        """Give every member the mean of their weights, and begin a new round. All must call it."""
        self._rounds.start(self._trained)
        self._rounds.synchronize(self._trained)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise RuntimeError("Add parameters to the inner optimiser before wrapping it in a DiLoCo.")

    def state_dict(self) -> dict[str, Any]:
        state = self._rounds.outer_state()
        # As tensors, so that `torch.load` accepts them.
        for name in ("weights", "velocity"):
            if state.get(name):
                state[name] = [torch.from_numpy(array) for array in state[name]]
        return {**self._inner.state_dict(), "outer": state, "parameter_names": tuple(self._names)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a bare optimiser: the outer state then starts from the model's weights."""
        inner = self._in_own_order(dict(state_dict))
        state = inner.pop("outer", None)
        if state:
            self._rounds.load(state)
        self._rounds.started = bool(state)
        self._inner.load_state_dict(inner)

    def _in_own_order(self, state: dict[str, Any]) -> dict[str, Any]:
        """Rearrange the state of a model that has the same parameters in another order."""
        names = list(state.pop("parameter_names", self._names))
        if names == self._names or set(names) != set(self._names):
            return state  # A state with other names is taken by position, as by any torch optimiser.
        saved = [(group, key) for group in state["param_groups"] for key in group["params"]]
        place, own = dict(zip(names, saved, strict=True)), iter(self._names)
        groups = []
        for group in self._inner.param_groups:
            members = [next(own) for _ in group["params"]]
            theirs = place[members[0]][0] if members else {**group, "params": []}
            if odd := [name for name in members if place[name][0] is not theirs]:
                raise ValueError(f"This state has {listed(odd)} in another parameter group.")
            options = {key: value for key, value in theirs.items() if key != "param_names"}
            groups.append(options | {"params": [place[name][1] for name in members]})
        outer_state = dict(state.get("outer") or {})
        trained = list(filter(set(self._trained_names).__contains__, names))
        for key in ("weights", "velocity"):
            if len(arrays := outer_state.get(key) or ()) == len(trained):
                by_name = dict(zip(trained, arrays, strict=True))
                outer_state[key] = [by_name[name] for name in self._trained_names]
        return state | {"param_groups": groups, "outer": outer_state}

    def _unscale(self) -> bool:
        """Do GradScaler's part, if it is calling, and say whether the gradients are finite."""
        overflow, scale = vars(self).get("found_inf"), vars(self).get("grad_scale")
        if overflow is not None and overflow:
            return False
        if scale is not None:
            for parameter in self._trained:
                if parameter.grad is not None:
                    parameter.grad /= scale.to(parameter.grad.device)
        return True
