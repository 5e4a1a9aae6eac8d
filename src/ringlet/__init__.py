"""Train on the machines you already own."""

from ringlet._errors import Evicted, JoinTimeout, MismatchError, PeerLost, QuorumLost, RingletError
from ringlet._training.sampler import Sampler

__all__ = ["Evicted", "JoinTimeout", "MismatchError", "PeerLost", "QuorumLost", "RingletError", "Sampler"]
