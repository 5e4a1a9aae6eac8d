"""What linked nodes tell each other about where nodes are."""

import msgspec
from msgspec import Struct

from ringlet._network.card import Interfaces
from ringlet._network.peer import Contact


class Known(Struct, tag=True):
    contacts: list[Contact]


class Introduce(Struct, tag=True):
    """I cannot dial this node: pass it my contact, so that it can try."""

    target: str


class Moved(Struct, tag=True):
    contact: Contact
    interfaces: Interfaces


class Goodbye(Struct, tag=True):
    pass


decode = msgspec.msgpack.Decoder(Known | Introduce | Moved | Goodbye).decode
