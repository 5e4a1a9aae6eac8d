"""From the head's input to each token's loss, in chunks, as the logits can outweigh the layers."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ringlet.torch._stage.arithmetic import product
from ringlet.torch._stage.devices import Source

# The logits in a chunk. A CPU is fastest within its caches, and a GPU with few calls.
CHUNK = {"cpu": 8 << 20, "cuda": 96 << 20, "mps": 32 << 20}
# With fewer rows in a chunk, reading the head's weights would take longer than using them.
LEAST_ROWS = 128
# Only this share of a chunk's logits is in float32 at a time.
PARTS = 8
# The values of the head's weights that are converted or streamed at a time.
SLICE = 4 << 20

# From a chunk of rows, their targets and a scale: each row's loss, and the gradient of it times the scale.
Scorer = Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor | None]]


def rows_in_chunk(vocabulary: int, device: torch.device) -> int:
    return max(CHUNK.get(device.type, 0) // vocabulary, LEAST_ROWS)


def rows_of(table: Source, ascending: Tensor) -> Tensor:
    """With a map for each slice, as the system maps the pages around those that are read too."""
    _, counts = torch.unique(ascending * table().shape[1] // SLICE, return_counts=True)
    return torch.cat([table()[each] for each in torch.split(ascending, counts.tolist())])


def by_autograd(logits_of: Callable[[Tensor], Tensor]) -> Scorer:
    """For any head. Its trained tensors get their gradients."""

    def score(rows: Tensor, targets: Tensor, scale: float | None) -> tuple[Tensor, Tensor | None]:
        rows = rows.detach().requires_grad_(scale is not None)
        losses = functional.cross_entropy(logits_of(rows).float(), targets, reduction="none")
        if scale is not None:
            (losses * scale).sum().backward()  # type: ignore[no-untyped-call]
        return losses.detach(), rows.grad

    return score


@dataclass(frozen=True)
class Table:
    """A frozen head that is one linear map. It multiplies in `dtype`, whatever it is kept in."""

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    #: If it is streamed. `weight` then has only its shape and type.
    source: Source | None = None

    def logits(self, rows: Tensor) -> Tensor:
        whole = self.weight.dtype == self.dtype and not self.source
        logits: Tensor = product(rows, self.weight.T) if whole else _Sliced.apply(rows, self)  # type: ignore[no-untyped-call]
        return logits if self.bias is None else logits + self.bias

    @torch.no_grad()
    def score(self, rows: Tensor, targets: Tensor, scale: float | None) -> tuple[Tensor, Tensor | None]:
        """A `Scorer` that turns the logits into their gradient in place."""
        logits, losses = self.logits(rows), []
        for part, target in zip(logits.chunk(PARTS), targets[:, None].chunk(PARTS), strict=True):
            logarithms = part.log_softmax(-1, dtype=torch.float32)
            losses.append(own := logarithms.gather(1, target))
            if scale is not None:
                part.copy_(logarithms.exp_().scatter_(1, target, own.expm1()))
        return -torch.cat(losses)[:, 0], None if scale is None else self.gradient(logits) * scale

    def gradient(self, of_logits: Tensor) -> Tensor:
        """That of the rows. The slices' parts are added up in float32."""
        parts = map(product, torch.split(of_logits, self._words, -1), self.slices())
        return functools.reduce(lambda total, part: total.float() + part, parts).to(of_logits.dtype)

    def slices(self) -> Iterator[Tensor]:
        for start in range(0, len(self.weight), self._words):
            stored = (self.source() if self.source else self.weight)[start : start + self._words]
            yield stored.to(self.weight).to(self.dtype)

    @property
    def _words(self) -> int:
        as_it_is = self.weight.dtype == self.dtype and not self.source
        return len(self.weight) if as_it_is else max(SLICE // self.weight.shape[1], 1)


class _Sliced(torch.autograd.Function):
    """Autograd keeps none of the slices."""

    @staticmethod
    def forward(context: Any, rows: Tensor, table: Table) -> Tensor:
        context.table = table
        return torch.cat([product(rows, weights.T) for weights in table.slices()], -1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.table.gradient(gradient), None
