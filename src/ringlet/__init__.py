"""Train on the machines you already own.

with ringlet.join(size=2) as group:  # the same line on every machine
    group.all_reduce(gradients, op="mean")
"""

import importlib
from typing import TYPE_CHECKING

from ringlet._aio.auto_discovery import AutoDiscoveryBackend, AutoDiscoveryConfig
from ringlet._aio.context import DistributedBackend, DistributedContext
from ringlet._aio.events import PeerEvent
from ringlet._aio.ring import DistributedConfig, RingBackend
from ringlet._api import Group, join
from ringlet._collectives.compression import Compression
from ringlet._errors import Evicted, JoinTimeout, MismatchError, PeerLost, QuorumLost, RingletError
from ringlet._group.collectives import ReduceOp
from ringlet._group.future import Future
from ringlet._network.profile import NodeProfile
from ringlet._network.security.identity import NodeIdentity
from ringlet._node.member import Member
from ringlet._state.local import Local
from ringlet._telemetry.stats import Metrics
from ringlet._topology.cluster import ClusterTopology, Link
from ringlet._training.averaging.diloco import DiLoCo
from ringlet._training.data.balancer import Balancer
from ringlet._training.data.sampler import Sampler
from ringlet._training.loop.loop import Step

__all__ = [
    "AutoDiscoveryBackend",
    "AutoDiscoveryConfig",
    "Balancer",
    "ClusterTopology",
    "Compression",
    "DiLoCo",
    "DistributedBackend",
    "DistributedConfig",
    "DistributedContext",
    "Evicted",
    "Future",
    "Group",
    "JoinTimeout",
    "Link",
    "Local",
    "Member",
    "Metrics",
    "MismatchError",
    "NodeIdentity",
    "NodeProfile",
    "PeerEvent",
    "PeerLost",
    "QuorumLost",
    "ReduceOp",
    "RingBackend",
    "RingletError",
    "Sampler",
    "Step",
    "join",
]

# Tracebacks and pickles then name each class as programs do, wherever it is defined.
for _name in __all__:
    globals()[_name].__module__ = __name__

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The adapters import their frameworks, so they are loaded on first use."""
        if name in ("torch", "transformers"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
