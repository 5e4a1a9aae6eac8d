"""What differs between the CPU, CUDA and MPS: memory, random numbers and timing."""

import contextlib
import ctypes
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# Of the free memory, this share is planned with when the user sets no limit.
HEADROOM = 0.9
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose(device: torch.device | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "mps"):
        raise ValueError(f"device must be cpu, cuda or mps, not {device}.")
    if not torch.get_device_module(chosen).is_available():
        raise ValueError(f"device is {chosen}, which this machine's PyTorch cannot use.")
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


def used(device: torch.device) -> int:
    """Bytes that this process holds: on the card for CUDA, and otherwise in main memory."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return psutil.Process().memory_info().rss


def usable(device: torch.device) -> int:
    """Bytes that this process could hold, with those of `used`."""
    if device.type == "cuda":
        return used(device) + int(HEADROOM * torch.cuda.mem_get_info(device)[0])
    limit = used(device) + int(HEADROOM * psutil.virtual_memory().available)
    if device.type == "mps":
        limit = min(limit, torch.mps.recommended_max_memory())
    with contextlib.suppress(OSError, ValueError):  # A container without a limit has "max" here.
        limit = min(limit, int(HEADROOM * int(_CGROUP_LIMIT.read_text())))
    return limit


def release(device: torch.device) -> None:
    """Give freed memory back to the system. Allocators keep it, and a new stage would come on top."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    trim_heap()


def trim_heap() -> None:
    """Only glibc needs this, and has it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has done what it was given."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(*([device] if device.type == "cuda" else []))
    return time.perf_counter()


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def seed(device: torch.device, *key: object) -> None:
    """Make the next random numbers on `device` depend on `key` alone."""
    number = seed_of(*key)
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(number)
    elif device.type == "mps":
        torch.mps.manual_seed(number)


@contextlib.contextmanager
def private_random_state(device: torch.device) -> Iterator[None]:
    """Leave the host program's generators as they were."""
    if device.type == "cpu":
        forked = torch.random.fork_rng(devices=[])
    else:
        forked = torch.random.fork_rng(devices=[device.index or 0], device_type=device.type)
    with forked:
        yield
