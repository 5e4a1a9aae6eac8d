"""Runs the real all-reduce plans over simulated data links, on cells in place of bytes.

A cell stands for one aligned block of the array. It holds a float, and the inputs that were added to make it,
each as (member, operation, index), in the order of their addition.
"""

import zlib
from collections import namedtuple
from functools import cache

import numpy as np

from ringlet._collectives import LinkBroken, SignatureDiffers
from ringlet._collectives.all_reduce import reduce_everywhere
from ringlet._collectives.barrier import meet
from ringlet._collectives.forms import Reduction, Section
from ringlet._collectives.plan import (
    ALIGNMENT,
    COPY,
    INBOUND,
    INPUT,
    OUTBOUND,
    RECEIVE,
    RESULT,
    SEND,
    STAGING,
    Builder,
    Place,
)
from ringlet._group import runner
from tests.simulator.invariants import require
from tests.simulator.network import ASK_AFTER, BUFFER, SILENCE

BARRIER = -1
WINDOW = 2
Cell = namedtuple("Cell", "inputs value")
Record = namedtuple("Record", "number signature flags payloads cells")
Result = namedtuple("Result", "cells contributors flags payloads")
UNWRITTEN = Cell((), float("nan"))


class Operation:
    """What the runner needs of an operation. `cells` is the length of a sum, or BARRIER."""

    def __init__(self, kind, cells, payload=None):
        self.kind, self.cells, self.payload = kind, cells, payload
        self.call, self.leaves = f"{kind}({cells})", ()
        self.signature = zlib.crc32(self.call.encode()) << 30

    def begin(self, members):
        pass

    def adds_finite_values(self):
        return True


def input_cell(member, number, index):
    return Cell(((member, number, index),), 0.1 * ord(member[0]) + 1 / (number + index + 2))


@cache
def plan_for(rank, order, call):
    """`call` is the number of cells to sum, or BARRIER. A segment is one cell."""
    builder = Builder(Place(rank, order, ALIGNMENT, WINDOW))
    if call == BARRIER:
        meet(builder)
    else:
        reduce_everywhere(builder, Reduction((Section(0, call * ALIGNMENT, np.dtype(np.float64)),), "sum"))
    plan = builder.finish()
    require(12, plan.result_bytes <= max(call, 0) * ALIGNMENT, "a plan uses more of S than its result needs")
    require(12, len(order) == 1 or plan.staging_bytes <= (2 + WINDOW) * ALIGNMENT, "staging is unbounded")
    return tuple(plan.lane(OUTBOUND)), tuple(plan.lane(INBOUND))


def addresses(operand, nbytes):
    return range(operand, operand + nbytes, ALIGNMENT)


