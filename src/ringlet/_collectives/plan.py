"""Plans: what one member sends, receives and computes, as plain data.

A plan has two lanes. Each runs its instructions in order, and each instruction says how many of the other
lane's must have finished first. Sends are on the outbound lane and receives on the inbound one, so a full
socket never stops a member from reading. `executor.h` has the same layout.

A schedule is written as one sequence of steps, which a `Builder` deals into the lanes.
An instruction waits only for earlier ones that touch its bytes. So a plan cannot deadlock, even over sockets
that buffer nothing, if all members write their steps in one order and, within a step, the receive does not
overwrite what the send reads.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ringlet import _kernels
from ringlet._network.security.records import MAX_PAYLOAD, SNUG_PAYLOAD

# An operand is a buffer's base plus an offset in bytes, so `STAGING + 64` is one.
Operand = int
BUFFER_SHIFT = 48
OFFSET_MASK = (1 << BUFFER_SHIFT) - 1
NOTHING = 0
INPUT = 1 << BUFFER_SHIFT  # the caller's arrays, end to end in C order; read-only
RESULT = 2 << BUFFER_SHIFT  # holds the previous result until every member is known to have entered
STAGING = 3 << BUFFER_SHIFT

OUTBOUND, INBOUND = 0, 1
SEND, RECEIVE, KERNEL, COPY = range(4)

# The most that a kernel may read from INPUT at once: the size of a lane's bounce buffer.
MAX_GATHER = 4 << 20

INSTRUCTION = struct.Struct("=9q")
COEFFICIENTS = struct.Struct("=4d")

# The counters that an executor keeps for any thread to read.
AWAITED = 0  # the rank whose bytes are awaited, or -1
WAITED = 1  # nanoseconds spent before the first record of operations began to arrive
TRAFFIC = 2  # then, for each rank, the bytes written to its link and the bytes read from it

CHECK_INTERVAL = 0.05
SEGMENT = SNUG_PAYLOAD  # small enough to stay in cache from decryption through arithmetic to encryption
WINDOW = 11
ALIGNMENT = 64


def extra(index: int) -> Operand:
    """The base of a contiguous buffer that the operation hands to `Communicator.run`."""
    return (4 + index) << BUFFER_SHIFT


class Instruction(NamedTuple):
    action: int
    after: int  # instructions of the other lane that must have finished
    target: int  # a peer's rank, or a kernel's code
    amount: int  # elements for a kernel, otherwise bytes
    out: Operand  # written by RECEIVE, KERNEL and COPY
    a: Operand  # read by SEND, KERNEL and COPY
    b: Operand
    aux: Operand
    row: int  # of the table of coefficients


class Merge(NamedTuple):
    """The joining of two partial results. Each is named by the ranks in it, one bit for each."""

    first: int
    second: int

    def fractions(self, weights: Sequence[float]) -> tuple[float, ...]:
        """The coefficients with which `blend` turns the two sides' means into their joint mean."""
        first, second = (sum(w for rank, w in enumerate(weights) if side >> rank & 1) for side in self)
        total = first + second or 1.0
        return first / total, second / total, 1.0


Row = tuple[float, ...] | Merge


def table(rows: Sequence[Row], weights: Sequence[float]) -> bytes:
    """Pack rows of coefficients, given each rank's weight."""
    values = (row.fractions(weights) if isinstance(row, Merge) else row for row in rows)
    return b"".join(COEFFICIENTS.pack(*row, *[0.0] * (4 - len(row))) for row in values)


@dataclass(frozen=True, slots=True)
class Plan:
    outbound: bytes
    inbound: bytes
    rows: tuple[Row, ...]
    coefficients: bytes  # `rows`, packed for equal weights
    peers: frozenset[int]
    result_bytes: int
    staging_bytes: int

    def lane(self, lane: int) -> Iterator[Instruction]:
        return map(Instruction._make, INSTRUCTION.iter_unpack(self.inbound if lane else self.outbound))


def new_counters(size: int) -> "array[int]":
    return array("q", [-1, 0] + [0, 0] * size)


@dataclass(frozen=True)
class Place:
    """Where a member stands in an epoch. All members agree on everything but `rank`."""

    rank: int
    order: tuple[int, ...]  # ranks in ring order
    segment: int = SEGMENT  # most bytes in a record; a multiple of ALIGNMENT
    window: int = WINDOW  # segments that a member sends before it needs an answer to the first
    both_ways: bool | None = None  # every other stripe goes round backwards; None until that is settled
    machines: tuple[tuple[int, ...], ...] = ()  # their ranks, if there are several and some have several

    @property
    def size(self) -> int:
        return len(self.order)

    @property
    def position(self) -> int:
        return self.order.index(self.rank)

    def neighbour(self, distance: int) -> int:
        """The rank that is `distance` places further round the ring."""
        return self.order[(self.position + distance) % self.size]


def segments(length: int, step: int) -> list[tuple[int, int]]:
    """Cut `length` into ranges of at most `step`. Nothing gives one empty range, which still has a header."""
    return [(start, min(start + step, length)) for start in range(0, length or 1, step)]


