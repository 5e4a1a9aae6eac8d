"""The handshake that carries a cluster key to a machine whose user has typed the right code.

    fetcher -> offerer   "ringpair", version
    offerer -> fetcher   "ringpair", version, the offer's random id
    fetcher -> offerer   SPAKE2 message             (an attempt starts here, for both)
    offerer -> fetcher   SPAKE2 message, an empty record
    fetcher -> offerer   a record with its host name
    offerer -> fetcher   a record with the cluster key and its host name

The records are sealed with secrets derived from SPAKE2's result, so the first in each direction proves
that its sender knows the code. Someone without it learns only whether one guess was right, for each attempt.
"""

import asyncio
import re
import socket
import unicodedata

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from spake2 import SPAKE2_A, SPAKE2_B

from ringlet._network.security.aead import GCM
from ringlet._network.security.records import HEADER, SECRET_SIZE, BadRecord, Cipher, payload_length
from ringlet._network.sockets import receive_exactly
from ringlet._text import printable

SERVICE = "_ringlet-pair._tcp.local."
MAGIC = b"ringpair"
VERSION = 1
OFFER_ID_SIZE = 16
SPAKE2_SIZE = 33
CODE_DIGITS = 8
MAX_ATTEMPTS = 3
EXCHANGE_TIMEOUT = 10.0
_MAX_RECORD = 512


class WrongCode(ConnectionError):
    """The other side did not prove that it has the same code."""


def parse_code(text: str) -> str:
    """The digits of a typed code. Raises `ValueError`, before an attempt is spent on a slip."""
    code = re.sub("[\\s.'\"\u2010-\u2015\u2212-]", "", unicodedata.normalize("NFKC", text[:100]))
    if not re.fullmatch(f"[0-9]{{{CODE_DIGITS}}}", code):
        raise ValueError(
            f"a pairing code has {CODE_DIGITS} digits, such as 1234-5678. "
            "`ringlet pair`, with no code, shows one on the machine that has the key."
        )
    return code


def host_name() -> bytes:
    return socket.gethostname().encode(errors="replace")[:255]


def shown_name(name: bytes) -> str:
    return printable(name.decode(errors="replace"), 64)


async def send(sock: socket.socket, data: bytes | bytearray) -> None:
    await asyncio.get_running_loop().sock_sendall(sock, data)


async def receive_version(sock: socket.socket) -> int:
    if await receive_exactly(sock, len(MAGIC)) != MAGIC:
        raise ConnectionError("the peer is not pairing")
    return (await receive_exactly(sock, 1))[0]


class Attempt:
    """One side of one attempt. `message` goes to the peer, whose own is given to `agree`."""

    def __init__(self, sock: socket.socket, code: str, offer_id: bytes, *, offering: bool) -> None:
        self._sock, self._offering = sock, offering
        side = SPAKE2_A if offering else SPAKE2_B
        self._spake2 = side(code.encode(), idA=MAGIC + bytes([VERSION]) + offer_id, idB=b"fetcher")
        self.message: bytes = self._spake2.start()

    def agree(self, peer_message: bytes) -> None:
        try:
            shared = self._spake2.finish(peer_message)
        except Exception as error:  # spake2 has no base class for its refusals
            raise WrongCode("the peer's SPAKE2 message is not valid") from error
        both = HKDF(hashes.SHA256(), 2 * SECRET_SIZE, None, b"ringlet pairing").derive(shared)
        offerer, fetcher = Cipher(GCM, both[:SECRET_SIZE]), Cipher(GCM, both[SECRET_SIZE:])
        self._sealing, self._opening = (offerer, fetcher) if self._offering else (fetcher, offerer)

    async def send(self, payload: bytes) -> None:
        await send(self._sock, self._sealing.seal(payload))

    async def receive(self) -> bytes:
        header = await receive_exactly(self._sock, HEADER.size)
        payload = bytearray(payload_length(header, _MAX_RECORD))
        sealed = await receive_exactly(self._sock, len(payload) + GCM.tag_size)
        try:
            self._opening.open_into(header, sealed, memoryview(payload))
        except BadRecord:
            raise WrongCode("the codes differ") from None
        return bytes(payload)
