"""One simulated process: the real core, fed as the mesh feeds it, and the program that uses it."""

import contextlib
from random import Random

from ringlet._membership.actions import Send, Warn
from ringlet._membership.core import Core
from ringlet._membership.driver import Driver
from tests.simulator.network import ASK_AFTER, CLOSED, GOODBYE, HUNG_UP, OPEN, SILENCE, STALL


class Node(Driver):
    lock = contextlib.nullcontext()

    def __init__(self, world, name, job):
        self.world = world
        self.core = Core(name, silence=SILENCE, stall=STALL, random=Random(world.random.getrandbits(32)))
        super().__init__(self.core)
        self.discarded = False
        self.program = job.program(self)
        self.alive = True
        self.paused = 0
        self.links = {}
        # The serial number of the last link to each peer that it has ever had one to.
        self.met = {}
        self.warnings = []
        self._paused_at = 0.0
        self._lost = world.clock.now
        self._unread = []
        self._active_at = world.clock.now
        self._next_tick = float("inf")

    @property
    def running(self):
        return self.alive and not self.paused

    @property
    def local_time(self):
        """Its own clock, which does not count its pauses."""
        return self.world.clock.now - self._lost

    @property
    def outcome(self):
        return self.program.outcome

    # For the program, whose thread is also the driver's here.

    def name(self, member):
        return member

    def call(self, change):
        if self.discarded:
            return None
        self.core.tick(self.now())
        outcome = change()
        self.settle()
        return outcome

    def post(self, change, *arguments):
        self.call(lambda: change(*arguments))

    def wait(self, condition, check=lambda: None):
        while not (value := condition()):
            check()
            self.program.block()
        return value

    def sleep(self, seconds):
        until = self.local_time + seconds
        self.world.clock.after(seconds, self.wake)
        self.wait(lambda: self.local_time >= until - 1e-9)

    def block_and_probe(self, membership, since):
        self.program.block()
        if self.local_time - since >= ASK_AFTER:
            self.probe(membership.others)

    def reaches(self, peer):
        return peer.running and self.world.network.reachable(self.id, peer.id, data=True)

    # For the world.

    def wake(self):
        """Only the program's thread, so a membership that is calm stays so."""
        if self.running:
            self._after_event(quiet=bool(self.membership() and self.membership().calm))

    def readable(self, pipe):
        if self.paused:
            self._unread.append(pipe)
        elif self.alive and pipe.link is None:
            self.wake()
        elif self.alive:
            self._catch_up()
            if self._read(pipe.link, pipe.source, pipe.landed.popleft()):
                self._after_event()

    def refused(self, peer):
        if not self.core.liveness.dead(peer):
            self.core.tick(self.now())
            self.core.died(peer, "has died")
            self._after_event()

    def host_answered(self, peer):
        self._catch_up()
        self.core.host_answered(peer)

    def pause(self):
        if not self.paused:
            self._paused_at = self.world.clock.now
        self.paused += 1

    def resume(self):
        self.paused -= 1
        if not self.running:
            return
        self._lost += self.world.clock.now - self._paused_at
        unread, self._unread, self._next_tick = self._unread, [], float("inf")
        # Its threads wake in any order. Each pipe is still read from the front.
        for pipe in unread:
            self.world.clock.after(self.world.network.latency(), self.readable, pipe)
        self.world.clock.after(self.world.network.latency(), self.wake)
        self.dial_all()

    def dial_all(self):
        for peer in self.world.nodes:
            if peer != self.id and peer not in self.links:
                self.world.network.dial_soon(self.id, peer)

    def exit(self):
        self.alive = False
        self.world.network.disconnect(self.id, flush=True, goodbye=True)

    def settle(self):
        actions = self.core.settle()
        for action in actions:
            self.world.monitor.acted(self, action)
            if isinstance(action, Warn):
                self.warnings.append(action.text)
            elif isinstance(action, Send):
                for peer in action.peers:
                    if (link := self.links.get(peer)) and not link.broken:
                        self.world.network.send(link.inbound[peer], action.message)
        return bool(actions)

    def _read(self, link, peer, item):
        core = self.core
        if item is OPEN:
            if link.serial < self.met.get(peer, -1):
                return False
            if self.links.pop(peer, None):
                core.link_down(peer)
                self.settle()
            self.links[peer], self.met[peer] = link, link.serial
            core.link_up(peer)
        elif self.links.get(peer) is not link:
            if item is CLOSED:
                self.world.network.dial_soon(self.id, peer)
            return False
        elif item is HUNG_UP:
            core.hung_up(peer)
        elif item is GOODBYE:
            core.hung_up(peer)
            del self.links[peer]
            core.died(peer, "has exited")
        elif item is CLOSED or isinstance(item, tuple):
            del self.links[peer]
            core.tick(self.local_time)  # The silence is counted back from now.
            core.link_down(peer, 0.0 if item is CLOSED else item[1])
            self.world.network.dial_soon(self.id, peer)
        else:
            self.world.monitor.deliver(self, peer, item)
        return True

    def _catch_up(self):
        """An idle core's time is up to one slow tick old."""
        self.core.tick(self.local_time if self.local_time - self.now() > 0.25 else self.now())

    def _after_event(self, quiet=False):
        if not quiet:
            self._catch_up()
            self.settle()
        self._active_at = self.world.clock.now
        self.world.trace.append(self.id)
        self._drive()

    def _drive(self):
        self.program.resume()
        # Ticks thin out while nothing happens, so that waiting out a long limit is cheap.
        now = self.world.clock.now
        due = now + min(0.05 + (now - self._active_at) / 3, 1.0)
        if self.alive and due < self._next_tick - 0.05:
            self._next_tick = due
            self.world.clock.at(due, self._tick, due)

    def _tick(self, due):
        if self.running and due == self._next_tick:
            self._next_tick = float("inf")
            self.core.tick(self.local_time)
            if self.settle():
                self._active_at = self.world.clock.now
                self.world.trace.append(self.id)
            self._drive()
