"""What a program gives each step: its micro-batches and its learning rate."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ringlet._text import printable
from ringlet.torch._stage.model import Model
from ringlet.torch._stage.units import MicroBatch, digest_of


@dataclass(frozen=True)
class Feed:
    batches: Callable[[int], Iterable[Any]]
    validation: Sequence[Any]
    lr: float | Callable[[int], float]
    #: The largest micro-batch that will occur, if that is not in step 0.
    example: Any = None

    def __post_init__(self) -> None:
        if not callable(self.batches):
            raise TypeError(
                "batches must be a function from a step's index to its micro-batches, as steps are replayed "
                f"after a loss. It is a {type(self.batches).__name__}."
            )
        if not hasattr(self.validation, "__len__"):
            raise TypeError(
                f"validation must be a list of micro-batches, not a {type(self.validation).__name__}."
            )
        self.rate(0)

    def rate(self, index: int) -> float:
        lr = self.lr(index) if callable(self.lr) else self.lr
        if isinstance(lr, bool) or not hasattr(lr, "__float__"):
            raise TypeError(f"lr must be a number, not {printable(repr(lr))}.")
        if not 0 <= float(lr) < math.inf:
            raise ValueError(f"lr must be a finite number, 0 or more, and is {lr} at step {index}.")
        return float(lr)

    def step(self, model: Model, index: int) -> list[MicroBatch]:
        return _prepared(model, self.batches(index), f"batches({index})")

    def held_out(self, model: Model) -> list[MicroBatch]:
        return _prepared(model, self.validation, "validation") if len(self.validation) else []


def digest_of_all(batches: Sequence[MicroBatch]) -> str:
    tensors = (tensor for batch in batches for tensor in (batch.inputs, batch.targets, batch.mask))
    return digest_of(tensor for tensor in tensors if tensor is not None)[:12]


def _prepared(model: Model, batches: Any, what: str) -> list[MicroBatch]:
    if isinstance(batches, Mapping | Tensor) or not hasattr(batches, "__iter__"):
        raise TypeError(f"{what} must be a list of micro-batches, not a {type(batches).__name__}.")
    prepared = [model.prepare(batch) for batch in batches]
    if not any(batch.count for batch in prepared):
        raise ValueError(f"{what} has no label, so it has no loss.")
    return prepared
