"""Checks that the members hold the same arrays under the same names, before any are exchanged.

A table maps each name to a text, such as `float32[3, 4]`. Equal tables cost one small all-gather.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from ringlet._arrays.frameworks import adapter_for
from ringlet._dtypes import dtype_name
from ringlet._errors import MismatchError
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._text import listed, printable

Table = dict[str, str]

_SAME_MODEL = "Build the model in the same way on every machine."


def kinds(arrays: Mapping[str, Any]) -> Table:
    """The type and shape of each. Raises TypeError, naming the array, for one that cannot be sent."""
    table = {}
    for name, array in arrays.items():
        adapter = adapter_for(array)
        assert adapter is not None
        try:
            table[name] = f"{dtype_name(adapter.dtype(array))}{list(adapter.shape(array))}"
        except TypeError as error:
            raise TypeError(f"{printable(name)} {error}.") from None
    return table


def match(
    group: Collectives, what: str, table: Table, advice: str = _SAME_MODEL, *, established: bool = False
) -> bool:
    """A collective call. Returns whether all members also list the names in the same order.

    If tables differ, all members of a fixed group raise MismatchError. In an elastic group only those raise
    that differ from the commonest table, among the `established` members if there are any.
    """
    encoded = msgspec.json.encode(table)
    digest = int.from_bytes(hashlib.sha256(encoded).digest()[:8], "little")
    rows = group.all_gather(np.array([digest, len(encoded), established], np.uint64))
    if (rows[:, 0] == rows[0, 0]).all():
        return True
    dispatcher = dispatcher_of(group)
    seniors = {member for member, row in zip(dispatcher.runner(what).members, rows, strict=True) if row[2]}
    padded = group.all_gather(np.frombuffer(encoded.ljust(int(rows[:, 1].max())), np.uint8))
    members = dispatcher.runner(what).members
    tables = {m: msgspec.json.decode(row.data, type=Table) for m, row in zip(members, padded, strict=True)}
    if dispatcher.node.settings.elastic:
        voters = [member for member in members if member in seniors] or members
        votes = Counter(frozenset(tables[member].items()) for member in voters)
        members = (max(voters, key=lambda member: votes[frozenset(tables[member].items())]),)
    for member in members:
        if tables[member] != table:
            difference = _difference(table, tables[member], dispatcher.node.name(member))
            raise MismatchError(f"{what}: {difference}. {advice}")
    return all(list(other) == list(table) for other in tables.values() if other == table)


def _difference(mine: Table, theirs: Table, there: str) -> str:
    sides = (("this machine", mine.keys() - theirs.keys()), (there, theirs.keys() - mine.keys()))
    if missing := [f"only {side} has {listed(sorted(names))}" for side, names in sides if names]:
        return "; ".join(missing)
    first, *others = (name for name in mine if mine[name] != theirs[name])
    also = f" (also different: {listed(others)})" if others else ""
    return (
        f"{printable(first)} is {printable(mine[first])} here and {printable(theirs[first])} on {there}{also}"
    )
