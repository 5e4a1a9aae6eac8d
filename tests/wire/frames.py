"""Captures of what collectives put on data links: the real plans and kernels, run in clear."""

import contextlib
import hashlib
import itertools
import math
import re
import socket
import threading
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from ringlet import _collectives as collectives
from ringlet._collectives import plan, ring, signatures
from ringlet._collectives.all_reduce import DOUBLING_LIMIT, EXCHANGE_LIMIT
from ringlet._collectives.calls import describe
from ringlet._collectives.compression import CompressedAllReduce, Compression, top_k
from ringlet._dtypes import BFLOAT16
from ringlet._network.security.records import HEADER, SNUG_PAYLOAD
from ringlet._network.shared_memory import SEGMENT_BYTES
from ringlet._network.transport.stream import RECORD_SIZE
from tests.collectives.harness import Cluster

KIB = 1 << 10


def _relay(source, target, seen):
    with source, target, contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            seen += data
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def _tapped(wire, sent):
    """A socket that takes the place of `wire`. What is written to it is added to `sent` before it goes on."""
    near, far = socket.socketpair()
    near.setblocking(False)
    wire.setblocking(True)
    for ends in (far.dup(), wire.dup(), sent), (wire, far, bytearray()):
        threading.Thread(target=_relay, args=ends, daemon=True).start()
    return near


class _TappedCluster(Cluster):
    def __init__(self, size, machines="", **options):
        self.sent = defaultdict(bytearray)
        # A ring that is not in rank order, so that a mix-up of the two shows.
        super().__init__(size, order=[0, *range(size - 1, 0, -1)], encrypt=False, **options)
        for comm, machine in zip(self.comms, machines, strict=False):
            comm.machine = machine

    def session(self, rank, peer):
        session = super().session(rank, peer)
        session.sock = _tapped(session.sock, self.sent[rank, peer])
        return session


def values(seed, shape, dtype=np.float32):
    """Not from a random generator, whose stream may differ between NumPy's versions."""
    counts = np.arange(math.prod(np.atleast_1d(shape)), dtype=np.int64)
    return (((counts + seed) ** 2 * 7919 % 2039 - 1019) / 64).astype(dtype).reshape(shape)


def traffic(size, *calls, exact=True, **options):
    """The lengths of the records that rank 0 sends, and a digest of all links and of the results.

    Where kernels may round differently, pass `exact=False`: a few rough values then stand for the payloads.
    """
    digest = hashlib.sha256()
    with _TappedCluster(size, **options) as cluster:
        for call in calls:
            operations = [call(rank) for rank in range(size)]
            for operation in operations:
                operation.begin(cluster.members)
            results = cluster.execute(operations)
            # A member that is behind fetches these bytes.
            digest.update(results[0] if exact else _roughly(results[0]))
            for operation, result in zip(operations, results, strict=True):
                operation.deliver(result, cluster.members)
    shown = []
    for (rank, peer), sent in sorted(cluster.sent.items()):
        lengths = []
        for length, number, signature, payload in _records(sent):
            # The flags are left out: they depend on which records had arrived by then.
            digest.update(
                HEADER.pack(length, rank << 8 | peer, number, signature) + (payload if exact else b"")
            )
            lengths.append(length)
        if rank == 0 and lengths:
            runs = (f"{len(list(run))}x{length}" for length, run in itertools.groupby(lengths))
            shown.append(f"to {peer}: {' '.join(runs)}")
    return f"{digest.hexdigest()[:16]}; {'; '.join(shown)}"