class _Hazards:
    """For each range of bytes, how far each lane was when it last wrote there and when it last read there."""

    def __init__(self) -> None:
        self._starts = [0]
        self._uses = [[0, 0, 0, 0]]  # each lane's last write, then each lane's last read or write

    def _split(self, at: int) -> int:
        index = bisect_left(self._starts, at)
        if index == len(self._starts) or self._starts[index] != at:
            self._starts.insert(index, at)
            self._uses.insert(index, self._uses[index - 1].copy())
        return index

    def touch(self, lane: int, count: int, start: Operand, nbytes: int, writes: bool) -> int:
        """Record a use by the `count`th instruction of `lane`, and say how far the other lane must be."""
        after = 0
        for uses in self._uses[self._split(start) : self._split(start + nbytes)]:
            after = max(after, uses[3 - lane] if writes else uses[1 - lane])
            uses[2 + lane] = count
            if writes:
                uses[lane] = count
        return after


class Builder:
    def __init__(self, place: Place) -> None:
        self.place = place
        self._lanes = (bytearray(), bytearray())
        self._hazards = _Hazards()
        self._rows: dict[tuple[type, Row], int] = {(tuple, ()): 0}
        self._peers: set[int] = set()
        self._result_bytes = 0
        self._staging_bytes = 0

    def slot(self, nbytes: int) -> Operand:
        """A part of STAGING that nothing else in this plan uses."""
        start = self._staging_bytes
        self._staging_bytes += -(-nbytes // ALIGNMENT) * ALIGNMENT
        return STAGING + start

    def mark(self) -> int:
        """For the `after` of a send that must vouch for all received so far, even if it reads none of it."""
        return len(self._lanes[INBOUND]) // INSTRUCTION.size

    def send(self, peer: int, source: Operand, nbytes: int, after: int = 0) -> None:
        self._transfer(peer, nbytes)
        self._add(OUTBOUND, SEND, peer, nbytes, (NOTHING, source, NOTHING, NOTHING), (0, nbytes, 0, 0), after)

    def receive(self, peer: int, out: Operand, nbytes: int) -> None:
        """`out` is written before the record is checked, so it must not be RESULT until there is proof."""
        self._transfer(peer, nbytes)
        self._add(INBOUND, RECEIVE, peer, nbytes, (out, NOTHING, NOTHING, NOTHING), (nbytes, 0, 0, 0))

    def copy(self, lane: int, out: Operand, source: Operand, nbytes: int) -> None:
        for start, stop in segments(nbytes, MAX_GATHER) if nbytes else ():
            operands = (out + start, source + start, NOTHING, NOTHING)
            self._add(lane, COPY, 0, stop - start, operands, (stop - start, stop - start, 0, 0))

    def kernel(
        self,
        lane: int,
        code: int,
        count: int,
        out: Operand,
        a: Operand,
        b: Operand = NOTHING,
        aux: Operand = NOTHING,
        coefficients: Row = (),
    ) -> None:
        """At most one of `a` and `b` is in INPUT. A `Merge` stands for its fractions of the weights."""
        if not count:
            return
        sizes = _kernels.operand_bytes(code, count)
        gathered = [n for operand, n in ((a, sizes[1]), (b, sizes[2])) if INPUT <= operand < RESULT]
        if len(gathered) > 1 or sum(gathered) > MAX_GATHER:
            raise ValueError(f"a kernel may read one range of the input, of at most {MAX_GATHER} bytes")
        row = self._rows.setdefault((type(coefficients), coefficients), len(self._rows))
        self._add(lane, KERNEL, code, count, (out, a, b, aux), sizes, row=row)

    def finish(self) -> Plan:
        rows = tuple(row for _, row in self._rows)
        return Plan(
            bytes(self._lanes[OUTBOUND]),
            bytes(self._lanes[INBOUND]),
            rows,
            table(rows, [1.0] * self.place.size),
            frozenset(self._peers),
            self._result_bytes,
            self._staging_bytes,
        )

    def _transfer(self, peer: int, nbytes: int) -> None:
        if nbytes > MAX_PAYLOAD:
            raise ValueError(f"a record of {nbytes} bytes is over the limit of {MAX_PAYLOAD}")
        self._peers.add(peer)

    def _add(
        self,
        lane: int,
        action: int,
        target: int,
        amount: int,
        operands: Sequence[Operand],
        sizes: Sequence[int],
        after: int = 0,
        row: int = 0,
    ) -> None:
        count = len(self._lanes[lane]) // INSTRUCTION.size + 1
        for operand, nbytes, writes in zip(operands, sizes, (True, False, False, True), strict=True):
            if nbytes and operand >= RESULT:
                after = max(after, self._hazards.touch(lane, count, operand, nbytes, writes))
                if operand < STAGING:
                    self._result_bytes = max(self._result_bytes, operand - RESULT + nbytes)
        self._lanes[lane].extend(INSTRUCTION.pack(action, after, target, amount, *operands, row))
