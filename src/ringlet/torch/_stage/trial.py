"""A fast path proves itself where it is to run, as most devices cannot be tested beforehand."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ringlet._log import log
from ringlet.torch._stage import devices

# Of the difference's norm, over the norm. 16 bits round at every operation, in an order that paths differ in.
TOLERANCE, TOLERANCE_IN_16_BITS = 1e-4, 5e-2
# The paths take turns, so that a busy machine slows both, until either limit is reached.
TURNS, SECONDS = 5, 0.3

Path = Callable[[], Sequence[Tensor]]


def gain(
    name: str, plain: Path, fast: Path, device: torch.device, *, exact: bool, seconds: float = SECONDS
) -> float:
    """How many times faster `fast` is. 0 if it fails here, or gives other tensors than `plain`."""
    expected, tolerance = plain(), TOLERANCE if exact else TOLERANCE_IN_16_BITS
    try:
        for ours, theirs in zip(fast(), expected, strict=True):
            if not (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm():
                raise ArithmeticError("its results differ")
        times: dict[Path, list[float]] = {plain: [], fast: []}
        while len(times[fast]) < 2 or (len(times[fast]) < TURNS and sum(map(sum, times.values())) < seconds):
            for path, taken in times.items():
                started = devices.clock(device)
                path()
                taken.append(devices.clock(device) - started)
    except Exception as error:  # Kernels, drivers and compilers each fail in their own way.
        log.info("%s cannot be used on %s: %s", name, device, str(error).strip().partition("\n")[0])
        return 0.0
    log.info("%s: %.2f times the plain speed", name, found := min(times[plain]) / min(times[fast]))
    return found


def with_gradients(forward: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Path:
    """The output, and the gradient for all the inputs as one vector. Their `grad` is left alone."""

    @torch.enable_grad()
    def path() -> Sequence[Tensor]:
        output = forward()
        gradients = torch.autograd.grad(output, inputs, output.detach().roll(1, -1), materialize_grads=True)
        return output.detach().clone(), torch.cat([each.flatten().float() for each in gradients])

    return path
