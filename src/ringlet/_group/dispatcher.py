"""What stands behind a group's public methods, for them and for the layers above."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any

from ringlet._arrays import Tree
from ringlet._collectives import Operation
from ringlet._collectives.leaves import scatter
from ringlet._dtypes import Array
from ringlet._errors import RingletError
from ringlet._group import failures
from ringlet._group.data_links import Repeat
from ringlet._group.engine import Engine
from ringlet._group.future import Future, wait_for, waited
from ringlet._group.operation_queue import OperationQueue
from ringlet._group.runner import Runner
from ringlet._log import log
from ringlet._membership.driver import GroupHandle
from ringlet._membership.view import SUBGROUP, View
from ringlet._node.member import Member

# Gives the operation to run, once the earlier ones are done.
Refit = Callable[[], Operation] | None


class Dispatcher:
    """Hands the operations of one group or subgroup to its runner, in call order. Any thread may call it.

    It owns the queue and the subgroups, and outlives the runner: a member that rejoins gets a new one.
    """

    def __init__(self, engine: Engine, membership: GroupHandle | None) -> None:
        self.engine, self.node = engine, engine.node
        self.queue = OperationQueue(self.members, self.node.thread.is_current)
        self._runner: Runner | None = None
        self.repeats: dict[Hashable, Repeat] = {}
        self.attach(membership)
        self._described: tuple[tuple[str, ...], tuple[Member, ...]] = ((), ())
        self._subgroups: list[Dispatcher] = []
        # The blocking calls in progress, by their threads.
        self._callers: dict[int, Operation] = {}
        self._warned_of_threads = False
        self._on_close: list[Callable[[BaseException | None], object]] = []
        self._closing, self.closed, self._idle = threading.RLock(), False, False

    @property
    def admitted(self) -> bool:
        return self._runner is not None

    def runner(self, what: str) -> Runner:
        """`what` names the call that needs it, for the error."""
        if self._runner is None:
            raise RingletError(f"{what}: this process is not a member until `group.steps` admits it.")
        return self._runner

    def members(self) -> tuple[Member, ...]:
        ids = self.runner("members").members
        if self._described[0] != ids:
            self._described = ids, tuple(map(self.node.member, ids))
        return self._described[1]

    def run(self, operation: Operation, tree: Tree | None = None, refit: Refit = None) -> Any:
        """Run on the caller's thread if nothing is queued, which spares two thread switches."""
        caller = threading.get_ident()
        try:
            self._callers[caller] = operation
            if len(self._callers) > 1:
                self._warn_of_threads()
            if not self.queue.must_wait() or self.node.thread.forked:
                result = self._perform(operation, tree, refit)
                if self.queue.deferred.pending:
                    self.queue.deferred.collect()
                return result
            future = self.submit(operation, tree, refit)
            try:
                wait_for([future])
            except BaseException as error:
                self.runner(operation.kind).abandon(error)
                wait_for([future])  # It lets go of the caller's arrays at once.
                raise
            return future.result()
        finally:
            self._callers.pop(caller, None)

    def repeat(self, prepared: Repeat, array: Array) -> bool:
        """`run` and `DataLinks.deliver` in one, as a small call feels each frame. False if it must queue."""
        queue, callers, links, operation = self.queue, self._callers, self._links, prepared.operation
        if callers or queue.waiting or queue.deferred.pending or links.runner.stopped:
            return False
        with queue.running:
            try:
                callers[0] = operation
                links.started = started = perf_counter()
                operation.sources = operation.summands = arrays = (array,)
                operation.signature = prepared.signature
                buffers = links.workspace.buffers
                links.runner.complete(operation, prepared)
                scatter(buffers[0], arrays)
            except KeyboardInterrupt as error:
                links.runner.abandon(error)
                raise
            finally:
                operation.sources = operation.summands = ()
                callers.pop(0, None)
            tally, seconds = prepared.tally, perf_counter() - started
            tally.operations += 1
            tally.input_bytes += operation.nbytes
            tally.seconds += seconds
        waited.seconds += seconds
        return True

    def submit(self, operation: Operation, tree: Tree | None = None, refit: Refit = None) -> Future[Any]:
        if self.runner(operation.kind).stopped:
            self._perform(operation, tree, None)  # It raises, saying why.
        tied = tree is not None and tree.tied
        return self.queue.submit(lambda: self._perform(operation, tree, refit, defer=tied), tied=tied)

    def attach(self, membership: GroupHandle | None) -> None:
        """Run later operations in this membership, and free the runner of the last, which has ended."""
        self.queue.finish_jobs()
        ended, self._runner = self._runner, None
        if ended:
            self.engine.retire(ended)
        if membership:
            self._links = links = self.engine.add_runner(membership)
            self._runner, self.repeats = links.runner, links.repeats

    def subgroup(self, name: str, ranks: Sequence[int]) -> "Dispatcher":
        """A fixed group of these ranks, this one among them. Each calls this with the same arguments."""
        runner = self.runner("a subgroup")
        parent, members = runner.membership.view, tuple(runner.members[rank] for rank in ranks)
        order = tuple(members.index(member) for member in parent.ring if member in members)
        view = View(f"{parent.group}{SUBGROUP}{name}", 0, members, (0,) * len(members), order, parent.encrypt)
        # A closed one keeps its links and buffers for as long as a member may want its last result.
        for old in [old for old in self._subgroups if old._idle and old.runner(name).membership.ended]:
            self.engine.retire(old.runner(name))
            self._subgroups.remove(old)
        self._subgroups.append(Dispatcher(self.engine, self.node.add_subgroup(view)))
        return self._subgroups[-1]

    def leave(self, patience: float) -> None:
        """Refuse later calls, and leave once earlier ones are done or have stood still for `patience`."""
        self.closed = True
        try:
            for subgroup in self._subgroups:
                subgroup.leave(patience)
            standstill = self.engine.standstill()
            while not self.queue.drain(min(patience, 0.1)) and standstill() < patience:
                pass
        finally:
            if self._runner:
                self._runner.stop("the group is closed")
            self.queue.close(self.node.settings.timeout)
            self._idle = True
        if self._runner:
            self._runner.leave()

    def on_close(self, callback: Callable[[BaseException | None], object]) -> None:
        """Call back once, when the group has been left, with the error that ended the program if one did."""
        self._on_close.append(callback)

    def close(self, error: BaseException | None = None, *, finish: bool = True) -> None:
        """Leave, and close the engine. Unless `finish`, operations in progress fail."""
        engine, hurry = self.engine, isinstance(error, KeyboardInterrupt | asyncio.CancelledError)
        if self.node.thread.forked:
            return
        if hurry or engine.hurried:
            engine.hurry()
        # A second caller waits for the first, or the process could exit before the others have the result.
        with engine.hurry_on_interrupt(), self._closing:
            try:
                if not self.closed:
                    with engine.hurry_on_interrupt():
                        self.leave(self.node.settings.timeout if finish and not engine.hurried else 0.0)
            finally:
                engine.close()
                while self._on_close:
                    self._on_close.pop(0)(error)

    def _warn_of_threads(self) -> None:
        """What a queued job calls has its place in the order already."""
        calls = [op.call for caller, op in self._callers.copy().items() if not self.queue.in_job(caller)]
        if len(calls) > 1 and not self._warned_of_threads:
            self._warned_of_threads = True
            log.warning(
                "two threads are in collectives of one group at once: %s and %s. If they come in another "
                "order on another machine, their results are crossed. Make a group's calls from one thread, "
                "or join a second group with another name.",
                *calls[:2],
            )

    def _perform(self, operation: Operation, tree: Tree | None, refit: Refit, defer: bool = False) -> Any:
        """With `defer`, return the function that copies the result to its device, and gives it."""
        try:
            runner = self._runner or self.runner(operation.kind)
            if runner.stopped:  # In a forked child, the lock below may be held for good.
                raise failures.stopped(operation.kind, runner.stopped)
            with self.queue.running:
                outcome = runner.run(refit() if refit else operation)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._runner:
                self._runner.abandon(error)  # It may be skipped, or its result undelivered.
            if tree is not None:
                tree.release()
            raise
        if tree is None:
            return outcome
        if defer:
            return tree.finish if outcome is None else lambda: tree.rebuild(outcome)
        return tree.finish() if outcome is None else tree.rebuild(outcome)
