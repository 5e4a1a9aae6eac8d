"""How a gradient changes the weights."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class Optimizer(Protocol):
    """It keeps nothing itself, so that a unit can move to another machine with all of its state."""

    @property
    def moments(self) -> Sequence[str]:
        """Its tensors for each weight, by the endings of their names. They start as zeros of that shape."""

    def update(self, weights: list[Tensor], moments: list[list[Tensor]], step: int, lr: float) -> None:
        """In place, by each weight's `grad`. `step` counts from 1."""


class AdamW:
    moments = (".exp_avg", ".exp_avg_sq")

    def __init__(self, weight_decay: float) -> None:
        self._weight_decay = weight_decay
        # torch wants a count of steps for each weight. They are views of one tensor.
        self._count = torch.zeros(0)
        self._counts: list[Tensor] = []

    def update(self, weights: list[Tensor], moments: list[list[Tensor]], step: int, lr: float) -> None:
        if len(self._counts) != len(weights):
            self._count = weights[0].new_zeros(len(weights), dtype=torch.float32)
            self._counts = list(self._count.unbind())
        self._count.fill_(step - 1)  # The fused form, which needs no temporary tensors, adds one.
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        adamw(
            *(weights, gradients, moments[0], moments[1], [], self._counts),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
