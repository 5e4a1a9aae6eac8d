"""An authenticated connection, as the handshake leaves it."""

import socket
from dataclasses import dataclass

from ringlet._network.records import Cipher


@dataclass(frozen=True)
class Connection:
    """A non-blocking socket on which the next byte, in each direction, starts record 0."""

    sock: socket.socket
    send_secret: bytes
    receive_secret: bytes
    # Whether both ends asked for OCB rather than GCM.
    ocb: bool = False

    def ciphers(self) -> tuple[Cipher, Cipher]:
        """The sealer and the opener. Only one pair may ever be used, or nonces would repeat."""
        return Cipher(self.send_secret, self.ocb), Cipher(self.receive_secret, self.ocb)
