"""A whole simulated cluster, and the faults that can befall it. One seed gives one run."""

from random import Random

from ringlet._membership.messages import Decided
from ringlet._membership.view import View
from tests.simulator.invariants import Monitor, Violation, require
from tests.simulator.network import SILENCE, STALL, Clock, Network
from tests.simulator.node import Node
from tests.simulator.program import JOIN_TIMEOUT, Job

# After the last fault: time to give up on a quorum, and then on rejoining.
BOUND = 3 * STALL + 2 * JOIN_TIMEOUT
EPOCHS_AFTER_FAULTS = 100
FOREVER = None


class World:
    _latest = None

    def __init__(self, seed=0, *, jitter=0.0, trust_refusals=True):
        # Only the latest world can run. The others can still be looked at.
        for node in World._latest.nodes.values() if World._latest else ():
            node.discarded = True
            node.program.discard()
        World._latest = self
        self.random = Random(seed)
        self.clock = Clock()
        self.nodes = {}
        self.network = Network(
            self.clock, self.random, self.nodes, jitter=jitter, trust_refusals=trust_refusals
        )
        self.monitor = Monitor(self)
        # The node at which each event so far took place.
        self.trace = []
        self.last_fault = 0.0
        # Whether anything has happened that could justify evicting a live member.
        self.disrupted = False
        self.crashed = set()
        self._lasting_cuts = []

    def __getitem__(self, name):
        return self.nodes[name]

    def start(self, names, job=None):
        """Start processes that find each other as real ones do."""
        for node in self._add(names, job or Job()):
            node.dial_all()
            self.clock.after(0, node.wake)
        return self

    def form(self, names, job=None, group="g", **jobs):
        """Start processes that have founded a group and are at its first step. `jobs` overrides `job`."""
        nodes = [self._add(name, jobs.get(name, job or Job()))[0] for name in names]
        for node in nodes:
            node.program.held = True
            node.dial_all()
        while any(not set(names) - {node.id} <= node.links.keys() for node in nodes):
            self.clock.step()
        first = nodes[0].program.job.terms
        primary = names[0] if (first.primary or first.stand_in) and first.elastic else ""
        for node in nodes:
            node.program.held, node.program.held_in_step = False, True
            node.program.replica.weights = group
            node.core.seek(node.program.job.terms)
            node.core.founding.pledge = (names[0], group)
            node.core.receive(names[0], Decided(View.first(group, tuple(names), True, primary)))
            node.settle()
            self.clock.after(0, node.wake)
        # A group below its minimum pauses before its first step.
        self.run_until(lambda: all(n.program.in_step or n.core.membership.parked is not None for n in nodes))
        for node in nodes:
            node.program.held_in_step = False
            self.clock.after(0, node.wake)
        self.trace.clear()
        return self

    def _add(self, names, job):
        self._fault()
        self.nodes.update((name, Node(self, name, job)) for name in names)
        return [self.nodes[name] for name in names]

    # Faults. Those that take `seconds` end by themselves.

    def crash(self, name, flush=False):
        self._fault()
        if self[name].alive:
            self[name].alive = False
            self.crashed.add(name)
            self.network.disconnect(name, flush=flush)

    def interrupt(self, name):
        self._fault()
        if self[name].running:
            self[name].program.interrupt()

    def pause(self, name, seconds):
        self._fault(seconds)
        self.disrupted |= seconds >= STALL or bool(self[name].paused)
        self[name].pause()
        self.clock.after(seconds, self[name].resume)

    def reset(self, a, b):
        self.reset_control(a, b)
        self.network.reset_data(a, b)

    def reset_control(self, a, b):
        self._fault()
        self.network.reset(a, b)

    def reset_data(self, a, b):
        self._fault()
        self.network.reset_data(a, b)

    def block(self, source, target, seconds=FOREVER, data=False):
        """Drop what `source` sends to `target`: everything, or only what is on data links."""
        self._fault(seconds or 0)
        self.disrupted |= seconds is FOREVER or seconds > SILENCE / 2
        self.network.cut(source, target, data)
        if seconds is FOREVER:
            self._lasting_cuts.append((source, target, data))
        else:
            self.clock.after(seconds, self.network.heal, source, target, data)

    def cut(self, these, those, seconds=FOREVER, data=False):
        for a in these:
            for b in those:
                self.block(a, b, seconds, data)
                self.block(b, a, seconds, data)

    def isolate(self, name, seconds=FOREVER):
        self.cut(name, [peer for peer in self.nodes if peer != name], seconds)

    def heal(self):
        """End every cut that was made for ever."""
        self._fault()
        while self._lasting_cuts:
            self.network.heal(*self._lasting_cuts.pop())

    def _fault(self, seconds=0.0):
        self.last_fault = max(self.last_fault, self.clock.now + seconds)

    # Running.

    def run_until(self, condition):
        while not condition():
            self._step()
        return self

    def run_for(self, seconds):
        until = self.clock.now + seconds
        self.clock.at(until, lambda: None)
        while self.clock.now < until:
            self.clock.step()
        return self

    def run_until_sent(self, sender, kind):
        """Stop when `sender` next sends such a message, which is then still on its way."""
        start = len(self.monitor.sent)
        return self.run_until(
            lambda: any(s == sender and type(m) is kind for s, _, m in self.monitor.sent[start:])
        )

    def reunite(self):
        """Run an endless job until all live processes are in one group, and have trained on in it."""
        self.run_until(lambda: self.clock.now >= self.last_fault or not self._waiting())
        self.run_until(self._is_united)
        members = self._waiting()
        if members and len(members) >= members[0].program.job.terms.min_size:
            late = [name for name, node in self.nodes.items() if node.outcome == "JoinTimeout"]
            require(13, not late, f"{late} gave up on a group that was running")
            step = members[0].program.step
            self.run_until(lambda: all(node.program.step > step for node in self._waiting()))
        return self

    def stop(self):
        """Interrupt every process at once."""
        for name in self.nodes:
            self.interrupt(name)
        return self

    def _is_united(self):
        alive = self._waiting()
        if not all(node.membership() and not node.membership().frozen for node in alive):
            return False
        return all(set(node.membership().view.members) == {node.id for node in alive} for node in alive)

    def run(self):
        """Run until every process has exited, or rightly waits for more members. Says how each ended."""
        self.run_until(lambda: self.clock.now >= self.last_fault or not self._waiting())
        epochs = len(self.monitor.epochs)
        while self._waiting() and not self._overdue():
            self._step()
            require(13, len(self.monitor.epochs) - epochs <= EPOCHS_AFTER_FAULTS, "the epoch keeps rising")
        for node in self._waiting():
            membership = node.membership()
            short = membership and len(membership.view.members) < membership.terms.min_size
            require(13, short and membership.parked is not None and not membership.frozen, f"{node.id} hangs")
        self.monitor.finish()
        return {
            name: "crashed" if name in self.crashed else node.outcome or "parked"
            for name, node in self.nodes.items()
        }

    def _waiting(self):
        return [node for node in self.nodes.values() if node.alive]

    def _overdue(self):
        return self.clock.now > self.last_fault + BOUND

    def _step(self):
        if self._overdue() or not self.clock.step():
            raise Violation(13, "what was awaited never happened")
