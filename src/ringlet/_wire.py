"""What all layers share of the wire format. docs/internals/wire.md describes it, and tests/wire pins it."""

from enum import IntEnum, unique
from typing import Annotated

from msgspec import Meta, Struct

# Bounded, so that adding to a peer's number gives one that can be sent.
Count = Annotated[int, Meta(ge=0, le=1 << 62)]


class Packed(Struct, frozen=True, array_like=True):
    """Travels as an array of its fields, so no name of a class or field is on the wire.

    Where a receiver must tell several kinds apart, each has a number as its `tag`, which goes first.
    """


@unique
class ConnectionKind(IntEnum):
    """What a connection is for, as the end that dials says in its hello."""

    CONTROL = 1
    DIAL_BACK = 2
    RING = 3
    RESULT = 4
    POINT_TO_POINT = 5
    STATE = 6
    SPEED = 7
    QUERY = 8
    TORCH_STORE = 9
