"""Whether the machine can spare the memory for a copy of the state."""

import contextlib
from pathlib import Path

import psutil

# A step needs more memory than is in use between steps, so a copy takes at most this part of what is free.
_SHARE = 1 / 3
_NEGLIGIBLE_BYTES = 16 << 20
_CGROUPS = Path("/sys/fs/cgroup")


def available() -> int:
    """The bytes that are free for this process. psutil does not see a container's or a batch job's limit."""
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        own = _CGROUPS / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for group in (own, *own.parents[: len(own.parts) - len(_CGROUPS.parts)]):
            with contextlib.suppress(OSError, ValueError):  # No limit reads as "max".
                limit = int((group / "memory.max").read_text())
                usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                free = min(free, limit - int(usage["anon"]) - int(usage["shmem"]))
    return free


def can_spare(nbytes: int, held: int) -> bool:
    """`held` are the bytes that would be given up for them."""
    return nbytes <= _NEGLIGIBLE_BYTES or nbytes <= (available() + held) * _SHARE
