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
from ringlet._state.compatibility import compare
from ringlet._text import printable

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
            difference = compare(table, tables[member], there=dispatcher.node.name(member), at="on")
            raise MismatchError(f"{what}: {difference}. {advice}")
    return all(list(other) == list(table) for other in tables.values() if other == table)
