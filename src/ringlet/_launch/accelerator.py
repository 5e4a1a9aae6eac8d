"""Whether torch.distributed has an accelerator to train on here. It has no backend for Apple's GPUs."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

# NVIDIA, WSL's GPUs, AMD, Gaudi, Trainium, Ascend and Cambricon.
_DEVICES = ("nvidia[0-9]*", "dxg", "kfd", "accel/*", "neuron*", "davinci*", "cambricon*")
# Intel's GPUs look like any graphics chip.
_GRAPHICS = "dri/renderD*"
_QUESTION = "import torch; print(torch.accelerator.is_available())"
_PATIENCE = 60.0


def is_accelerated(dev: Path = Path("/dev")) -> bool:
    """The user's ACCELERATE_USE_CPU is believed. torch is slow to import, and asked only given a device."""
    if choice := os.environ.get("ACCELERATE_USE_CPU"):
        return choice.lower() not in ("1", "true", "t", "yes", "y", "on")
    likely = any(any(dev.glob(pattern)) for pattern in _DEVICES)
    if not (likely or any(dev.glob(_GRAPHICS))) or importlib.util.find_spec("torch") is None:
        return likely
    # The device may be hidden by CUDA_VISIBLE_DEVICES, or torch may have been built without support for it.
    try:
        answer = subprocess.run(
            [sys.executable, "-P", "-c", _QUESTION], capture_output=True, timeout=_PATIENCE, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return likely
    return answer.stdout.split()[-1:] == [b"True"]
