"""Each member's `Local` values on disk, and how a new process finds the ones that were its own.

Ids and ranks change from one start to the next. So a member writes under a random name, its slot, and notes
its traits in each file. A new process takes over the slot of its machine whose traits are most like its own.
It holds a lock on the slot for as long as it lives, so no two members have the same one.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import socket
import sys
import time
import weakref
from pathlib import Path

from ringlet._checkpoints import file as checkpoint_file
from ringlet._checkpoints.disk import matching, replacing
from ringlet._checkpoints.file import Label, Saved
from ringlet._errors import MismatchError, RingletError
from ringlet._log import log
from ringlet._state.manifest import Keys, NewerFormat, dotted
from ringlet._state.snapshot import Snapshot
from ringlet._state.state import State
from ringlet._text import listed, shown

_NAME = re.compile(r"step(\d+)-([0-9a-f]{16})\.safetensors", re.ASCII)
_VARIABLES = ("RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES")
# How long a process that resembles a slot's owner leaves it to one that equals that owner.
GRACE = 1.0


def traits_of(state: State, owner: str) -> list[str]:
    """The machine's key, its name, the first `Local` values, and then how the process was started."""
    words = [f"{before} {word}" for before, word in zip(["", *sys.argv], sys.argv, strict=False)]
    words += [f"{name}={os.environ.get(name)}" for name in _VARIABLES]
    # An argument may be a secret, and 16 bits of its digest do not give it away.
    digests = [hashlib.sha256(os.fsencode(word)).hexdigest()[:4] for word in words]
    return [owner.partition("-")[0], socket.gethostname(), state.local_origin, *digests]


def _likeness(mine: list[str], theirs: list[str]) -> tuple[int, ...]:
    same = [a == b for a, b in zip(mine[:3], theirs, strict=False)]
    return *same, -len(set(mine[3:]) ^ set(theirs[3:]))


class LocalFiles:
    """Owns this process's slot. For one thread at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._slot: str | None = None
        self._run = ""
        # The step at which this member began, and where its streams stood, until the next file is written.
        self._began = 0
        self._unmoved: dict[Keys, bytes] = {}

    def write(self, snapshot: Snapshot, label: Label, traits: list[str]) -> None:
        if self._slot is None or self._run != label.run:
            self._claim(secrets.token_hex(8), label.run)
        with replacing(self._directory / f"step{label.step:09d}-{self._slot}.safetensors") as file:
            checkpoint_file.write(file, snapshot, label, traits=traits)
        if self._unmoved and label.step > self._began:
            if names := [dotted(keys) for keys, _ in self._unmoved.items() & snapshot.positions().items()]:
                log.warning(
                    "The position of %s has not moved since step %d, so a restart would read the same "
                    "data again. If workers read it, put torchdata's StatefulDataLoader in the Local.",
                    listed(sorted(names)),
                    self._began,
                )
            self._unmoved = {}

    def prune(self, step: int, kept: set[int]) -> None:
        """Remove this slot's files before `step`, but for the last, and those of the steps in `kept`."""
        earlier = [(at, path) for at, path in self._slots().get(self._slot or "", []) if at < step]
        for at, path in earlier[1:]:
            if at not in kept:
                path.unlink(missing_ok=True)

    def load(self, state: State, step: int, owner: str, run: str | None, rank: int | None) -> None:
        slots = {
            slot: saved
            for slot, files in self._slots().items()
            if (saved := _last_sound(files, step, run)) is not None
        }
        saved = slots.get(self._slot) if self._slot else self._take_over(slots, state, step, owner, rank)
        if saved:
            _load(saved, state, step)
        elif step:
            log.warning(
                "%s has no Local values of this member for step %d, so they keep their first values.",
                shown(self._directory.parent),
                step,
            )
        self._began, self._unmoved = step, Snapshot(state.capture().local).positions()

    def release(self) -> None:
        if self._slot:
            self._unlock()
            self._slot = None

    def _take_over(
        self, slots: dict[str, Saved], state: State, step: int, owner: str, rank: int | None
    ) -> Saved | None:
        mine = traits_of(state, owner)
        likeness = {slot: _likeness(mine, saved.traits) for slot, saved in slots.items()}
        best = max(likeness.values(), default=(0, 0))
        if not any(best[:2]):
            return None
        likely = {slot: saved for slot, saved in slots.items() if likeness[slot] == best}
        if len({tuple(saved.traits) for saved in likely.values()}) > 1:
            # They differ from each other as much as from this process, so only the rank can tell.
            likely = {slot: s for slot, s in likely.items() if (s.step, s.label.rank) == (step, rank)}
        waited = False
        for slot, saved in sorted(likely.items(), key=lambda it: (-it[1].step, it[1].label.rank != rank)):
            if not waited and (saved.traits, saved.label.rank) != (mine, rank):
                time.sleep(GRACE)
                waited = True
            if self._claim(slot, saved.run):
                return saved
        return None

    def _claim(self, slot: str, run: str) -> bool:
        self._directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._directory / f".{slot}.lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        except OSError as error:
            log.warning(
                "Cannot lock files in %s: %s. Give each member on this machine a directory of its own.",
                shown(self._directory),
                error,
            )
        self.release()
        self._slot, self._run, self._unlock = slot, run, weakref.finalize(self, os.close, descriptor)
        return True

    def _slots(self) -> dict[str, list[tuple[int, Path]]]:
        """The step and path of each slot's files, newest first."""
        slots: dict[str, list[tuple[int, Path]]] = {}
        for match, path in matching(self._directory, _NAME):
            slots.setdefault(match[2], []).append((int(match[1]), path))
        return {slot: sorted(files, reverse=True) for slot, files in slots.items()}


def _load(saved: Saved, state: State, step: int) -> None:
    try:
        state.load_local(saved.manifest, saved.entries, saved.read_into)
    except MismatchError as error:
        raise MismatchError(f"Cannot resume from {shown(saved.path)}. {error}") from None
    if saved.step != step:
        log.warning(
            "This member's Local values are those of step %d, from %s. The group is at step %d.",
            saved.step,
            shown(saved.path),
            step,
        )


def _last_sound(files: list[tuple[int, Path]], step: int, run: str | None) -> Saved | None:
    for at, path in files:
        if at > step:
            continue
        try:
            with contextlib.suppress(FileNotFoundError):
                saved = Saved(path, at)
                if run not in (None, saved.run):
                    return None
                saved.verify()
                return saved
        except NewerFormat as error:
            raise RingletError(f"Cannot resume from {shown(path)}. {error}") from None
        except (OSError, ValueError) as error:
            log.warning("Passing over the damaged checkpoint %s: %s.", shown(path), str(error).rstrip("."))
    return None
