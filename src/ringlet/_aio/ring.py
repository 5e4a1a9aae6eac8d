"""The backend for a fixed list of nodes."""

import dataclasses
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from ringlet._aio.backend import Backend, started
from ringlet._errors import JoinTimeout
from ringlet._group.engine import Engine
from ringlet._membership.view import MAX_MEMBERS, Terms
from ringlet._network.addresses import CONTROL_PORT, PeerEntry, parse_ip, parse_peers
from ringlet._node.node import NodeOptions
from ringlet._settings import Settings, whole


@dataclass
class DistributedConfig:
    """A fixed list of nodes, the same on every machine, for `RingBackend`."""

    #: Where each rank listens, as "host:port".
    nodes: Sequence[str]
    rank: int
    connection_timeout_ms: float = 30000
    #: How often a node that does not answer is tried again, twice a second, before giving up.
    max_retries: int = 50

    def _entries(self) -> list[PeerEntry]:
        """Raises `TypeError` or `ValueError` for a bad field."""
        if isinstance(self.nodes, str) or not isinstance(self.nodes, Sequence):
            raise TypeError(f"nodes must be a list of 'host:port' strings, not {type(self.nodes).__name__}")
        whole("the length of nodes", len(self.nodes), 1, MAX_MEMBERS)
        whole("rank", self.rank, 0, len(self.nodes) - 1)
        whole("max_retries", self.max_retries, 0)
        if not isinstance(self.connection_timeout_ms, numbers.Real) or not self.connection_timeout_ms > 0:
            raise ValueError(f"connection_timeout_ms must be positive, not {self.connection_timeout_ms!r}")
        entries: list[PeerEntry] = []
        for rank, node in enumerate(self.nodes):
            parsed = parse_peers([node])
            if len(parsed) != 1:
                raise ValueError(f"nodes[{rank}] must be one 'host:port', not {node!r}")
            entry = PeerEntry(parsed[0].host, parsed[0].port or CONTROL_PORT)
            if entry in entries:
                raise ValueError(f"nodes lists {entry} twice; give each rank a port of its own")
            entries.append(entry)
        return entries


class RingBackend(Backend):
    """A ring of listed nodes, with no discovery. It uses the cluster key, and one TCP port on each node."""

    def __init__(self, engine: Engine, config: DistributedConfig) -> None:
        super().__init__(engine)
        self._rank, self._max_retries = config.rank, config.max_retries

    @classmethod
    async def new(cls, config: DistributedConfig) -> Self:
        """Return once every node is connected. Raises `JoinTimeout`, naming those that are not."""
        entries = config._entries()
        own = entries[config.rank]
        local = own.host == "localhost" or getattr(parse_ip(own.host), "is_loopback", False)
        settings = Settings.resolve(
            {"name": "listed ring", "interface": ("loopback",) if local else ()},
            size=len(entries),
            elastic=False,
            on_quorum_loss="wait",
            timeout=config.connection_timeout_ms / 1000,
        )
        settings = dataclasses.replace(settings, peers=tuple(entry for entry in entries if entry != own))
        assert own.port is not None
        options = NodeOptions(own.port, own.port, mdns=False)
        backend = await started(settings, options, lambda engine: cls(engine, config))
        try:
            await backend.establish_ring()
        except BaseException as error:
            await backend.__aexit__(type(error), error, None)
            raise
        return backend

    def __repr__(self) -> str:
        size = self._engine.node.settings.size
        return f"RingBackend(rank={self._rank}, world_size={size}, is_ring_ready={self.is_ring_ready})"

    def _terms(self) -> Terms:
        node = self._engine.node
        node.thread.post(node.finder.tries.clear)
        return msgspec.structs.replace(node.settings.terms(), rank=self._rank)

    def _check_formation(self) -> None:
        node = self._engine.node
        if len(node.connected()) == len(node.settings.peers):
            return  # Those that cannot be dialled have dialled us.
        for entry in node.settings.peers:
            tries, trouble = node.finder.tries.get(entry, 0), node.finder.unanswered.get(entry)
            if trouble and tries > self._max_retries:
                raise JoinTimeout(
                    f"The node {entry} gave no answer in {tries} tries ({trouble}). "
                    "Start it with the same list of nodes, or raise max_retries."
                )
