"""What differs between the CPU, CUDA and MPS: memory, copies, random numbers and timing."""

import contextlib
import ctypes
import hashlib
import mmap
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from ringlet._checkpoints import spare_memory
from ringlet._wording import setting
from ringlet.torch._stage.units import bytes_of

Source = Callable[[], torch.Tensor]

# Of the free memory, this share is planned with when the user sets no limit.
HEADROOM = 0.9
# Over this share of a limit, the allocators give back what they keep.
_NEARLY = 0.9
# How the allocators of the CPU, CUDA, MPS, cuBLAS, cuDNN and C++ fail. All of them raise `RuntimeError`.
_NO_MEMORY = re.compile("t allocate memory|out of memory|Invalid buffer size|ALLOC_FAILED|bad_alloc")


def every(given: str | None) -> list[str]:
    """Those of a list with commas, or else all cards. A card is tried by the process that is to use it."""
    cards = [f"cuda:{number}" for number in range(torch.cuda.device_count() * torch.cuda.is_available())]
    return given.split(",") if given else cards or [str(choose(None))]


def choose(device: torch.device | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "mps"):
        raise ValueError(f"{setting('device')} must be cpu, cuda or mps, not {device}.")
    if not torch.get_device_module(chosen).is_available():
        raise ValueError(f"{setting('device')} is {chosen}, which this machine's PyTorch cannot use.")
    if chosen.type == "cuda" and chosen.index is None:
        chosen = torch.device("cuda", torch.cuda.current_device())
    try:
        (torch.ones((8, 8), device=chosen).exp() @ torch.ones((8, 8), device=chosen)).cpu()
    except RuntimeError as error:  # Such as a card that is too old or too new for this build's kernels.
        raise ValueError(
            f"PyTorch {torch.__version__} cannot compute on {chosen}: {str(error).strip().splitlines()[0]}. "
            f"Install a build of it for this device, or use {setting('device', 'cpu')}."
        ) from None
    return chosen


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Events and graphs belong to the current card. The host program's generators are left as they were."""
    others = [] if device.type == "cpu" else [device.index or 0]
    forked = torch.random.fork_rng(others, device_type=device.type if others else "cuda")
    with forked, torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        yield


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On CUDA the copy goes beside the work that is queued, and the host waits for neither."""
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.stream(side := _copying(device, "in")):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    (computing := torch.cuda.current_stream(device)).wait_stream(side)
    copy.record_stream(computing)
    return copy


def to_host(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start a copy. The function that waits for it may be called on another thread."""
    if not tensor.is_cuda:
        copy = tensor.detach().cpu()
        return lambda: copy
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    side = _copying(tensor.device, "out")
    side.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(side):
        copy.copy_(tensor.detach(), non_blocking=True)
    tensor.record_stream(side)
    copied = side.record_event()
    return lambda: copied.synchronize() or copy


def staged(read: Source, like: torch.Tensor, device: torch.device) -> Source:
    """Gives it in the type of `like`. For a card it stays in pinned memory, while the host has plenty."""
    if device.type != "cuda" or free_on_host() - 2 * like.nbytes < psutil.virtual_memory().total / 3:
        return lambda: read().to(like.dtype).contiguous()
    pinned = read().to(like.dtype).contiguous().pin_memory()
    return lambda: pinned


def fetcher(device: torch.device) -> Callable[[Mapping[str, Source]], dict[str, torch.Tensor]]:
    """For another thread: reads tensors from the disk, and copies them to a card beside its work."""
    computing = torch.cuda.current_stream(device) if device.type == "cuda" else None
    queued = computing and computing.record_event()

    def fetch(source: Source) -> torch.Tensor:
        tensor = source()
        if not (computing and queued):  # MPS takes calls from one thread only.
            np.frombuffer(bytes_of(tensor), np.uint8)[:: mmap.PAGESIZE].sum()
            return tensor
        queued.synchronize()  # Or else the host would run ahead, and fill the card with layers.
        with torch.cuda.stream(_copying(device, "weights")):
            tensor = tensor.to(device)
        tensor.record_stream(computing)
        return tensor

    return lambda sources: {name: fetch(source) for name, source in sources.items()}


@cache
def _copying(device: torch.device, direction: str) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def used(device: torch.device) -> int:
    """Bytes that this process holds: on the card for CUDA, and otherwise in main memory."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    cached = torch.mps.driver_allocated_memory() if device.type == "mps" else 0
    return psutil.Process().memory_info().rss + cached


def keep_within(limit: int | None, device: torch.device) -> None:
    """A system that promises more memory than it has would not refuse any, but end the process."""
    if limit and used(device) > _NEARLY * limit:
        release(device)
        if used(device) > limit:
            raise MemoryError


@contextlib.contextmanager
def allocating() -> Iterator[None]:
    """Any device's failure to allocate becomes a `MemoryError`."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        if _NO_MEMORY.search(str(error)):
            raise MemoryError from None
        raise


def usable(device: torch.device) -> int:
    """Bytes that this process could hold, with those of `used`."""
    if device.type == "cuda":
        return used(device) + int(HEADROOM * torch.cuda.mem_get_info(device)[0])
    limit = used(device) + int(HEADROOM * free_on_host())
    return min(limit, torch.mps.recommended_max_memory()) if device.type == "mps" else limit


def free_on_host() -> int:
    free = spare_memory.available()
    if psutil.MACOS:  # It also gives up its active cache of files, which psutil counts as taken.
        text = subprocess.run(["/usr/bin/vm_stat"], capture_output=True, text=True, check=False).stdout
        pages = re.findall(r"^(?:Pages free|Pages purgeable|File-backed pages): +(\d+)", text, re.MULTILINE)
        free = max(free, sum(map(int, pages)) * mmap.PAGESIZE)
    return free


def in_memory(folder: Path) -> bool:
    """Whether its files take main memory, as those in /tmp do on many Linux systems."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[each] for each in (folder, *folder.parents) if each in kinds), "") == "tmpfs"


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


class Stopwatch:
    """Adds up the device's time in each `with`, and waits for the device only when it is read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []

    def __enter__(self) -> None:
        if self._device.type == "cuda":
            self._marks.append(event := torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
            event.record()
        else:
            self._marks.append(time.perf_counter())

    def __exit__(self, *_: object) -> None:
        self.__enter__()

    def seconds(self) -> float:
        with self:
            clock(self._device)
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        if self._device.type != "cuda":
            return float(sum(end - start for start, end in spans))
        self._marks[-1].synchronize()
        return float(sum(start.elapsed_time(end) for start, end in spans)) / 1000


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
