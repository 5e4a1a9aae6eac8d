"""Small values that every member shows to all the others."""

from typing import Any, TypeVar

import msgspec

from ringlet._api import Group, peers_of
from ringlet._errors import MismatchError
from ringlet._text import printable

T = TypeVar("T")


def gather(group: Group, occasion: str, value: T, kind: Any) -> dict[str, T]:
    """The value of each member that is still there, by its id and in rank order."""
    payloads = peers_of(group).all_gather(msgspec.msgpack.encode((occasion, value), enc_hook=_plain))
    values = {}
    for member, payload in payloads.items():
        theirs, raw = msgspec.msgpack.decode(payload, type=tuple[str, msgspec.Raw])
        if theirs != occasion:
            raise MismatchError(
                f"The Trainer of {name_of(group, member)} is at {printable(theirs)}, and this one is at "
                f"{occasion}. Give every machine the same trainer class and evaluation sets."
            )
        values[member] = msgspec.msgpack.decode(raw, type=kind)
    return values


def own_id(group: Group) -> str:
    return group.members[group.rank].id


def name_of(group: Group, member: str) -> str:
    return printable(next(each.name for each in group.members if each.id == member))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
