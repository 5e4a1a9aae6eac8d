"""The checkpoints of a machine that has no --output: a folder for each run, under ~/.ringlet/jobs."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from ringlet._errors import RingletError
from ringlet._finetune.job import Description
from ringlet._finetune.output import FolderInUse, lock
from ringlet._log import log
from ringlet._network.security.home import home
from ringlet._recipe import Role
from ringlet._text import shown

# Of the runs before the present one.
MOST_BYTES = 10**10


def kept_checkpoints(job: Description, stack: contextlib.ExitStack, number: int = 1) -> Path:
    """A run without a name is known by its rate too, as one with another rate is meant to start afresh."""
    run = job.run or job.recipe.lr, job.recipe.facts([Role.IDENTITY])
    folder = home() / "jobs" / f"{hashlib.sha256(repr(run).encode()).hexdigest()[:16]}-{number}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock(folder))
    except FolderInUse:  # Several processes of one job may share this machine.
        return kept_checkpoints(job, stack, number + 1)
    except OSError as error:
        raise RingletError(f"Cannot keep checkpoints in {folder}: {error.strerror}. Give --output.") from None
    total = 0
    for other in sorted(set(folder.parent.iterdir()) - {folder}, key=os.path.getmtime, reverse=True):
        with contextlib.suppress(OSError, FolderInUse), lock(other):
            if (total := total + sum(map(os.path.getsize, other.glob("*/*")))) > MOST_BYTES:
                log.warning("removing %s, to keep earlier jobs within %g GB", shown(other), MOST_BYTES / 1e9)
                shutil.rmtree(other)
    return folder
