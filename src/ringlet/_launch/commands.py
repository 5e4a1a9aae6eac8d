"""This machine's processes in one launch, with all that they start. None outlives the launcher."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

# A watchdog. Each line of its input lists the live process groups. The input ends when the launcher dies.
# SIGTERM comes first, for a command that has sessions of its own to end.
_GUARD = """
trap '' HUP INT TERM
while read -r line; do groups=$line; done
if [ -n "$groups" ]; then
    kill -s TERM -- $groups; kill -s CONT -- $groups; sleep 2; kill -s KILL -- $groups
fi
rm -rf "$0"
"""


class Commands:
    """Owns the processes of one launch, for the launcher's thread.

    Each leads a session of its own, so that a Ctrl-C reaches it once, by way of the launcher.
    """

    def __init__(self) -> None:
        # For files that the processes read. It is removed with them.
        self.directory = Path(tempfile.mkdtemp(prefix="ringlet-run-"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._groups: list[int] = []
        # Descendants that left their process group, as seen when a signal was sent.
        self._strays: set[psutil.Process] = set()
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """The first process gets the launcher's standard input. Raises `OSError`."""
        stdin = subprocess.DEVNULL if self._processes else None
        process = subprocess.Popen(command, env=environment, stdin=stdin, start_new_session=True)
        self._processes.append(process)
        self._set_groups([*self._groups, process.pid])

    def codes(self) -> list[int | None]:
        """Each process's return code, which is negative for a signal, or None while it runs."""
        codes = [process.poll() for process in self._processes]
        # The id of a group that has emptied may be given to a stranger.
        running = {process.pid for process in self._processes if process.returncode is None}
        groups = [group for group in self._groups if group in running or _signal_group(group, 0)]
        if groups != self._groups:
            self._set_groups(groups)
        return codes

    def any_alive(self) -> bool:
        """Whether a process runs, or anything that one has left behind."""
        if None in self.codes() or any(map(_is_alive, self._strays)):
            return True
        # A group also exists while it holds only orphans that nobody reaps, as in many containers.
        everyone = psutil.process_iter() if self._groups else ()
        return any(_group_of(process) in self._groups and _is_alive(process) for process in everyone)

    def send_signal(self, number: int) -> None:
        """Signal each process and its group, as a terminal would."""
        self.codes()
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                family = (
                    psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
                )
                self._strays.update(child for child in family if _group_of(child) not in self._groups)
        for group in self._groups:
            _signal_group(group, number)

    def signal_all(self, number: int) -> None:
        """Signal the descendants in other groups too."""
        self.send_signal(number)
        for stray in self._strays:
            with contextlib.suppress(psutil.Error):
                stray.send_signal(number)

    def close(self) -> None:
        """Kill whatever is left."""
        self.signal_all(signal.SIGKILL)
        for process in self._processes:
            process.wait()
        self._set_groups([])
        self._guard.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _set_groups(self, groups: list[int]) -> None:
        self._groups = groups
        assert self._guard.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._guard.stdin.write(" ".join(f"-{group}" for group in groups).encode() + b"\n")


@contextlib.contextmanager
def handling(numbers: Iterable[int], handle: Callable[[int], object]) -> Iterator[None]:
    """Meanwhile these signals go to `handle`. For a command's main thread."""
    with contextlib.ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, lambda number, _: handle(number)))
        yield


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
        return False
    return True


def _group_of(process: psutil.Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return None


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
