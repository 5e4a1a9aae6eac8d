"""Processes on the loopback interface, on any platform."""

import secrets

from lab.nursery import Nursery
from lab.process import Process


class Local(Nursery):
    """Its processes share a home, and so a cluster key, and a group name that nobody else uses."""

    def __init__(self) -> None:
        super().__init__()
        self.home = self.directory / "home"
        self.env = {
            "RINGLET_HOME": self.home,
            "RINGLET_INTERFACE": "127.0.0.1",
            "RINGLET_NAME": f"test-{secrets.token_hex(6)}",
        }

    def start(self, target, /, *args, env: dict | None = None, **kwargs) -> Process:
        """Start a command (a list), or a top-level function with these JSON arguments."""
        return self.spawn(target, args, kwargs, where="loopback", prefix=[], env=self.env | (env or {}))
