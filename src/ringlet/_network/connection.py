"""An authenticated connection, as the handshake leaves it."""

import socket
from dataclasses import dataclass


@dataclass(frozen=True)
class Connection:
    """A non-blocking socket on which the next byte, in each direction, starts record 0."""

    sock: socket.socket
    send_secret: bytes
    receive_secret: bytes
