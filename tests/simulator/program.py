"""A training program on the shipped loop and runner, with models behind their ports.

It runs in a greenlet, which hands control back to the simulator wherever a thread would block.
"""

import contextlib
from dataclasses import dataclass, replace

from greenlet import GreenletExit, getcurrent, greenlet
from msgspec import structs

from ringlet._errors import Evicted, JoinTimeout, MismatchError, RingletError
from ringlet._group.runner import Runner
from ringlet._membership.view import Terms
from ringlet._settings import Settings
from ringlet._state.summary import Summary
from ringlet._training.loop.loop import Loop, LoopSchedule
from ringlet._training.loop.ports import Checkpoint, LoopProgress
from tests.simulator.data import BARRIER, DataPlane, Operation
from tests.simulator.invariants import SAVED
from tests.simulator.network import SILENCE, STALL

ELASTIC = Terms(elastic=True)
JOIN_TIMEOUT = 4 * STALL
ENDLESS = float("inf")
MISMATCH, NAN = "mismatch", "nan"


@dataclass(frozen=True)
class Job:
    terms: Terms = ELASTIC
    steps: int = 1
    # The operations of one step, each as its number of cells.
    calls: tuple = (3, 4)
    # The seconds that a step computes for, and that a transfer of the state takes.
    pace: float = 0.0
    transfer: float = 0.01
    drift_every: int | None = None
    # As (member, step, call): it leaves that step before that call. As (member, step, weights): it drifts.
    skips: tuple = ()
    drifts: tuple = ()
    # As (member, step): it has a checkpoint of that step, from the run that "a" began.
    saved: tuple = ()
    # As (member, step): it alone ends that step as the last.
    stops: tuple = ()

    @property
    def primary(self):
        return replace(self, terms=structs.replace(self.terms, primary=True))

    def program(self, node):
        return Program(node, self)


class Peers:
    def __init__(self, node, terms):
        self.node, self.data = node, None
        self.settings = Settings(timeout=JOIN_TIMEOUT, stall_timeout=JOIN_TIMEOUT)
        object.__setattr__(self.settings, "terms", lambda: terms)

    def runner(self):
        return self.data and self.data.runner

    def attach(self, membership):
        self.data = membership and DataPlane(self.node)
        if membership:
            self.data.runner = Runner(self.node, membership, self.data)
            self.node.world.monitor.entered(self.node, membership.view)

    def set_schema(self, owner, schema):
        self.node.set_schema(schema)

    def barrier(self):
        self.runner().run(Operation("barrier", BARRIER))

    def all_gather(self, payload):
        result = self.runner().run(Operation("all_gather", BARRIER, payload))
        return {member: result.payloads[member] for member in result.contributors}

    def wait_to_enter(self, condition, timeout):
        deadline = self.node.now() + timeout
        self.node.wait(lambda: condition() or self.node.now() >= deadline)
        if not condition():
            raise JoinTimeout

    def finish_operations(self):
        pass

    def drop_messages(self, keep):
        pass

    def note_step(self, index, count):
        self.node.program.step = index


class Replica:
    """The state is `weights`, which start as the process's name, and the results of all steps so far."""

    schema = "model"

    def __init__(self, node, job):
        self._node, self._job = node, job
        self.weights, self.history = node.id, []
        self.progress = LoopProgress()
        self._served = self.fetching = None

    def begin_step(self, members):
        pass

    def align(self):
        pass

    def end_step(self, contributors):
        pass

    def reach(self, step, view):
        self.progress = LoopProgress(step, self.progress.run)

    def digest(self):
        return f"{self.weights}{len(self.history)}".encode()

    def summary(self):
        return Summary({"weights": self.weights.encode()}, [], self.non_finite())

    def non_finite(self):
        return ["weights"] if self.weights == NAN else []

    def fingerprint(self):
        return b""

    def differences(self, fingerprint):
        return []

    def overridden(self):
        return []

    def newest_checkpoint(self):
        step = dict(self._job.saved).get(self._node.id)
        return step and Checkpoint(LoopProgress(step, b"a0".hex()), True, "a file")

    def load_checkpoint(self):
        self.progress = self.newest_checkpoint().progress
        self.weights, self.history = "saved", [SAVED] * self.progress.step * len(self._job.calls)

    def _nothing(self, *arguments, **keywords):
        pass

    spoil = settle = rescue = close = fetch_frozen = _nothing

    @contextlib.contextmanager
    def serving(self, key):
        self._served = key
        try:
            yield
        finally:
            self._served = None

    def fetch(self, name, key):
        node, donor = self._node, self._node.world[name]
        source, asked, self.fetching = donor.program.replica, node.local_time, name
        try:
            node.wait(lambda: source._served == key or not donor.alive or node.local_time >= asked + SILENCE)
            until = node.local_time + self._job.transfer
            moved = node.local_time
            while True:
                node.sleep(min(max(until - node.local_time, 0.001), SILENCE / 4))
                if donor.alive and not node.reaches(donor) and node.local_time < moved + SILENCE:
                    until = max(until, node.local_time) + SILENCE / 10  # It resumes after a dropout.
                    continue
                if not node.reaches(donor) or source._served != key:
                    node.sleep(0.01)
                    raise ConnectionError
                node.note_loading()
                if (moved := node.local_time) >= until:
                    self.weights, self.history = source.weights, list(source.history)
                    self.progress = source.progress
                    return
        finally:
            self.fetching = None