class Run:
    """One attempt at one operation. `memory` holds S and staging, and outlives it."""

    def __init__(self, node, view, number, operation, flags, memory):
        self._node, self._view, self._memory = node, view, memory
        self._number, self._signature = number, operation.signature
        self._lanes = plan_for(view.members.index(node.id), view.order, operation.cells)
        self._done = [0, 0]
        # A gather is modelled as a barrier whose records carry payloads, as they do flags.
        self.flags, self.payloads = flags, {node.id: operation.payload}
        self.awaited = None

    def advance(self):
        """Do all that can be done now, and say whether that finished the plan."""
        done, moved = self._done, True
        while moved:
            moved = False
            for lane, steps in enumerate(self._lanes):
                while done[lane] < len(steps):
                    step = steps[done[lane]]
                    if done[1 - lane] < step.after or not self._perform(step):
                        break
                    done[lane] += 1
                    moved = True
        return done == [len(steps) for steps in self._lanes]

    def _perform(self, step):
        if step.action == SEND:
            return self._send(self._view.members[step.target], step)
        if step.action == RECEIVE:
            return self._receive(self._view.members[step.target], step)
        if step.action == COPY:
            self._write(step.out, self._read(step.a, step.amount))
        else:
            pairs = zip(self._read(step.a, 8 * step.amount), self._read(step.b, 8 * step.amount), strict=True)
            self._write(step.out, [Cell(a.inputs + b.inputs, a.value + b.value) for a, b in pairs])
        return True

    def _send(self, peer, step):
        network = self._node.world.network
        pipe = network.data_pipe(self._view, self._node.id, peer)
        if pipe.broken or len(pipe.flying) + len(pipe.landed) >= BUFFER:
            self._check(pipe, peer)
            return False
        cells = self._read(step.a, step.amount)
        network.send(pipe, Record(self._number, self._signature, self.flags, self.payloads, cells))
        return True

    def _receive(self, peer, step):
        world = self._node.world
        pipe = world.network.data_pipe(self._view, peer, self._node.id)
        if not pipe.landed:
            self.awaited = peer
            self._check(pipe, peer)
            return False
        if len(pipe.flying) + len(pipe.landed) >= BUFFER:
            world.clock.after(world.network.latency(), world.nodes[peer].wake)
        record = pipe.landed.popleft()
        require(9, record.number == self._number, "a record of another operation arrived")
        if record.signature != self._signature:
            raise SignatureDiffers(self._view.members.index(peer))
        self.flags |= record.flags
        self.payloads = self.payloads | record.payloads
        self._write(step.out, record.cells)
        return True

    def _check(self, pipe, peer):
        world = self._node.world
        if pipe.flying:
            if world.clock.now - pipe.moved >= SILENCE:
                raise LinkBroken(self._view.members.index(peer), "stalled")
            return
        closed = pipe.broken or world.nodes[peer].program.has_closed(self._view)
        if closed and world.network.reachable(self._node.id, peer, data=True):
            raise LinkBroken(self._view.members.index(peer), "closed")

    def _read(self, operand, nbytes):
        if operand < RESULT:
            indices = ((at - INPUT) // ALIGNMENT for at in addresses(operand, nbytes))
            return [input_cell(self._node.id, self._number, index) for index in indices]
        return [self._memory.get(at, UNWRITTEN) for at in addresses(operand, nbytes)]

    def _write(self, operand, cells):
        if cells:
            require(4, operand >= RESULT, "a plan writes the caller's array")
            if operand < STAGING:
                self._node.world.monitor.overwrites_result(self._node, self._view, self._number)
            write(self._memory, operand, cells)


class DataPlane:
    """Behind a runner, in place of `DataLinks`."""

    runner = fetching = None
    waiting = False

    def __init__(self, node):
        self._node, self._world = node, node.world
        self._memory = {}
        # What the last attempt made, with its view and whether that had ended, and then what was committed.
        self._made = self._kept = None

    def prepare(self, operation):
        self._operation = operation

    def count_retry(self):
        pass

    def execute(self, view, operation, number, flags):
        node, started = self._node, self._node.local_time
        run = Run(node, view, number, operation, flags, self._memory)
        while not run.advance():
            if node.local_time - started >= ASK_AFTER and run.awaited:
                self._ask(self._world[run.awaited], view)
            self.waiting = True
            try:
                node.block_and_probe(self.runner.membership, started)
            finally:
                self.waiting = False
            self.runner.check()
        cells = read_result(self._memory, operation.cells)
        return self._finish(view, number, Result(cells, view.members, run.flags, run.payloads))

    def fetch(self, view, holder, number):
        node, holder, started = self._node, self._world[holder], self._node.local_time
        self.fetching, rank = holder.id, view.members.index(holder.id)
        try:
            node.sleep(self._world.network.latency())
            while not node.reaches(holder):
                self.runner.check()
                silent = not self._world.network.reachable(node.id, holder.id, data=True)
                if node.local_time - started >= SILENCE if silent else not holder.alive:
                    raise LinkBroken(rank, "would not open")
                node.block_and_probe(self.runner.membership, started)
            self.runner.check()
            group = holder.membership() and holder.membership().view.group
            if group not in (view.group, view.parent) or holder.program.has_closed(view):
                raise LinkBroken(rank, "closed")
            theirs = holder.program.peers.data
            self._world.monitor.serves(holder, theirs.runner.latest.number, number)
            result = theirs._kept._replace(cells=read_result(theirs._memory, self._operation.cells))
            node.sleep(self._world.network.latency())
        finally:
            self.fetching = None
        write(self._memory, RESULT, result.cells)
        return self._finish(view, number, result)

    def deliver(self, operation, result):
        view, self._kept, frozen = self._made
        self._world.monitor.completed(self._node, view, result.number, operation.cells, self._kept, frozen)
        if not self.runner.membership.calm:
            self._node.settle()
        return self._kept

    def _ask(self, peer, view):
        """As the stall detector does."""
        theirs = peer.membership()
        if self._node.reaches(peer) and theirs and theirs.view.group == view.group and not theirs.frozen:
            peer.core.tick(peer.now())
            theirs.compare_call(view.epoch, self.runner.call())
            if theirs.frozen:
                self._world.clock.after(0, peer.wake)

    def _finish(self, view, number, result):
        self._node.sleep(self._world.network.latency() / 4)  # for the lock
        membership = self.runner.membership
        self._made = view, result, membership.frozen or membership.view is not view
        return runner.Result(number, 0, result.flags, result.contributors)


def write(memory, operand, cells):
    memory.update(zip(addresses(operand, len(cells) * ALIGNMENT), cells, strict=True))


def read_result(memory, call):
    return tuple(memory.get(at, UNWRITTEN) for at in addresses(RESULT, call * ALIGNMENT))
