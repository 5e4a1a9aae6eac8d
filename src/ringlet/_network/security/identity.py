"""The key pair that names a machine."""

import os
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ringlet._errors import RingletError
from ringlet._log import log
from ringlet._network.security.home import UnusableHome, home, read_or_create
from ringlet._text import shown

SEED_SIZE = 32
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
# libp2p's identity multihash of a protobuf that holds an Ed25519 key.
_PEER_ID_PREFIX = bytes.fromhex("002408011220")


def peer_id_of(public_key: bytes) -> str:
    number = int.from_bytes(_PEER_ID_PREFIX + public_key, "big")
    digits = []
    while number:
        number, digit = divmod(number, 58)
        digits.append(_BASE58[digit])
    return "1" + "".join(reversed(digits))  # "1" stands for the prefix's leading zero byte


class NodeIdentity:
    """An Ed25519 key pair. It names a machine; the cluster key decides whether that machine is trusted."""

    def __init__(self, seed: bytes) -> None:
        self._private_key = Ed25519PrivateKey.from_private_bytes(seed)
        self._public_key = self._private_key.public_key().public_bytes_raw()
        self._peer_id = peer_id_of(self._public_key)

    @classmethod
    def load_or_generate(cls) -> Self:
        """This machine's identity, kept in `~/.ringlet/node_keypair` and made on first use.

        Raises `RingletError` if that file is damaged or cannot be read or made. It is never overwritten.
        """
        path = home() / "node_keypair"
        seed = read_or_create(path, os.urandom(SEED_SIZE))
        if len(seed) != SEED_SIZE:
            raise RingletError(
                f"{shown(path)} is damaged: it must hold exactly {SEED_SIZE} bytes. Restore it, or delete it "
                "to give this machine a new peer id (it stays paired)."
            )
        return cls(seed)

    @classmethod
    def ephemeral(cls) -> Self:
        """A new identity that is stored nowhere."""
        return cls(os.urandom(SEED_SIZE))

    @property
    def peer_id(self) -> str:
        """The public key in libp2p's text form, `12D3KooW...`."""
        return self._peer_id

    @property
    def public_key(self) -> bytes:
        """The 32 bytes of the Ed25519 public key."""
        return self._public_key

    def __repr__(self) -> str:
        return f"NodeIdentity({self._peer_id})"


def own_identity() -> NodeIdentity:
    """The stored identity, or a new one where none can be stored. Trust rests on the cluster key alone."""
    try:
        return NodeIdentity.load_or_generate()
    except UnusableHome as error:
        log.info("this process has a peer id of its own: %s", error)
        return NodeIdentity.ephemeral()
