"""Nodes for `demo` and `bench` as child processes: on loopback only, with a throwaway key and home.

A node is a function `(settings, emit, **arguments)`. Each dict that it emits reaches the parent as a line
of JSON. It exits when its standard input closes, so it cannot outlive the parent, however that ends.
"""

import contextlib
import importlib
import itertools
import json
import logging
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from ringlet._cli.options import KEYWORDS, Keywords
from ringlet._errors import RingletError
from ringlet._log import log
from ringlet._network.security.cluster_key import ClusterKey

Event = dict[str, Any]
Emit = Callable[[Event], None]

# The nodes share this machine's cores, so a pool of BLAS threads in each would only fight the others.
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class LocalNodes(contextlib.AbstractContextManager["LocalNodes"]):
    """Owns the child processes and their home, for one thread. Leaving the `with` block kills them."""

    def __init__(self, settings: Keywords) -> None:
        for keyword in ("primary", "peers", "interface", "open"):
            if settings.get(keyword):
                raise click.UsageError(f"--{keyword} does not apply to a run that stays on this machine.")
        self._settings = settings | {"interface": "127.0.0.1"}
        self._home = tempfile.TemporaryDirectory(prefix="ringlet-")
        self.directory = Path(self._home.name)
        ignored = {f"RINGLET_{keyword.upper()}" for keyword in KEYWORDS}
        self._environment = {name: value for name, value in os.environ.items() if name not in ignored}
        self._environment |= dict.fromkeys(_THREAD_LIMITS, "1")
        self._environment |= {"RINGLET_HOME": self._home.name, "RINGLET_KEY": ClusterKey.generate().token()}
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._numbers = itertools.count()
        self._lines: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()

    def __exit__(self, *_: object) -> None:
        for number in list(self._running):
            self.kill(number)
        self._home.cleanup()

    def start(self, node: Callable[..., None], **arguments: Any) -> None:
        """The nodes are numbered from 0."""
        number = next(self._numbers)
        level = log.getEffectiveLevel()
        call = json.dumps([node.__module__, node.__name__, self._settings, arguments, level])
        # A process group of its own keeps Ctrl-C for the parent, which then ends all nodes at once.
        process = self._running[number] = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as nodes; nodes.run_node()", call],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            process_group=0,
        )
        threading.Thread(target=self._read, args=(number, process), daemon=True).start()

    def kill(self, number: int) -> None:
        self._running[number].kill()
        self._reap(number)

    def events(self) -> Iterator[tuple[int, Event]]:
        """Yield (node number, event) until all nodes have ended. Raises `RingletError` if one fails."""
        while self._running:
            number, line = self._lines.get()
            if number not in self._running:
                continue
            if not line:
                if code := self._reap(number):
                    how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                    raise RingletError(f"Local node {number} {how}.")
                continue
            event = json.loads(line)
            if "error" in event:
                raise RingletError(f"Local node {number}: {event['error']}")
            if "log" in event:
                log.log(event["level"], "node %d: %s", number, event["log"])
            else:
                yield number, event

    def _reap(self, number: int) -> int:
        code = self._running[number].wait()
        process = self._running.pop(number)
        assert process.stdin is not None
        process.stdin.close()
        return code

    def _read(self, number: int, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None
        with process.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    self._lines.put((number, line))
        self._lines.put((number, b""))


def run_node() -> None:
    """The main function of a child."""
    module, name, settings, arguments, level = json.loads(sys.argv[1])
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not be taken for an event

    def emit(event: Event) -> None:
        try:
            channel.write(json.dumps(event).encode() + b"\n")
            channel.flush()
        except BrokenPipeError:
            os._exit(1)

    def follow_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            emit({"log": self.format(record), "level": record.levelno})

    threading.Thread(target=follow_parent, daemon=True).start()
    log.addHandler(Forwarder())
    log.setLevel(level)
    try:
        getattr(importlib.import_module(module), name)(settings, emit, **arguments)
    except (RingletError, ValueError) as error:
        emit({"error": str(error)})
        sys.exit(1)
