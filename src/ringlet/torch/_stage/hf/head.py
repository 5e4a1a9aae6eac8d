"""From the head's input to each token's loss, in chunks, as the logits can outweigh the layers."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ringlet.torch._stage.arithmetic import product

# The logits in a chunk. A CPU is fastest within its caches, and a GPU with few calls.
CHUNK = {"cpu": 8 << 20, "cuda": 96 << 20, "mps": 32 << 20}
# With fewer rows in a chunk, reading the head's weights would take longer than using them.
LEAST_ROWS = 128
# Only this share of a chunk's logits is in float32 at a time.
PARTS = 8
# The values of the head's weights that are converted at a time.
SLICE = 4 << 20

# From a chunk of rows, their targets and a scale: each row's loss, and the gradient of it times the scale.
Scorer = Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor | None]]


def rows_in_chunk(vocabulary: int, device: torch.device) -> int:
    return max(CHUNK.get(device.type, 0) // vocabulary, LEAST_ROWS)


def by_autograd(logits_of: Callable[[Tensor], Tensor]) -> Scorer:
    """For any head. Its trained tensors get their gradients."""

    def score(rows: Tensor, targets: Tensor, scale: float | None) -> tuple[Tensor, Tensor | None]:
        rows = rows.detach().requires_grad_(scale is not None)
        losses = functional.cross_entropy(logits_of(rows).float(), targets, reduction="none")
        if scale is not None:
            (losses.sum() * scale).backward()  # type: ignore[no-untyped-call]
        return losses.detach(), rows.grad

    return score


@dataclass(frozen=True)
class Table:
    """A frozen head that is one linear map. It multiplies in `dtype`, whatever it is kept in."""

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype

    def logits(self, rows: Tensor) -> Tensor:
        parts = [product(rows, weights.T) for weights in self._slices()]
        logits = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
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
        if scale is None:
            return -torch.cat(losses)[:, 0], None
        parts = zip(torch.split(logits, self._words, 1), self._slices(), strict=True)
        return -torch.cat(losses)[:, 0], functools.reduce(
            torch.add, (product(*pair) for pair in parts)
        ) * scale

    @property
    def _words(self) -> int:
        return len(self.weight) if self.weight.dtype == self.dtype else max(SLICE // self.weight.shape[1], 1)

    def _slices(self) -> Iterator[Tensor]:
        return (weights.to(self.dtype) for weights in torch.split(self.weight, self._words))
