"""A child process seen from outside: its events, its outcome and its output. Every wait is bounded."""

import contextlib
import inspect
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from lab.child import encode

TIMEOUT = 60.0


class ProcessError(AssertionError):
    """A process did not do what was expected of it. The message ends with its output."""


class RemoteError(ProcessError):
    """The function raised. `kind` is the name of the exception's class and `message` its text."""

    def __init__(self, kind: str, message: str, description: str):
        super().__init__(description)
        self.kind = kind
        self.message = message


class Process:
    """Runs `target`: a command as a list, or a top-level function with JSON arguments."""

    def __init__(self, target, args, kwargs, *, name: str, prefix: list[str], logs: Path, **popen):
        self.name = name
        self._stdout = logs.with_suffix(".out")
        self._stderr = logs.with_suffix(".err")
        self._events: list[tuple[str, object]] = []
        self._outcome = None
        self._changed = threading.Condition()
        self._hung_up = False

        if callable(target):
            if target.__qualname__ != target.__name__ or not target.__name__.isidentifier():
                raise TypeError(f"{target.__qualname__} is not a top-level function")
            source = Path(inspect.getfile(inspect.unwrap(target))).resolve()
            call = encode([source, target.__name__, args, kwargs])
        elif args or kwargs or isinstance(target, str):
            raise TypeError("a command is one list, with all of its arguments")

        self._channel, theirs = socket.socketpair()
        with theirs, self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            if callable(target):
                command = [sys.executable, "-c", "import lab.child; lab.child.main()", theirs.fileno()]
                popen["pass_fds"] = [theirs.fileno()]
            else:
                command = target
            self._popen = subprocess.Popen(
                [*prefix, *map(str, command)], stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, **popen
            )
        self.pid = self._popen.pid
        self._reader = threading.Thread(target=self._read, name=f"lab {name}", daemon=True)
        self._reader.start()
        if callable(target):
            self._channel.sendall(call)

    def __repr__(self) -> str:
        return f"<{self.name}, pid {self.pid}>"

    @property
    def stdout(self) -> str:
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self._stderr.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    def tell(self, value=None) -> None:
        """Give `value` to the function's next `listen()`."""
        self._channel.sendall(encode(value))

    def type(self, text: str) -> None:
        """Write to the process's standard input."""
        self._popen.stdin.write(text.encode())
        self._popen.stdin.flush()

    def expect(self, event: str, timeout: float = TIMEOUT):
        """Take the oldest `report(event, value)` not yet taken and return its value. Others are kept."""

        def position():
            return next((i for i, (name, _) in enumerate(self._events) if name == event), None)

        deadline = time.monotonic() + timeout
        with self._changed:
            while (found := position()) is None:
                if self._hung_up or self._outcome:
                    self._check_raised()
                    raise ProcessError(self._describe(f"ended without reporting {event!r}"))
                if not self._changed.wait(deadline - time.monotonic()):
                    raise ProcessError(self._describe(f"did not report {event!r} within {timeout:g} s"))
            return self._events.pop(found)[1]

    def drain(self, event: str) -> list:
        """Take the values of all such events that have arrived, without waiting."""
        with self._changed:
            values = [value for name, value in self._events if name == event]
            self._events = [entry for entry in self._events if entry[0] != event]
        return values

    def expect_output(self, text: str, timeout: float = TIMEOUT) -> None:
        """Wait until `text` appears on standard output or standard error."""
        deadline = time.monotonic() + timeout
        while True:
            last_look = not self.running or time.monotonic() > deadline
            if text in self.stdout or text in self.stderr:
                return
            if last_look:
                raise ProcessError(self._describe(f"did not print {text!r}"))
            time.sleep(0.02)

    def wait(self, timeout: float = TIMEOUT) -> int:
        """Wait for the process to exit and return its exit code, whatever that is."""
        try:
            code = self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise ProcessError(self._describe(f"was still running after {timeout:g} s")) from None
        # A forked grandchild may keep the channel open, so the end of it is not waited for long.
        with self._changed:
            self._changed.wait_for(lambda: self._hung_up or self._outcome, 2)
        return code

    def result(self, timeout: float = TIMEOUT):
        """Wait for a clean exit. Return the function's value, or the command's standard output."""
        code = self.wait(timeout)
        self._check_raised()
        if code != 0:
            raise ProcessError(self._describe(f"exited with code {code}"))
        return self._outcome[2] if self._outcome else self.stdout

    def error(self, timeout: float = TIMEOUT) -> RemoteError:
        """Wait for the function to raise, and return what it raised."""
        try:
            value = self.result(timeout)
        except RemoteError as error:
            return error
        raise ProcessError(self._describe(f"should have raised, but returned {value!r}"))

    def send_signal(self, number: int) -> None:
        self._popen.send_signal(number)

    def kill(self) -> None:
        """SIGKILL. Returns once the process is gone."""
        self._popen.kill()
        self._popen.wait(TIMEOUT)

    def interrupt(self) -> None:
        self.send_signal(signal.SIGINT)

    def stop(self) -> None:
        self.send_signal(signal.SIGSTOP)

    def cont(self) -> None:
        self.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._reader.join(TIMEOUT)
        self._channel.close()
        with contextlib.suppress(BrokenPipeError):
            self._popen.stdin.close()

    def output(self, limit: int = 6000) -> str:
        """The end of what the process has printed, for a person to read."""
        streams = {"stdout": self.stdout, "stderr": self.stderr}
        return "".join(
            f"--- {stream} of {self.name} ---\n{text[-limit:].rstrip()}\n"
            for stream, text in streams.items()
            if text
        )

    def _describe(self, what: str) -> str:
        return f"{self.name} {what}\n{self.output()}"

    def _check_raised(self) -> None:
        if self._outcome and self._outcome[0] == "raise":
            _, kind, message = self._outcome
            raise RemoteError(kind, message, self._describe(f"raised {kind}: {message}"))

    def _read(self) -> None:
        with contextlib.suppress(ConnectionError), self._channel.makefile("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n"):  # killed while it wrote
                    break
                kind, name, value = message = json.loads(line)
                with self._changed:
                    if kind == "event":
                        self._events.append((name, value))
                    else:
                        self._outcome = message
                    self._changed.notify_all()
        with self._changed:
            self._hung_up = True
            self._changed.notify_all()


def results(processes, timeout: float = TIMEOUT) -> list:
    """The results of all `processes` within one deadline. The first to fail is the one reported."""
    processes = list(processes)
    deadline = time.monotonic() + timeout
    waiting = processes
    while waiting and time.monotonic() < deadline:
        for process in [p for p in waiting if not p.running]:
            process.result()
            waiting = [p for p in waiting if p is not process]
        time.sleep(0.02 if waiting else 0)
    for process in waiting:
        raise ProcessError(process._describe(f"was still running after {timeout:g} s"))
    return [process.result() for process in processes]


def alive(process: psutil.Process) -> bool:
    """Whether a process still runs. An orphan that nobody has reaped does not."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, timeout: float = TIMEOUT, what: str = "the condition"):
    """Poll `condition()` until it is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(0.02)
    return value
