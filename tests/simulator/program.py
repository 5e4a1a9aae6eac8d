"""A training loop and the group layer under it, as a generator that yields wherever a thread would block."""

from dataclasses import dataclass

from ringlet._collectives.plan import RESULT
from ringlet._membership.actions import Ending
from ringlet._membership.view import Call, Terms
from tests.simulator.data import BARRIER, CallDiffers, LinkBroken, Result, Run, read_result, write
from tests.simulator.network import SILENCE, STALL

ELASTIC = Terms(elastic=True)
JOIN_TIMEOUT = 4 * STALL
# An idle member asks the one that it awaits which call it is in.
ASK_AFTER = 0.5
ENDLESS = float("inf")
MISMATCH = "mismatch"


@dataclass(frozen=True)
class Job:
    terms: Terms = ELASTIC
    steps: int = 1
    # The operations of one step, each as its number of cells.
    calls: tuple = (3, 4)
    # The seconds that a step computes for, and that a transfer of the state takes.
    pace: float = 0.0
    transfer: float = 0.01


class Raised(Exception):
    """What the public call would raise, by name."""


class Program:
    def __init__(self, node, job):
        self._node, self._core, self._world = node, node.core, node.world
        self.job = job
        # "finished", or the name of the error that ended it.
        self.outcome = None
        # Every result so far. It stands for the training state, so a newcomer is sent it.
        self.history = []
        self.step = 0
        self.call = None
        self.fetching = None
        self.waits_for_data = False
        self._memory = {}
        self._in_s = None
        self._membership = None
        self._main = self._run()
        self._started = False
        # While set, the program makes no move, though its core does.
        self.held = False

    def resume(self):
        if not self.held:
            self._started = True
            next(self._main, None)

    def interrupt(self):
        if self._started and self.outcome is None:
            try:
                self._main.throw(Raised("KeyboardInterrupt"))
            except StopIteration:
                return

    def has_closed(self, view):
        """Whether it has closed its data links of that epoch."""
        return not self._node.alive or self._world.monitor.has_left(self._node, view)

    def _run(self):
        core = self._core
        core.schema = "model" if self.job.terms.elastic else ""
        if core.terms is None:
            core.seek(self.job.terms)
            self._node.settle()
        try:
            while self.outcome is None:
                yield from self._enter()
                try:
                    yield from self._train()
                    self.outcome = "finished"
                except Raised as error:
                    if str(error) != "Evicted":
                        raise
        except Raised as error:
            self.outcome = str(error)
        yield from self._close()

    def _enter(self):
        core, deadline = self._core, self._node.now + JOIN_TIMEOUT
        self._membership = None
        while core.membership is None:
            if core.terms is None:
                raise Raised("QuorumLost" if self.job.terms.elastic else "PeerLost")
            if self._node.now >= deadline:
                raise Raised("JoinTimeout")
            offer = core.candidacy.take_offer() if core.candidacy else None
            self._node.settle()
            if offer:
                yield from self._load(core.candidacy, *offer)
            else:
                yield
        self._membership = core.membership
        self._number = core.membership.done
        core.trained = True
        if core.first_step is None:
            self.history = []
        self.step = core.first_step or 0
        self._world.monitor.entered(self._node)

    def _load(self, candidacy, name, offer):
        donor = self._world.nodes[name]
        self.history, self.fetching = ["half overwritten"], name
        until = self._node.now + self.job.transfer
        while self._core.candidacy is candidacy:
            yield from self._sleep(min(max(until - self._node.now, 0.001), SILENCE / 4))
            membership = donor.membership
            if not (self._answers(donor) and membership and membership.parked is not None):
                break
            if (membership.view.group, membership.done) != (offer.group, offer.done):
                break
            donor.core.boundary.extend(self._node.name, SILENCE)
            if self._node.now >= until and self._core.candidacy is candidacy:
                self.history = list(donor.program.history)
                candidacy.load(offer)
                self._node.settle()
                break
        self.fetching = None

    def _train(self):
        membership, terms = self._membership, self.job.terms
        while self.step < self.job.steps:
            if self.job.pace:
                yield from self._sleep(self.job.pace)
            stop = False
            for call in self.job.calls or (BARRIER,):
                result = yield from self._operate(call)
                if result is not MISMATCH:
                    stop |= result.flag or len(result.contributors) < terms.min_size
            self.step += 1
            if stop and self.step < self.job.steps:
                membership.park(self.step)
                self._node.settle()
                since = self._node.now
                while membership.parked is not None:
                    self._raise_if_ended()
                    yield from self._wait(since)

    def _operate(self, call):
        membership = self._membership
        self._number = number = self._number + 1
        self.call = Call(number, call, f"all_reduce({call})")
        membership.pending = lambda detailed: self.call
        try:
            result = yield from self._until_complete(number, call)
        finally:
            self.call = None
        self.history.append(result)
        self._world.monitor.returned(self._node, membership.view)
        self._node.settle()
        return result

    def _until_complete(self, number, call):
        membership, since = self._membership, self._node.now
        while not membership.mismatches.pop(number, None):
            self._raise_if_ended()
            view = membership.view
            if membership.frozen:
                yield from self._wait(since)
                continue
            try:
                if max(view.done) >= number and self._node.name not in view.holders():
                    result = yield from self._repair(view, number, call)
                else:
                    result = yield from self._reduce(view, number, call)
            except LinkBroken as error:
                membership.link_failed(*error.args)
            except CallDiffers:
                membership.freeze(mismatch=True)
            else:
                if result is None:
                    continue
                yield from self._sleep(self._world.network.latency() / 4)  # for the lock
                frozen = membership.frozen or membership.view is not view
                if membership.complete(number, view.epoch):
                    self._in_s = (number, result.contributors, result.flag)
                    self._world.monitor.completed(self._node, view, number, call, result, frozen)
                    return result
            self._node.settle()
        return MISMATCH

    def _reduce(self, view, number, call):
        boundary, started = self._core.boundary, self._node.now
        run = Run(self._node, view, number, call, bool(boundary and boundary.flag), self._memory)
        while not run.advance():
            if self._node.now - started >= ASK_AFTER and run.awaited:
                peer = self._world.nodes[run.awaited]
                theirs = peer.program.call if self._answers(peer) else None
                if theirs and theirs.number == number and theirs.signature != call:
                    raise CallDiffers
            self.waits_for_data = True
            yield from self._wait(started)
            self.waits_for_data = False
            if self._is_over(view):
                return None
        return Result(read_result(self._memory, call), view.members, run.flag)

    def _repair(self, view, number, call):
        holder, started = self._world.nodes[view.holders()[0]], self._node.now
        self.fetching = holder.name
        try:
            yield from self._sleep(self._world.network.latency())
            while not self._is_over(view) and not self._answers(holder):
                silent = not self._world.network.reachable(self._node.name, holder.name, data=True)
                if self._node.now - started >= SILENCE if silent else not holder.alive:
                    raise LinkBroken(holder.name, "would not open")
                yield from self._wait(started)
            if self._is_over(view):
                return None
            group = holder.membership and holder.membership.view.group
            if group not in (view.group, view.parent) or holder.program.has_closed(view):
                raise LinkBroken(holder.name, "closed")
            held, contributors, flag = holder.program._in_s
            self._world.monitor.serves(holder, held, number)
            cells = read_result(holder.program._memory, call)
            yield from self._sleep(self._world.network.latency())
        finally:
            self.fetching = None
        write(self._memory, RESULT, cells)
        return Result(cells, contributors, flag)

    def _close(self):
        self._core.stop_seeking()
        self._membership = membership = self._core.membership
        if membership:
            membership.leave()
        self._node.settle()
        since = self._node.now
        # The product gives up after a while. Here that would only hide a leave that never ends.
        while membership and not membership.ended:
            yield from self._wait(since)
        self._node.exit()

    def _answers(self, peer):
        return peer.running and self._world.network.reachable(self._node.name, peer.name, data=True)

    def _is_over(self, view):
        self._raise_if_ended()
        return self._membership.frozen or self._membership.view is not view

    def _raise_if_ended(self):
        membership = self._membership
        if self.call and self.call.number in membership.mismatches:
            return
        if membership.ended:
            names = {Ending.BROKEN: "PeerLost", Ending.NO_QUORUM: "QuorumLost"}
            raise Raised(names.get(membership.ended.ending, "Evicted"))
        if not membership.terms.elastic and any(done < self._number for done in membership.leavers.values()):
            raise Raised("PeerLost")

    def _wait(self, since):
        yield
        if self._node.now - since >= ASK_AFTER:
            self._core.context.probe(self._membership.others)
            self._node.settle()

    def _sleep(self, seconds):
        until = self._node.now + seconds
        self._world.clock.after(seconds, self._node.wake)
        while self._node.now < until - 1e-9:
            yield
