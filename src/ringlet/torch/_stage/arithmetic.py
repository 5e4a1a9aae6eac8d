"""How this machine multiplies by weights that are stored in 16 bits.

Without hardware for bfloat16, as on AVX2 processors and Turing cards, it is up to a hundred times slower than
float32. Activations are then float32, and a layer's weights are converted only while it runs.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringlet.torch._stage import trial

# bfloat16 also halves the activations, so another way must be this many times faster.
MARGIN = 1.25


class Arithmetic(NamedTuple):
    activations: torch.dtype
    #: Of the frozen weights of linear maps. If it is narrower, `product` bridges the two.
    weights: torch.dtype

    def __str__(self) -> str:
        return f"{self.weights} arithmetic".removeprefix("torch.")


EXACT = Arithmetic(torch.float32, torch.float32)
BFLOAT16 = Arithmetic(torch.bfloat16, torch.bfloat16)
FLOAT16 = Arithmetic(torch.float32, torch.float16)


@functools.cache
def fastest(device: torch.device) -> Arithmetic:
    rows, width = (96, 384) if device.type == "cpu" else (2048, 2048)
    inputs, weight = torch.randn(rows, width, device=device), torch.randn(width, width, device=device)

    def path(way: Arithmetic) -> trial.Path:
        converted = functools.cache(lambda: (inputs.to(way.activations), weight.to(way.weights)))
        return lambda: [product(converted()[0], each) for each in (converted()[1], converted()[1].T)]

    speeds = {
        way: trial.gain(str(way), path(EXACT), path(way), device, exact=False) for way in (BFLOAT16, FLOAT16)
    }
    speeds = {EXACT: 1.0, BFLOAT16: speeds[BFLOAT16] * MARGIN, FLOAT16: speeds[FLOAT16] / MARGIN}
    return max(speeds, key=speeds.__getitem__)


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight`, for a frozen weight."""
    return rows @ weight if rows.dtype == weight.dtype else _Scaled.apply(rows, weight)  # type: ignore[no-untyped-call]


class _Scaled(torch.autograd.Function):
    """In float16, whose range is narrow. Each row is scaled to it, so the loss needs no scaling."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return _scaled(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _scaled(gradient, context.saved_tensors[0].T), None


def _scaled(rows: Tensor, weight: Tensor) -> Tensor:
    scale = rows.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    return ((rows / scale).to(weight.dtype) @ weight) * scale
