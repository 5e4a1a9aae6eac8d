"""Puts a file in place whole or not at all, even if the power fails."""

import contextlib
import fcntl
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PARTIAL = re.compile(r"\.ringlet-[0-9a-f]{16}\.partial")
# A partial file that nobody has written to for so long was left by a crash.
_ABANDONED_AFTER = 600


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the name `path` if the block ends without an exception."""
    directory = path.parent
    directory.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(directory)
    partial = directory / f".ringlet-{secrets.token_hex(8)}.partial"
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            _sync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_folder(directory)


def sync_folder(directory: Path) -> None:
    """Network and FUSE file systems often refuse this, and the files are in place all the same."""
    with contextlib.suppress(OSError):
        sync(directory)


def sync(path: Path) -> None:
    """Make a file, or a folder's list of files, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def matching(directory: Path, name: re.Pattern[str]) -> list[tuple[re.Match[str], Path]]:
    """In the order of their names. A folder that is gone has none."""
    try:
        return [(match, path) for path in sorted(directory.iterdir()) if (match := name.fullmatch(path.name))]
    except FileNotFoundError:
        return []


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        # There fsync leaves the data in the drive's cache. Some file systems offer nothing better.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _remove_abandoned(directory: Path) -> None:
    for _, path in matching(directory, _PARTIAL):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                path.unlink()
