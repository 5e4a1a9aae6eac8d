"""Runs the real all-reduce plans over simulated data links, on cells in place of bytes.

A cell stands for one aligned block of the array. It holds a float, and the inputs that were added to make it,
each as (member, operation, index), in the order of their addition.
"""

from collections import namedtuple
from functools import cache

import numpy as np

from ringlet._collectives.all_reduce import reduce_everywhere
from ringlet._collectives.barrier import meet
from ringlet._collectives.builder import ALIGNMENT, Builder, Place
from ringlet._collectives.forms import Reduction, Section
from ringlet._collectives.plan import COPY, INBOUND, INPUT, OUTBOUND, RECEIVE, RESULT, SEND, STAGING
from tests.simulator.invariants import require
from tests.simulator.network import BUFFER, SILENCE

BARRIER = -1
WINDOW = 2
Cell = namedtuple("Cell", "inputs value")
Record = namedtuple("Record", "number call flag cells")
Result = namedtuple("Result", "cells contributors flag")
UNWRITTEN = Cell((), float("nan"))


class LinkBroken(Exception):
    pass


class CallDiffers(Exception):
    pass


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

    def __init__(self, node, view, number, call, flag, memory):
        self._node, self._view, self._memory = node, view, memory
        self._number, self._call = number, call
        self._lanes = plan_for(view.members.index(node.name), view.order, call)
        self._done = [0, 0]
        self.flag = flag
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
        pipe = network.data_pipe(self._view, self._node.name, peer)
        if pipe.broken or len(pipe.flying) + len(pipe.landed) >= BUFFER:
            self._check(pipe, peer)
            return False
        network.send(pipe, Record(self._number, self._call, self.flag, self._read(step.a, step.amount)))
        return True

    def _receive(self, peer, step):
        world = self._node.world
        pipe = world.network.data_pipe(self._view, peer, self._node.name)
        if not pipe.landed:
            self.awaited = peer
            self._check(pipe, peer)
            return False
        if len(pipe.flying) + len(pipe.landed) >= BUFFER:
            world.clock.after(world.network.latency(), world.nodes[peer].wake)
        record = pipe.landed.popleft()
        require(9, record.number == self._number, "a record of another operation arrived")
        if record.call != self._call:
            raise CallDiffers
        self.flag |= record.flag
        self._write(step.out, record.cells)
        return True

    def _check(self, pipe, peer):
        world = self._node.world
        if pipe.flying:
            if world.clock.now - pipe.moved >= SILENCE:
                raise LinkBroken(peer, "stalled")
            return
        closed = pipe.broken or world.nodes[peer].program.has_closed(self._view)
        if closed and world.network.reachable(self._node.name, peer, data=True):
            raise LinkBroken(peer, "closed")

    def _read(self, operand, nbytes):
        if operand < RESULT:
            indices = ((at - INPUT) // ALIGNMENT for at in addresses(operand, nbytes))
            return [input_cell(self._node.name, self._number, index) for index in indices]
        return [self._memory.get(at, UNWRITTEN) for at in addresses(operand, nbytes)]

    def _write(self, operand, cells):
        if cells:
            require(4, operand >= RESULT, "a plan writes the caller's array")
            if operand < STAGING:
                self._node.world.monitor.overwrites_result(self._node, self._view, self._number)
            write(self._memory, operand, cells)


def write(memory, operand, cells):
    memory.update(zip(addresses(operand, len(cells) * ALIGNMENT), cells, strict=True))


def read_result(memory, call):
    return tuple(memory.get(at, UNWRITTEN) for at in addresses(RESULT, call * ALIGNMENT))
