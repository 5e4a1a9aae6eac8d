"""Runs plans in Python: the oracle for the C executor, and the fallback where that cannot be used."""

import select
import socket
import time
from array import array
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from ringlet import _kernels
from ringlet._collectives.errors import LinkBroken, SignatureDiffers
from ringlet._collectives.leaves import Concatenation
from ringlet._collectives.plan import (
    AWAITED,
    BUFFER_SHIFT,
    CHECK_INTERVAL,
    COEFFICIENTS,
    COPY,
    INBOUND,
    OFFSET_MASK,
    OUTBOUND,
    RECEIVE,
    RESULT,
    SEND,
    TRAFFIC,
    WAITED,
    Instruction,
    Operand,
    Plan,
)
from ringlet._dtypes import Array
from ringlet._network.security.records import (
    HEADER,
    LONGEST_TAG,
    MAX_PAYLOAD,
    BadRecord,
    Cipher,
    payload_length,
)
from ringlet._network.security.session import Session
from ringlet._network.sockets import receive_some, send_some

# A lane yields the rank whose link it waits for, or one of these.
_ADVANCED, _BEHIND, _FINISHED = -1, -2, -3
_Lane = Generator[int, None, None]


@dataclass
class _Link:
    sock: socket.socket
    descriptor: int
    sealer: Cipher
    opener: Cipher


class PythonExecutor:
    def __init__(self, counters: "array[int]", encrypt: bool, check: Callable[[int, float], None]) -> None:
        self.counters = counters
        self.check = check
        self.encrypt = encrypt
        self.links: dict[int, _Link] = {}
        self.records = [memoryview(bytearray(HEADER.size + MAX_PAYLOAD + LONGEST_TAG)) for _ in range(2)]

    def link(self, rank: int, session: Session) -> None:
        self.links[rank] = _Link(session.sock, session.sock.fileno(), *session.ciphers())

    def run(
        self, plan: Plan, coefficients: bytes, buffers: list[memoryview], inputs: Sequence[Array], *rest: Any
    ) -> int:
        """`rest` are the further fields of a `_Run`. Returns the OR of the flags seen."""
        run = _Run(self, coefficients, Concatenation(inputs), buffers, *rest)
        try:
            run.drive(plan)
        finally:
            self.counters[AWAITED] = -1
        return run.flags


@dataclass
class _Run:
    executor: PythonExecutor
    coefficients: bytes
    inputs: Concatenation
    buffers: list[memoryview]
    number: int
    signature: int
    flags: int
    unheard: bool  # no byte of this operation has arrived yet
    moved: float = 0.0

    def drive(self, plan: Plan) -> None:
        executor = self.executor
        done = [0, 0]
        outbound, inbound = (self._lane(plan, lane, done) for lane in (OUTBOUND, INBOUND))
        self.moved = checked = then = time.monotonic()
        while True:
            before, unheard = sum(done), self.unheard
            writing, reading = next(outbound, _FINISHED), next(inbound, _FINISHED)
            if writing == reading == _FINISHED:
                return
            if sum(done) == before:
                executor.counters[AWAITED] = max(reading, -1)
                self._wait(writing, reading, checked + CHECK_INTERVAL - time.monotonic())
            now = time.monotonic()
            if unheard and self.unheard and reading >= 0:
                executor.counters[WAITED] += int((now - then) * 1e9)
            then = now
            if now - checked >= CHECK_INTERVAL:
                executor.check(reading if reading >= 0 else max(writing, -1), now - self.moved)
                checked = now

    def _wait(self, writing: int, reading: int, seconds: float) -> None:
        poll = select.poll()
        for rank in {writing, reading}:
            if rank >= 0:
                events = select.POLLOUT * (rank == writing) | select.POLLIN * (rank == reading)
                poll.register(self.executor.links[rank].descriptor, events)
        poll.poll(max(seconds, 0) * 1000)

    def _lane(self, plan: Plan, lane: int, done: list[int]) -> _Lane:
        for step in plan.lane(lane):
            while done[1 - lane] < step.after:
                yield _BEHIND
            try:
                if step.action == SEND:
                    yield from self._send(step.target, self._view(step.a, step.amount))
                elif step.action == RECEIVE:
                    yield from self._receive(step.target, self._view(step.out, step.amount))
                elif step.action == COPY:
                    self._view(step.out, step.amount)[:] = self._view(step.a, step.amount)
                else:
                    self._compute(step)
            except OSError as error:
                raise LinkBroken(step.target, error.strerror or str(error)) from None
            done[lane] += 1
            yield _ADVANCED

    def _view(self, operand: Operand, nbytes: int) -> memoryview:
        start = operand & OFFSET_MASK
        if not nbytes:
            return memoryview(bytearray())
        if operand < RESULT:
            return self.inputs.read(start, nbytes)
        view = self.buffers[(operand - RESULT) >> BUFFER_SHIFT].cast("B")[start : start + nbytes]
        if len(view) != nbytes:
            raise ValueError("the plan does not fit its buffers")
        return view

    def _compute(self, step: Instruction) -> None:
        sizes = _kernels.operand_bytes(step.target, step.amount)
        operands = zip((step.out, step.a, step.b, step.aux), sizes, strict=True)
        out, a, b, aux = (self._view(operand, nbytes) if nbytes else None for operand, nbytes in operands)
        row = COEFFICIENTS.unpack_from(self.coefficients, step.row * COEFFICIENTS.size)
        _kernels.run(step.target, out, a, b, aux, step.amount, row)

    def _send(self, rank: int, payload: memoryview) -> _Lane:
        executor = self.executor
        link = executor.links[rank]
        tag_size = link.sealer.tag_size if executor.encrypt else 0
        record = executor.records[OUTBOUND][: HEADER.size + len(payload) + tag_size]
        HEADER.pack_into(record, 0, len(payload), self.flags, self.number, self.signature)
        if executor.encrypt:
            link.sealer.seal_into(record[: HEADER.size], payload, record[HEADER.size :])
        else:
            record[HEADER.size :] = payload
        while record:
            if (count := send_some(link.sock, record)) is None:
                yield rank
                continue
            record = record[count:]
            executor.counters[TRAFFIC + 2 * rank] += count
            self.moved = time.monotonic()

    def _receive(self, rank: int, out: memoryview) -> _Lane:
        executor = self.executor
        header = executor.records[INBOUND][: HEADER.size]
        yield from self._fill(rank, header)
        length = payload_length(header)
        _, flags, number, signature = HEADER.unpack(header)
        if number != self.number:
            raise BadRecord("a record belongs to another operation")
        if signature == self.signature and length != len(out):
            raise BadRecord("a record has the wrong length")
        if signature != self.signature:
            # Only the tag can tell another call from a damaged header, so the record is read to its end.
            out = memoryview(bytearray(length))
        if executor.encrypt:
            opener = executor.links[rank].opener
            sealed = executor.records[INBOUND][HEADER.size : HEADER.size + length + opener.tag_size]
            yield from self._fill(rank, sealed)
            opener.open_into(header, sealed, out)
        if signature != self.signature:
            raise SignatureDiffers(rank)
        if not executor.encrypt:
            yield from self._fill(rank, out)
        self.flags |= flags

    def _fill(self, rank: int, out: memoryview) -> _Lane:
        counters = self.executor.counters
        while out:
            if (count := receive_some(self.executor.links[rank].sock, out)) is None:
                yield rank
                continue
            out = out[count:]
            counters[TRAFFIC + 2 * rank + 1] += count
            counters[AWAITED] = -1
            self.moved, self.unheard = time.monotonic(), False
