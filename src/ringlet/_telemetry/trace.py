"""A timeline in the Trace Event format, which Perfetto and chrome://tracing open.

Each event overwrites the closing bracket and brings a new one, in one system call. So the file is whole JSON
at any moment, and a process that is killed loses only what it was in the middle of.
"""

import itertools
import json
import os
import threading
import time
from pathlib import Path

from ringlet._log import log
from ringlet._text import printable

MAX_BYTES = 1 << 30
_END = b"\n]\n"


class Trace:
    """Safe from any thread. Times are `time.perf_counter()`. A failure ends the trace with a warning."""

    def __init__(self, path: Path, process: str) -> None:
        """Raises `OSError`. A file that exists is kept, and this one gets a number: `trace.2.json`."""
        self._lock = threading.RLock()
        self._tracks: dict[str, int] = {}
        self._pid = os.getpid()
        # Wall time, so that the files of several machines line up as well as their clocks do.
        self._zero = time.time() - time.perf_counter()
        self._descriptor: int | None
        self.path, self._descriptor = _create(path)
        self._size = 0
        self._write({"ph": "M", "name": "process_name", "args": {"name": process}})

    def span(self, track: str, name: str, start: float, end: float, **details: object) -> None:
        began = self._microseconds(start)
        lasted = self._microseconds(end) - began
        self._write({"ph": "X", "name": name, "ts": began, "dur": lasted, "args": details}, track)

    def mark(self, track: str, name: str, **details: object) -> None:
        now = self._microseconds(time.perf_counter())
        self._write({"ph": "i", "s": "t", "name": name, "ts": now, "args": details}, track)

    def close(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _microseconds(self, moment: float) -> int:
        return round((self._zero + moment) * 1e6)

    def _write(self, event: dict[str, object], track: str = "") -> None:
        with self._lock:
            if track and track not in self._tracks:
                tid = self._tracks[track] = len(self._tracks) + 1
                self._append({"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": track}})
            self._append(event | {"tid": self._tracks.get(track, 0)})

    def _append(self, event: dict[str, object]) -> None:
        if self._descriptor is None:
            return
        text = (b",\n" if self._size else b"[\n") + json.dumps(event | {"pid": self._pid}).encode()
        try:
            if self._size > MAX_BYTES:
                raise OSError(f"it has reached {MAX_BYTES >> 20} MiB")
            if os.pwrite(self._descriptor, text + _END, self._size) < len(text + _END):
                os.pwrite(self._descriptor, _END, self._size)
                os.ftruncate(self._descriptor, self._size + len(_END))
                raise OSError("the disk is full")
            self._size += len(text)
        except OSError as error:
            log.warning("the trace in %s ends here: %s", printable(str(self.path)), error)
            self.close()


def _create(wanted: Path) -> tuple[Path, int]:
    if wanted.is_dir():
        wanted /= "trace.json"
    path, numbers = wanted, itertools.count(2)
    while True:
        try:
            return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            path = wanted.with_name(f"{wanted.stem}.{next(numbers)}{wanted.suffix}")
