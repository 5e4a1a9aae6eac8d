"""Train on the machines you already own."""

from ringlet._errors import Evicted, JoinTimeout, MismatchError, PeerLost, QuorumLost, RingletError

__all__ = ["Evicted", "JoinTimeout", "MismatchError", "PeerLost", "QuorumLost", "RingletError"]
