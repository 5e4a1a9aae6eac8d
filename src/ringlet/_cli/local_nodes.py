"""Nodes for `demo` and `bench` as child processes: on loopback only, with a throwaway key and home.

A node is a function `(settings, emit, **arguments)`. Each dict that it emits reaches the parent through a
pipe. It exits when that closes, so it cannot outlive the parent, however that ends.
"""

import contextlib
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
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
        self._running: dict[int, tuple[Connection, subprocess.Popen[bytes]]] = {}
        self._numbers = itertools.count()

    def __exit__(self, *_: object) -> None:
        for number in list(self._running):
            self.kill(number)
        self._home.cleanup()

    def start(self, node: Callable[..., None], **arguments: Any) -> None:
        """The nodes are numbered from 0."""
        ours, theirs = Pipe()
        command = [sys.executable, "-Pc", f"import {__name__} as nodes; nodes.run_node({theirs.fileno()})"]
        with theirs:  # A process group of its own keeps Ctrl-C for the parent, which ends all nodes at once.
            process = subprocess.Popen(
                command, stdout=2, pass_fds=[theirs.fileno()], env=self._environment, process_group=0
            )
        self._running[next(self._numbers)] = ours, process
        ours.send((partial(node, self._settings, **arguments), log.getEffectiveLevel()))

    def kill(self, number: int) -> None:
        self._running[number][1].kill()
        self._reap(number)

    def events(self) -> Iterator[tuple[int, Event]]:
        """Yield (node number, event) until all nodes have ended. Raises `RingletError` if one fails."""
        while self._running:
            ready = wait([pipe for pipe, _ in self._running.values()])
            number = next(number for number, (pipe, _) in self._running.items() if pipe in ready)
            try:
                event = self._running[number][0].recv()
            except (EOFError, OSError):
                if code := self._reap(number):
                    how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                    raise RingletError(f"Local node {number} {how}.") from None
                continue
            if "error" in event:
                raise RingletError(f"Local node {number}: {event['error']}")
            if "log" in event:
                log.log(event["level"], "node %d: %s", number, event["log"])
            else:
                yield number, event

    def _reap(self, number: int) -> int:
        pipe, process = self._running[number]
        with pipe:  # Only now, as a node takes a closed pipe for the parent's end.
            process.wait()
        del self._running[number]
        return process.returncode


def run_node(descriptor: int) -> None:
    """The main function of a child."""
    parent, sending = Connection(descriptor), threading.RLock()
    node, level = parent.recv()

    def emit(event: Event) -> None:
        with sending, contextlib.suppress(ConnectionError):
            parent.send(event)

    def follow_parent() -> None:
        parent.poll(None)
        os._exit(1)

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            emit({"log": self.format(record), "level": record.levelno})

    threading.Thread(target=follow_parent, daemon=True).start()
    log.addHandler(Forwarder())
    log.setLevel(level)
    try:
        node(emit)
    except (RingletError, ValueError) as error:
        emit({"error": str(error)})
        sys.exit(1)
