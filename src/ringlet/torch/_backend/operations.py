"""torch's collectives in terms of ringlet's operations, on host arrays.

torch's buffers are flat: the ranks' tensors must agree in size, but not in shape.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ringlet import _collectives
from ringlet._collectives import Operation
from ringlet._collectives.leaves import scatter
from ringlet._dtypes import Array

Run = Callable[[Operation], Any]
Arrays = list[Array]

_NOTHING = np.empty(0, np.uint8)


def all_reduce(run: Run, sources: Arrays, targets: Arrays, op: str) -> None:
    flat = _flat(targets)
    run(_collectives.AllReduce(flat if sources is targets else _flat(sources), flat, _layout(flat), op))
    _write_back(targets, flat)


def reduce(run: Run, sources: Arrays, targets: Arrays, op: str, root: int, size: int) -> None:
    """Only the root has a target."""
    run(_collectives.Reduce(sources[0].reshape(-1), targets[0] if targets else None, op, root, size))


def reduce_scatter_uneven(run: Run, sources: Arrays, targets: Arrays, op: str, rank: int) -> None:
    reduced = [np.empty(sources[rank].shape, sources[rank].dtype)]
    for root, source in enumerate(sources):
        reduce(run, [source], reduced if root == rank else [], op, root, len(sources))
    _fill(targets, reduced)


def broadcast(run: Run, sources: Arrays, targets: Arrays, root: int) -> None:
    flat = _flat(targets)
    run(_collectives.Broadcast(flat, flat, _layout(flat), root))
    _write_back(targets, flat)


def barrier(run: Run, sources: Arrays, targets: Arrays) -> None:
    run(_collectives.Barrier())


def all_gather(run: Run, sources: Arrays, targets: Arrays) -> None:
    run(_collectives.AllGather(_flat(sources), _layout(sources), into=targets))


def all_gather_each(run: Run, sources: Arrays, targets: Arrays) -> None:
    """Each target takes every rank's source of the same index."""
    stacks = run(_collectives.AllGather(_flat(sources), _layout(sources)))
    _fill(targets, stacks)


def reduce_scatter(run: Run, sources: Arrays, targets: Arrays, op: str, size: int) -> None:
    flat = _flat(sources)
    _fill(targets, run(_collectives.ReduceScatter(flat, _layout(flat), op, size)))


def reduce_scatter_list(run: Run, sources: Arrays, targets: Arrays, op: str) -> None:
    """There is one source for each rank, and all have one size."""
    whole = np.concatenate(_flat(sources))
    reduce_scatter(run, [whole], targets, op, len(sources))


def trade(
    run: Run, sources: Arrays, targets: Arrays, size: int, to: Sequence[int], origins: Sequence[int]
) -> None:
    """Send each source to its rank in `to`, and fill each target from its rank in `origins`."""
    blocks, places = [_NOTHING] * size, [_NOTHING] * size
    for rank, source in zip(to, sources, strict=True):
        blocks[rank] = _bytes(source)
    for rank, target in zip(origins, targets, strict=True):
        places[rank] = target
    run(_collectives.AllToAllBytes(blocks, places))


def trade_rows(run: Run, sources: Arrays, targets: Arrays, sent: list[int], received: list[int]) -> None:
    """Cut the one source and the one target into these numbers of rows, a part for each rank."""
    (source,), (target,) = sources, targets
    row = source.nbytes // (len(source) or 1)
    run(_collectives.AllToAllBytes(_cut(_bytes(source), [row * n for n in sent]), _cut(target, received)))


def gather_ragged(run: Run, array: Array) -> Arrays:
    """Every rank's array, where they differ in the length of the first axis."""
    (lengths,) = run(_collectives.AllGather([np.array(len(array), np.int64)], ("",)))
    padded = np.zeros((lengths.max(), *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    (stack,) = run(_collectives.AllGather([padded], ("",)))
    return [rows[:length] for rows, length in zip(stack, lengths, strict=True)]


def _flat(arrays: Arrays) -> Arrays:
    """Views with one axis. An array that has no such view is copied."""
    if len(arrays) == 1 and arrays[0].ndim == 1:
        return arrays
    return [array.reshape(-1) for array in arrays]


def _write_back(arrays: Arrays, flat: Arrays) -> None:
    if flat is not arrays:
        for array, values in zip(arrays, flat, strict=True):
            if not (array.flags.c_contiguous or np.may_share_memory(array, values)):
                array[...] = values.reshape(array.shape)


def _layout(arrays: Arrays) -> tuple[str, ...]:
    return ("",) if len(arrays) == 1 else tuple(f"[{index}]" for index in range(len(arrays)))


def _cut(array: Array, rows: list[int]) -> Arrays:
    return [array[start:stop] for start, stop in pairwise(accumulate(rows, initial=0))]


def _bytes(array: Array) -> Array:
    return array.ravel().view(np.uint8)


def _fill(targets: Arrays, results: Arrays) -> None:
    for target, result in zip(targets, results, strict=True):
        scatter(_bytes(result).data, [target])
