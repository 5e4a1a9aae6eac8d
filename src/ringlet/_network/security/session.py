"""An authenticated connection, as the handshake leaves it."""

import hashlib
import mmap
import socket
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ringlet._network.security import records
from ringlet._network.security.aead import AEGIS, SodiumAead


class Segment(NamedTuple):
    """Memory that both ends have mapped, and which half of it this end writes."""

    memory: mmap.mmap
    side: int


@dataclass(eq=False)
class Session:
    """A non-blocking socket on which the next byte, in each direction, starts record 0."""

    sock: socket.socket
    send_secret: bytes = field(repr=False)
    receive_secret: bytes = field(repr=False)
    aead: SodiumAead = AEGIS
    _taken: bool = field(default=False, init=False, repr=False)
    # For the C code alone. Records go through `shared` if there is one, or else are striped over `sock`
    # and the sockets of `further` paths.
    shared: Segment | None = field(default=None, init=False, repr=False)
    further: tuple[socket.socket, ...] = field(default=(), init=False, repr=False)

    def digest(self, purpose: bytes) -> bytes:
        """The same at both ends, and known to nobody else."""
        return hashlib.sha256(purpose + b"".join(sorted([self.send_secret, self.receive_secret]))).digest()

    def take_secrets(self) -> tuple[bytes, bytes]:
        """For sending and for receiving. Raises `RuntimeError` the second time, as nonces would repeat."""
        if self._taken:
            raise RuntimeError("a connection's secrets may be used only once")
        self._taken = True
        return self.send_secret, self.receive_secret

    def for_c(self) -> tuple[object, ...]:
        """What C opens a link with. It takes the secrets, and the session must outlive the link."""
        aead, sockets = self.aead, tuple(sock.fileno() for sock in (self.sock, *self.further))
        keys = [partial(records.record_key, aead, secret) for secret in self.take_secrets()]
        return sockets, (*aead.addresses, aead.tag_size, records.RECORDS_PER_KEY), *keys, *(self.shared or ())

    def ciphers(self) -> tuple[records.Cipher, records.Cipher]:
        """The sealer and the opener. They take the secrets."""
        send, receive = self.take_secrets()
        return records.Cipher(self.aead, send), records.Cipher(self.aead, receive)
