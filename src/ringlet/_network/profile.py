"""The hardware that a node tells its peers about."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import msgspec
import psutil

from ringlet._network import platform


class NodeProfile(msgspec.Struct, frozen=True):
    """A machine's hardware. Sizes are in bytes; zero or an empty name means none, or unknown."""

    memory: int = 0
    cores: int = 0
    gpu_memory: int = 0
    chip: str = ""

    @staticmethod
    @functools.cache
    def detect() -> "NodeProfile":
        """This machine's profile. GPU memory is that of all its GPUs; on Apple silicon, the main memory."""
        memory = psutil.virtual_memory().total
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 0
        gpu_memory = memory if platform.has_unified_memory() else _nvidia_memory() + _amd_memory()
        return NodeProfile(memory, cores, gpu_memory, platform.chip_name())


def _nvidia_memory() -> int:
    """Asks the driver's management library, which unlike CUDA leaves the process free to fork."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2():
            return 0
    except (OSError, AttributeError):
        return 0
    count, device, total = ctypes.c_uint(0), ctypes.c_void_p(), 0
    sizes = (ctypes.c_ulonglong * 3)()  # total, free, used
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        missing = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
        if not missing and not nvml.nvmlDeviceGetMemoryInfo(device, sizes):
            total += sizes[0]
    nvml.nvmlShutdown()
    return total


def _amd_memory() -> int:
    total = 0
    for path in Path("/sys/class/drm").glob("renderD*/device/mem_info_vram_total"):
        with contextlib.suppress(OSError, ValueError):
            total += int(path.read_text())
    return total
