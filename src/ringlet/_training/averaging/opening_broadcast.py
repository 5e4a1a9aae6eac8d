"""A broadcast for the start of training, when the members already hold most of what the root has."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ringlet._arrays import flatten
from ringlet._arrays.frameworks import adapter_for
from ringlet._group.collectives import Collectives
from ringlet._training.averaging.matching import kinds, match

# A collective keeps a buffer as large as its input, so a whole model goes in several.
BATCH_BYTES = 64 << 20


def broadcast_differences(group: Collectives, what: str, arrays: Mapping[str, Any], root: int = 0) -> None:
    """Give every member of a fixed group the root's `arrays`, which are NumPy's or torch's, in place.

    An array travels only if its digest differs somewhere, and arrays that are equal at the root travel once.
    Raises MismatchError on all members, starting with `what`, if names, types or shapes differ.
    """
    table = kinds(arrays)
    if group.size == 1:
        return
    match(group, what, table)
    names = sorted(table)
    distinct = {id(arrays[name]): name for name in names}
    known = {key: digest(arrays[name], table[name]) for key, name in distinct.items()}
    own = np.frombuffer(b"".join(known[id(arrays[name])] for name in names), np.uint8)
    digests = group.all_gather(own.reshape(len(names), 16))
    alike: dict[bytes, list[str]] = {}
    for index in np.flatnonzero((digests != digests[root]).any(axis=(0, 2))):
        alike.setdefault(digests[root, index].tobytes(), []).append(names[index])

    for batch in batches({first: arrays[first] for first, *_ in alike.values()}):
        group.broadcast(batch, root)
    for first, *others in alike.values():
        for name in others:
            _copy(arrays[first], arrays[name])


def batches(arrays: Mapping[str, Any]) -> list[dict[str, Any]]:
    made: list[dict[str, Any]] = []
    room = -1
    for name, array in arrays.items():
        if array.nbytes > room:
            made.append({})
            room = BATCH_BYTES
        made[-1][name] = array
        room -= array.nbytes
    return made


def digest(array: Any, kind: str) -> bytes:
    tree = flatten(array, write=False)
    try:
        hashed = hashlib.sha256(kind.encode())
        hashed.update(np.ascontiguousarray(tree.sources[0]).reshape(-1).view(np.uint8).data)
        return hashed.digest()[:16]
    finally:
        tree.release()


def _copy(source: Any, target: Any) -> None:
    reader, writer = adapter_for(source), adapter_for(target)
    assert reader is not None and writer is not None
    if source is not target:
        writer.assign(target, reader.read(source))