def _roughly(result):
    floats = np.frombuffer(result, np.float32, len(result) // 4)
    return " ".join(f"{value:.2g}" for value in floats[:2000:250]).encode()


def _records(sent):
    start = 0
    while start < len(sent):
        length, _, number, signature = HEADER.unpack_from(sent, start)
        start += HEADER.size + length
        yield length, number, signature, sent[start - length : start]


def _sum(nbytes, op="sum", dtype=np.float32, weighted=False):
    def call(rank):
        x = [values(rank, nbytes // np.dtype(dtype).itemsize, dtype)]
        return collectives.AllReduce(x, x, ("",), op, rank + 1.0 if weighted else None)

    return call


def _tree(rank):
    leaves = [values(rank, 5, np.int16), values(rank, (300, 250)), values(rank, 77, np.float64)]
    return leaves, leaves, ("['a']", "['b']", "['c']")


def _all_reduces():
    # Each limit between two schedules is approached from both sides.
    for size, nbytes in [
        *((2, n) for n in (0, 8, 1024 * KIB, 1024 * KIB + 4)),
        *((3, n) for n in (8, 32 * KIB, 32 * KIB + 4, 384 * KIB - 12, 384 * KIB, 6204 * KIB + 4)),
        *((size, n) for size in (4, 7) for n in (8, 100 * KIB)),
    ]:
        yield f"all_reduce of {nbytes} bytes by {size}", traffic(size, _sum(nbytes))
    for nbytes in (512 * KIB - 4, 512 * KIB):
        cabled = traffic(3, _sum(nbytes), interface=lambda rank: f"eth{rank}")
        yield f"all_reduce of {nbytes} bytes on two cables", cabled
    yield "all_reduce by five on two machines", traffic(5, _sum(4200 * KIB), machines="ababa")
    # Its payloads are random secrets.
    yield "all_reduce on one machine", traffic(3, _sum(2100 * KIB), machines="aaa", exact=False)
    for nbytes in (64, 64 * KIB):
        for dtype in ("float16", "float32"):
            yield f"mean of {nbytes} bytes of {dtype}", traffic(3, _sum(nbytes, "mean", dtype))
        yield f"weighted mean of {nbytes} bytes", traffic(3, _sum(nbytes, "mean", weighted=True))
    yield "all_reduce of a tree", traffic(3, lambda rank: collectives.AllReduce(*_tree(rank), "sum"))


def _other_collectives():
    def one(rank):
        return [values(rank, (3, 70_000))]

    def uneven(rank):
        blocks = [np.full(rank + 2 * peer, rank, np.uint8) for peer in range(3)]
        return collectives.AllToAllBytes(blocks, [np.empty(peer + 2 * rank, np.uint8) for peer in range(3)])

    calls = {
        "barrier": lambda rank: collectives.Barrier(),
        "broadcast": lambda rank: collectives.Broadcast(*_tree(rank), 0),
        "all_gather": lambda rank: collectives.AllGather(one(rank), ("",)),
        "reduce_scatter": lambda rank: collectives.ReduceScatter(one(rank), ("",), "sum", 3),
        "reduce": lambda rank: collectives.Reduce(*one(rank), None, "sum", 1, 3),
        "all_to_all": lambda rank: collectives.AllToAll(one(rank), ("",), 3),
        "uneven all_to_all": uneven,
    }
    for name, call in calls.items():
        yield name, traffic(3, call)
    for nbytes in (1024 * KIB - 4, 1024 * KIB):
        arrays = [[values(rank, nbytes // 4)] for rank in range(3)]
        calls = [collectives.Broadcast(x, x, ("",), 0) for x in arrays]
        yield f"broadcast of {nbytes} bytes", traffic(3, calls.__getitem__)


def _compressed():
    # Members need not agree on PowerSGD's first guess, so it is no part of the protocol.
    guesses = SimpleNamespace(standard_normal=lambda count, dtype: values(1, count, dtype))
    for method in signatures.METHODS:
        held = [Compression(method) for _ in range(3)]

        def call(rank, held=held):
            return CompressedAllReduce(held[rank], *_tree(rank), "sum")

        with mock.patch.object(np.random, "default_rng", lambda seed: guesses):
            yield f"{method}, twice", traffic(3, call, call, exact=method != "powersgd")


def _signatures():
    for table in ("CALLS", "ARGUMENTS", "REDUCTIONS", "METHODS", "TYPES"):
        for name, code in getattr(signatures, table).items():
            yield f"signatures.{table}.{name}", f"code {code}"
    specs = (((2, 3), BFLOAT16), ((), np.dtype(">i4")))
    yield "signature of send", f"{describe('arrays', ('.é', '[0]'), specs).signature:016x}"


def _stripe():
    """It is only in C, which a wheel leaves out."""
    source = (Path(__file__).parents[2] / "src/ringlet/_native/collectives/link.h").read_text()
    return int(re.search(r"STRIPE = (\d+) << 10", source)[1]) * KIB


def capture():
    sizes = {
        "segment": plan.SEGMENT,
        "window": plan.WINDOW,
        "alignment": plan.ALIGNMENT,
        "smallest ring segment": ring.SMALLEST_SEGMENT,
        "doubling limit": DOUBLING_LIMIT,
        "exchange limit": EXCHANGE_LIMIT,
        "ring settled from": ring.SETTLE_FROM,
        "top-k segment": top_k.SEGMENT,
        "stream record": RECORD_SIZE,
        "message record": SNUG_PAYLOAD,
        "shared segment": SEGMENT_BYTES,
        "stripe": _stripe(),
    }
    yield from ((f"size: {name}", str(size)) for name, size in sizes.items())
    for part in (_signatures, _all_reduces, _other_collectives, _compressed):
        yield from part()
