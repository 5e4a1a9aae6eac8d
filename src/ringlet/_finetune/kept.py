"""The checkpoints of a machine that has no --output: a folder for each run, under ~/.ringlet/jobs."""

import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ringlet._errors import RingletError
from ringlet._finetune.job import Description
from ringlet._network.security.home import home
from ringlet._recipe import Role
from ringlet._text import shown

log = logging.getLogger("ringlet")

# Of the runs before the present one.
MOST_BYTES = 10**10


@contextlib.contextmanager
def kept_checkpoints(job: Description) -> Iterator[Path]:
    """A run without a name is known by its rate too, as one with another rate is meant to start afresh."""
    root, facts = home() / "jobs", job.recipe.facts([Role.IDENTITY])
    name = hashlib.sha256(repr((job.run or job.recipe.lr, facts)).encode()).hexdigest()[:16]
    with contextlib.ExitStack() as stack:
        try:
            for number in itertools.count(1):  # Several processes of one job may share this machine.
                (folder := root / f"{name}-{number}").mkdir(parents=True, exist_ok=True)
                if stack.enter_context(_locking(folder)):
                    break
            _trim(root)
        except OSError as error:
            raise RingletError(
                f"Cannot keep checkpoints in {root}: {error.strerror}. Give --output."
            ) from None
        yield folder


def _trim(root: Path) -> None:
    """Remove the oldest folders that are not in use."""
    total = 0
    for folder in sorted(root.iterdir(), key=os.path.getmtime, reverse=True):
        with contextlib.suppress(FileNotFoundError), _locking(folder) as idle:
            total += sum(map(os.path.getsize, folder.glob("*/*"))) if idle else 0
            if idle and total > MOST_BYTES:
                log.warning("removing %s, to keep earlier jobs within %g GB", shown(folder), MOST_BYTES / 1e9)
                shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locking(folder: Path) -> Iterator[bool]:
    """False if another process holds the folder."""
    descriptor, free = os.open(folder, os.O_RDONLY), True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks.
        free = not isinstance(error, BlockingIOError)
    try:
        yield free
    finally:
        os.close(descriptor)
