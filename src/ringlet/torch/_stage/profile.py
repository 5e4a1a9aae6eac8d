"""What one unit costs on this machine, measured by running it."""

from collections.abc import Callable, Iterable, Sequence

import torch

from ringlet._pipeline.planning.estimate import Cost
from ringlet.torch._stage import devices

# A unit is run again until this has passed. A mean over it includes what other programs take of the core.
TIMING_SECONDS = 1.5
TIMING_RUNS = 20


def complete(cost: Cost, output: int, tensors: Sequence[tuple[torch.Tensor, bool]], converted: bool) -> Cost:
    """Add what follows from the unit's tensors, each with whether it is trained.

    A gradient is made whole before it is added to the sum so far. A tensor whose file has another dtype is
    held in both for a moment.
    """
    gradient = max((tensor.nbytes for tensor, trained in tensors if trained), default=0)
    loading = max((6 * tensor.numel() - tensor.nbytes for tensor, _ in tensors if converted), default=0)
    scratch = max(cost.scratch + gradient + cost.kept // 2, loading)
    return Cost(cost.seconds, cost.forward_seconds, cost.kept, output, scratch)


def kept_at(
    length: int, timed: int, forward: Callable[[int], torch.Tensor], weights: list[torch.Tensor]
) -> int:
    """The bytes kept for `length` tokens, from runs of `timed` at most. Attention may keep a square."""
    whole = _kept_bytes(lambda: forward(timed), weights)
    if length == timed:
        return whole
    half = _kept_bytes(lambda: forward(timed // 2), weights)
    square, factor = max(2 * whole - 4 * half, 0), length / timed
    return int((whole - square) * factor + square * factor**2)


def _kept_bytes(forward: Callable[[], torch.Tensor], weights: Iterable[torch.Tensor]) -> int:
    """The bytes that autograd keeps of one call, beyond `weights`."""
    sizes: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for weight in weights:
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def timed(
    forward: Callable[[], torch.Tensor], device: torch.device, seconds: float = TIMING_SECONDS
) -> tuple[float, float]:
    """The mean seconds of a call with its backward pass, and without."""

    def run() -> tuple[float, float]:
        started = devices.clock(device)
        output = forward()
        between = devices.clock(device)
        if output.requires_grad:
            output.backward(torch.ones_like(output))  # type: ignore[no-untyped-call]
        return devices.clock(device) - started, between - started

    run()  # The first call pays for caches and kernels.
    runs = [run()]
    while len(runs) < TIMING_RUNS and sum(both for both, _ in runs) < seconds:
        runs.append(run())
    return sum(both for both, _ in runs) / len(runs), sum(first for _, first in runs) / len(runs)
