"""The executor in C. It runs the same plans as the one in Python, and speaks the same bytes."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial
from types import ModuleType

from ringlet import _kernels
from ringlet._collectives.errors import LinkBroken, SignatureDiffers
from ringlet._network import platform
from ringlet._network.security import records
from ringlet._network.security.session import Session

Check = Callable[[int, float], None]


class NativeExecutor:
    def __init__(self, native: ModuleType, counters: array[int], encrypt: bool, check: Check) -> None:
        state = native.new_executor(counters, encrypt, records.RECORDS_PER_KEY, LinkBroken, SignatureDiffers)
        self.run: Callable[..., int] = partial(native.run_plan, state, check)
        self._add_link = partial(native.add_link, state)
        self._add_shared_link = partial(native.add_shared_link, state)
        native.use_cores(platform.usable_cores())
        self._sessions: list[Session] = []  # a collected socket would close the descriptor that C has

    def link(self, rank: int, session: Session) -> None:
        aead, sockets = session.aead, tuple(sock.fileno() for sock in (session.sock, *session.further))
        self._sessions.append(session)
        if shared := session.shared:
            self._add_shared_link(rank, sockets[0], shared.memory, shared.side)
        else:
            keys = [partial(records.record_key, aead, secret) for secret in session.take_secrets()]
            self._add_link(rank, sockets, (*aead.addresses, aead.tag_size), *keys)


def executor_name() -> str:
    """Which executor runs: "c", or "python" if there is no extension."""
    return "python" if _kernels.native is None else "c"
