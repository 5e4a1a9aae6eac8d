"""`--backend ringlet`: what a launcher asks of its commands, and how it learns whether they complied.

`import torch` runs ringlet's entry point, which finds the request in the environment and diverts
torch.distributed. A Python without ringlet ignores it, so the launcher gives its own port as that of
torch's store. Whoever calls there is about to train in clear, and is stopped first.
"""

import contextlib
import os
import socket
from pathlib import Path
from typing import Literal

import msgspec

from ringlet._launch.endpoints import LOOPBACK

VARIABLE = "RINGLET_TAKEOVER"

# What a process may have done: met other processes, stepped an optimizer, compressed a model's gradients.
Deed = Literal["joined", "stepped", "compressed"]


class Takeover(msgspec.Struct, frozen=True):
    """The request to one command, and to all that it starts."""

    # The launch's id, which is the same on every machine.
    launch: str
    # The command's place among those of all launchers.
    rank: int
    size: int
    accelerated: bool
    compression: str | None
    # Where the processes of one machine record their deeds, each as an empty file.
    directory: str

    def encoded(self) -> str:
        return msgspec.json.encode(self).decode()

    def has(self, deed: Deed) -> bool:
        return Path(self.directory, deed).exists()


def current() -> Takeover | None:
    """The request to this process, if it runs under `--backend ringlet`."""
    text = os.environ.get(VARIABLE)
    return msgspec.json.decode(text, type=Takeover) if text else None


def record(deed: Deed) -> None:
    """Tell the launcher, if there is one."""
    if takeover := current():
        with contextlib.suppress(OSError):  # A daemon may outlive the launcher and its directory.
            Path(takeover.directory, deed).touch()


class FalseStore:
    """Listens on the loopback interface in place of torch's store. For the launcher's thread."""

    def __init__(self) -> None:
        self._listener = socket.create_server((LOOPBACK, 0))
        self._listener.setblocking(False)
        self._callers: list[socket.socket] = []
        self.port: int = self._listener.getsockname()[1]

    def was_called(self) -> bool:
        """Whether a client has spoken. A script that only waits for the port to open says nothing."""
        with contextlib.suppress(OSError):
            self._callers.append(self._listener.accept()[0])
        for caller in list(self._callers):
            with contextlib.suppress(BlockingIOError):
                with contextlib.suppress(ConnectionError):
                    if caller.recv(1, socket.MSG_DONTWAIT):
                        return True
                self._callers.remove(caller)
                caller.close()
        return False

    def close(self) -> None:
        for sock in (self._listener, *self._callers):
            sock.close()
