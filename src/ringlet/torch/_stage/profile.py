"""What one unit costs on this machine, measured by running it."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from ringlet._pipeline.planning.estimate import Cost
from ringlet.torch._stage import devices
from ringlet.torch._stage.model import Model
from ringlet.torch._stage.units import Slot
from ringlet.torch._stage.weights import StoredWeights

# A unit is run again until this has passed. The median leaves out what disturbs only some of the runs.
TIMING_SECONDS = 0.8
TIMING_RUNS = 20
# For a machine that has none of the weights yet.
ASSUMED_DISK_SPEED = 500e6
TIMED_BYTES = 32 << 20


def complete(cost: Cost, output: int, slots: Collection[Slot], converted: bool) -> Cost:
    """Add what follows from the unit's tensors.

    A gradient is made whole before it is added to the sum so far. A tensor whose file has another dtype is
    held in both for a moment.
    """
    gradient = max((slot.meta.nbytes for slot in slots if slot.trained), default=0)
    loading = max((6 * slot.meta.numel() - slot.meta.nbytes for slot in slots if converted), default=0)
    return replace(cost, output=output, scratch=max(cost.scratch + gradient, loading))


def streaming_speed(model: Model, limit: int) -> float:
    """The bytes a second at which frozen weights come in: from host memory, or else from the disk."""
    nbytes, device, weights = sum(unit.streamable_bytes for unit in model.units), model.device, model.weights
    if not (nbytes and isinstance(weights, StoredWeights)):
        return 0.0
    sample = torch.ones(min(nbytes, TIMED_BYTES), dtype=torch.uint8)
    bus = len(sample) / timed(lambda: sample.to(device, copy=True), device, 0.0)[0]
    if nbytes - limit * (device.type == "cuda") < devices.HEADROOM * devices.free_on_host():
        return bus
    return min(bus, weights.store.speed(weights.tensors.values(), TIMED_BYTES) or ASSUMED_DISK_SPEED)


def kept_at(length: int, timed: int, forward: Callable[[int], Tensor], weights: list[Tensor]) -> int:
    """The bytes that autograd keeps for `length` tokens, beyond `weights`, from runs of `timed` at most."""

    def kept(tokens: int) -> int:
        with keeping() as sizes:
            forward(tokens)
        return sum(sizes[place] for place in sizes.keys() - {w.untyped_storage().data_ptr() for w in weights})

    whole = kept(timed)
    if length == timed:
        return whole
    square, factor = max(2 * whole - 4 * kept(timed // 2), 0), length / timed  # Attention may keep a square.
    return int((whole - square) * factor + square * factor**2)


@contextlib.contextmanager
def keeping(most: int | None = None) -> Iterator[dict[int, int]]:
    """Notes the bytes of each storage that autograd keeps, by address. Raises `ValueError` beyond `most`."""
    sizes, total = dict[int, int](), 0

    def note(tensor: Tensor) -> Tensor:
        nonlocal total
        storage = tensor.untyped_storage()
        total += 0 if storage.data_ptr() in sizes else storage.nbytes()
        sizes[storage.data_ptr()] = storage.nbytes()
        if most and total > most:
            raise ValueError(f"it would keep more than {most >> 20} MiB")
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def timed(forward: Callable[[], Tensor], device: torch.device, seconds: float) -> tuple[float, float]:
    """The usual seconds of a call with its backward pass, and without."""

    def run() -> tuple[float, float]:
        started = devices.clock(device)
        output = forward()
        between = devices.clock(device)
        if output.requires_grad:
            output.backward(torch.ones_like(output))  # type: ignore[no-untyped-call]
        return devices.clock(device) - started, between - started

    run()  # The first call pays for caches and kernels.
    runs: list[tuple[float, float]] = []
    while len(runs) < 2 or (len(runs) < TIMING_RUNS and sum(both for both, _ in runs) < seconds):
        runs.append(run())
    return sorted(runs)[(len(runs) - 1) // 2]
