"""Finding, among the places where a node might listen, one where it does.

A connection opens in clear: the dialler sends the magic, and the listener answers with its banner,
the magic and its tag. That spares the wrong candidates a TLS handshake. Only TLS proves an identity.
"""

import asyncio
import errno
import os
import socket
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ringlet._network import platform
from ringlet._network.addresses import Endpoint
from ringlet._network.routes import Route
from ringlet._network.sockets import new_socket, receive_exactly
from ringlet._network.transport.node_info import TAG_LENGTH

MAGIC = b"ringlet\0"
CONNECT_TIMEOUT = 2.0
ANSWER_TIMEOUT = 10.0
# Once a target that used to work refuses, the others have this long to show that the node lives.
REFUSAL_GRACE = 0.3
# Machines with containers have many addresses, and macOS gives a process only 256 descriptors.
MAX_ATTEMPTS = 48
# The kernel took the connection, and the process said nothing.
_NO_BANNER = "connected, but no answer"


class DialTarget(NamedTuple):
    route: Route
    port: int

    def __str__(self) -> str:
        return str(Endpoint(self.route.host, self.port))


@dataclass(frozen=True)
class DialResult:
    """A socket on which the node `tag` has sent its banner, and TLS comes next."""

    sock: socket.socket
    target: DialTarget
    tag: str


class Unreachable(ConnectionError):
    def __init__(self, failures: dict[DialTarget, OSError]) -> None:
        self.failures = failures
        reasons = [f"{target}: {_describe(error)}" for target, error in list(failures.items())[:4]]
        hints = {platform.unreachable_hint(error) for error in failures.values()} - {""}
        text = ", ".join(reasons) or "none of its addresses can be dialled from the interfaces in use"
        super().__init__(". ".join([text, *(hint.rstrip(".") for hint in hints)]))

    def refused(self, targets: Collection[DialTarget]) -> bool:
        """Whether one of `targets` refused, and none has a listener that was merely slow to answer."""
        errors = [self.failures.get(target) for target in targets]
        slow = _NO_BANNER in map(str, errors)
        return not slow and any(isinstance(error, ConnectionRefusedError) for error in errors)


def advice_for(trouble: str) -> str:
    """The remedy for failed dials, by their text, if a process is at fault and no firewall."""
    stopped = "Its process is suspended, or has run out of file descriptors." if _NO_BANNER in trouble else ""
    return platform.descriptor_advice(trouble) or stopped


def _describe(error: OSError) -> str:
    return os.strerror(error.errno).lower() if error.errno else str(error) or "no answer"


async def dial(
    targets: Sequence[DialTarget],
    tag: str | None,
    *,
    head_start: float = 0.2,
    proven: Collection[DialTarget] = (),
    on_accepted: Callable[[DialTarget], None] = lambda target: None,
    narrow: Collection[DialTarget] = (),
) -> DialResult:
    """Try the first target, and after its `head_start` all the others side by side. Raises `Unreachable`.

    `tag` is the node that must answer, or None for any. `on_accepted` hears of each target whose kernel took
    the connection, which it does for a stopped process too. The `narrow` targets get small packets.
    """
    waiting = list(targets)
    attempts: dict[asyncio.Task[DialResult], DialTarget] = {}
    failures: dict[DialTarget, OSError] = {}
    accepted: set[DialTarget] = set()

    def note(target: DialTarget) -> None:
        accepted.add(target)
        on_accepted(target)

    def settled() -> bool:
        listening = any(target in accepted and target not in failures for target in proven)
        return not listening and Unreachable(failures).refused(proven)

    try:
        while waiting or attempts:
            batch = waiting[: MAX_ATTEMPTS - len(attempts)] if attempts or failures else waiting[:1]
            for target in batch:
                attempts[asyncio.create_task(_attempt(target, tag, note, target in narrow))] = target
            waiting = waiting[len(batch) :]
            patience = head_start if waiting else REFUSAL_GRACE if settled() else None
            done, _ = await asyncio.wait(attempts, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if not (done or waiting) and settled():
                break
            for attempt in [attempt for attempt in attempts if attempt in done]:
                target = attempts.pop(attempt)
                try:
                    return attempt.result()
                except OSError as error:
                    failures[target] = error
        raise Unreachable(failures)
    finally:
        for attempt in attempts:
            if not attempt.cancel() and not attempt.cancelled() and attempt.exception() is None:
                attempt.result().sock.close()


async def _attempt(
    target: DialTarget, tag: str | None, on_accepted: Callable[[DialTarget], None], narrow: bool
) -> DialResult:
    loop, endpoint = asyncio.get_running_loop(), Endpoint(target.route.host, target.port)
    sock = new_socket(endpoint.family)
    try:
        if target.route.interface:
            platform.bind_to_interface(sock, target.route.interface)
        platform.tune_data(sock)
        if narrow:
            platform.use_small_packets(sock)
        async with asyncio.timeout(CONNECT_TIMEOUT):
            await loop.sock_connect(sock, endpoint.sockaddr())
        if sock.getsockname() == sock.getpeername():
            # TCP connects a socket to itself when it is given the very port that it dials.
            raise OSError(errno.ECONNREFUSED, "nobody listens")
        on_accepted(target)
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                await loop.sock_sendall(sock, MAGIC)
                banner = await receive_exactly(sock, len(MAGIC) + TAG_LENGTH)
        except TimeoutError:
            raise TimeoutError(_NO_BANNER) from None
        found = banner[len(MAGIC) :]
        if not banner.startswith(MAGIC) or not found.isalnum():
            raise ConnectionError("another program listens there")
        if tag not in (None, found.decode()):
            raise ConnectionRefusedError("another ringlet process listens there")
        return DialResult(sock, target, found.decode())
    except BaseException:
        sock.close()
        raise