class Program:
    def __init__(self, node, job):
        self._node, self.job = node, job
        self.peers, self.replica = Peers(node, job.terms), Replica(node, job)
        # "finished", or the name of the error that ended it.
        self.outcome = None
        self.step, self.in_step = 0, False
        self._main = greenlet(self._run)
        # While set, the program makes no move, though its core does; or it waits at the top of its step.
        self.held = self.held_in_step = False

    @property
    def history(self):
        return self.replica.history

    @property
    def call(self):
        return self.peers.data and self.peers.runner().call()

    @property
    def fetching(self):
        return self.replica.fetching or (self.peers.data and self.peers.data.fetching)

    @property
    def waits_for_data(self):
        return bool(self.peers.data and self.peers.data.waiting)

    def resume(self):
        if not self.held and not self._main.dead:
            self._main.parent = getcurrent()
            self._main.switch()

    def block(self):
        if self._node.discarded:
            raise GreenletExit
        getcurrent().parent.switch()

    def interrupt(self):
        if self._main and self.outcome is None:
            self._main.parent = getcurrent()
            self._main.throw(KeyboardInterrupt)

    def discard(self):
        """A greenlet that is suspended is never collected."""
        if self._main:
            self._main.parent = getcurrent()
            self._main.throw()

    def has_closed(self, view):
        """Whether it has closed its data links of that epoch."""
        return not self._node.alive or self._node.world.monitor.has_left(self._node, view)

    def _run(self):
        node, job = self._node, self.job
        try:
            self.peers.attach(node.search().entered)
            loop = Loop(self.peers, self.replica, LoopSchedule(job.steps, None, job.drift_every))
            finish = loop.finish
            loop.finish = lambda step: finish(step, last=(node.id, step.index) in job.stops)
            for step in loop:
                with step:
                    self._train()
            self.outcome = "finished"
        except (RingletError, KeyboardInterrupt) as error:
            # A member that cannot get back in has timed out as a newcomer does.
            self.outcome = "JoinTimeout" if isinstance(error, Evicted) else type(error).__name__
        self._close()

    def _train(self):
        node, runner = self._node, self.peers.runner()
        self.in_step = True
        try:
            node.wait(lambda: not self.held_in_step)
            node.world.monitor.begins_step(node, runner.membership.view)
            if self.job.pace:
                node.sleep(self.job.pace)
            for index, call in enumerate(self.job.calls):
                if (node.id, self.step, index) in self.job.skips:
                    return
                try:
                    self.history.append(runner.run(Operation("all_reduce", call)))
                except MismatchError:
                    self.history.append(MISMATCH)
                node.world.monitor.returned(node, runner.membership.view)
            for member, step, weights in self.job.drifts:
                if (member, step) == (node.id, self.step):
                    self.replica.weights = weights
        finally:
            self.in_step = False

    def _close(self):
        node = self._node
        node.stop_seeking()
        if membership := node.membership():
            node.post(membership.leave)
        since = node.local_time
        # The product gives up after a while. Here that would only hide a leave that never ends.
        while membership and not membership.ended:
            node.block_and_probe(membership, since)
        node.exit()
