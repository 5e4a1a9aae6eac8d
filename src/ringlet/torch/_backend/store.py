"""The key-value store of `ringlet://`. Rank 0 holds the values, and the others ask over ringlet's links.

ringlet's own groups never use it. It is there for torch's store barrier, and for other backends' groups.
"""

import contextlib
import time
from datetime import timedelta
from typing import Literal, Self

import msgspec
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ringlet._api import Group
from ringlet._errors import RingletError
from ringlet._group.collectives import dispatcher_of
from ringlet._network.transport.stream import Stream
from ringlet._network.transport.transport import Connection
from ringlet._text import printable
from ringlet._wire import ConnectionKind, Packed
from ringlet.torch._backend.timeouts import LONGEST, seconds_of

CHANNEL = ConnectionKind.TORCH_STORE
# Of one request. torch's own store takes values of 8 MiB, and `compare_set` has two.
MAX_BYTES = 17 << 20
LONGEST_PAUSE = 0.2

Verb = Literal["set", "get", "add", "compare_set", "delete", "count", "check"]


class StoreRequest(Packed, frozen=True):
    verb: Verb
    keys: list[str] = msgspec.field(default_factory=list)
    value: bytes = b""
    expected: bytes = b""


class Table:
    """Runs on the node's thread."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    async def serve(self, connection: Connection) -> None:
        with Stream(connection.session, 60) as stream, contextlib.suppress(OSError):
            request = await stream.receive_sized(StoreRequest, MAX_BYTES)
            await stream.send_sized(msgspec.msgpack.encode(self.apply(request)))

    def apply(self, request: StoreRequest) -> bytes | None:
        """None means that a key is missing, or for "add" that it holds no number."""
        values, key = self._values, request.keys[0] if request.keys else ""
        match request.verb:
            case "set":
                values[key] = request.value
            case "add":
                try:
                    values[key] = b"%d" % (int(values.get(key, b"0")) + int(request.value))
                except ValueError:
                    return None
            case "compare_set":
                if values.get(key, b"") == request.expected:
                    values[key] = request.value
                return values.get(key, request.expected)
            case "delete":
                return values.pop(key, None)
            case "count":
                return b"%d" % len(values)
            case "check":
                return b"" if all(key in values for key in request.keys) else None
        return values.get(key)


class GroupStore(Store):
    """Every call raises `DistStoreError` once rank 0 has gone."""

    timeout: timedelta

    def __init__(self, group: Group, table: Table, timeout: timedelta) -> None:
        super().__init__()
        self._node, self._holder, self._table = dispatcher_of(group).node, group.members[0].id, table
        self.set_timeout(timeout)

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(StoreRequest("set", [key], _as_bytes(value)))

    def get(self, key: str) -> bytes:
        return self._await(StoreRequest("get", [key]), self.timeout)

    def add(self, key: str, value: int) -> int:
        if (total := self._ask(StoreRequest("add", [key], b"%d" % value))) is None:
            raise ValueError(f"the store's key '{printable(key)}' holds no number")
        return int(total)

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return self._ask(StoreRequest("compare_set", [key], _as_bytes(desired), _as_bytes(expected))) or b""

    def delete_key(self, key: str) -> bool:
        return self._ask(StoreRequest("delete", [key])) is not None

    def num_keys(self) -> int:
        return int(self._ask(StoreRequest("count")) or 0)

    def check(self, keys: list[str]) -> bool:
        return self._ask(StoreRequest("check", keys)) is not None

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._await(StoreRequest("check", keys), self.timeout if timeout is None else timeout)

    def clone(self) -> Self:
        """Any thread may use this one, as each call has a connection of its own."""
        return self

    # The names that torch's C++ looks for.
    deleteKey = delete_key
    getNumKeys = num_keys

    def _await(self, request: StoreRequest, timeout: timedelta) -> bytes:
        started, limit = time.monotonic(), seconds_of(timeout) if timeout else LONGEST  # Zero is no limit.
        while (reply := self._ask(request)) is None:
            if (waited := time.monotonic() - started) > limit:
                keys = printable(", ".join(request.keys), 500)
                raise dist.DistStoreError(
                    f"Timed out after {limit:g} s waiting for {keys} "
                    f"(wait timeout after {limit * 1000:.0f}ms)."
                )
            time.sleep(min(0.005 + waited / 4, LONGEST_PAUSE))
        return reply

    def _ask(self, request: StoreRequest) -> bytes | None:
        node, encoded = self._node, msgspec.msgpack.encode(request)
        if len(encoded) > MAX_BYTES:
            raise ValueError(f"The store of ringlet:// takes at most {MAX_BYTES >> 20} MiB in one call.")

        async def ask() -> bytes | None:
            if self._holder == node.id:
                return self._table.apply(request)
            connection = await node.connector.open(self._holder, CHANNEL, "")
            with Stream(connection.session, node.settings.stall_timeout) as stream:
                await stream.send_sized(encoded)
                return await stream.receive_sized(bytes | None, MAX_BYTES)  # type: ignore[arg-type]

        try:
            return node.thread.run(ask)
        except (OSError, RingletError) as error:
            why = error if self._holder in node.connected() else "that process has ended, or is cut off."
            raise dist.DistStoreError(
                f"The store on {node.name(self._holder)} is out of reach: {why}"
            ) from None


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
