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
def drafting(path: Path) -> Iterator[Path]:
    """A name to write to. The file takes the name `path` if the block ends without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".ringlet-{secrets.token_hex(8)}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """As `drafting`, for an open file, which then outlasts a power cut."""
    for _, partial in matching(path.parent, _PARTIAL):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()
    with drafting(path) as partial, open(partial, "xb") as file:
        yield file
        file.flush()
        _sync(file.fileno())
    sync_folder(path.parent)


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
