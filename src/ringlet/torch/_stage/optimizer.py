"""How a gradient changes the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class Optimizer(Protocol):
    """It keeps nothing itself, so that a unit can move to another machine with all of its state."""

    @property
    def moments(self) -> Sequence[str]:
        """Its tensors for each weight, by the endings of their names. They start as zeros of that shape."""

    def update(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        moments: list[list[Tensor]],
        step: int,
        lr: float,
    ) -> None:
        """In place. `step` counts from 1."""


@dataclass(frozen=True)
class AdamW:
    weight_decay: float
    moments = (".exp_avg", ".exp_avg_sq")

    def update(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        moments: list[list[Tensor]],
        step: int,
        lr: float,
    ) -> None:
        # The fused form needs no temporary tensors. It adds one to each count of steps.
        steps = [torch.tensor(step - 1, dtype=torch.float32, device=weight.device) for weight in weights]
        adamw(
            *(weights, gradients, moments[0], moments[1], [], steps),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )
