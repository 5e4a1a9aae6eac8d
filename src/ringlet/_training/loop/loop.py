"""The decisions of the elastic loop behind `Group.steps`. There is no I/O here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Self

from ringlet._errors import Evicted, JoinTimeout, MismatchError, PeerLost, QuorumLost
from ringlet._group import failures
from ringlet._group.runner import Runner
from ringlet._log import log
from ringlet._training.loop import admission
from ringlet._training.loop.agreement import Agreement
from ringlet._training.loop.damage import DamageChecks
from ringlet._training.loop.meeting import Meetings
from ringlet._training.loop.phases import Phase, StepScope, Wish
from ringlet._training.loop.ports import Peers, Replica

# A member that drops out of this many steps in a row runs another program.
MAX_SKIPS = 20
# What ends a run through no fault of its state, which is then worth saving.
_MISFORTUNES = (QuorumLost, PeerLost, Evicted, JoinTimeout, KeyboardInterrupt)


class Step:
    """One step of `Group.steps`. Run its body inside `with step:`.

    If this member is evicted in there, the rest of the body is skipped. It then rejoins, takes the group's
    state, and goes on at the group's step.
    """

    def __init__(self, index: int, runner: Runner, failed: Callable[[BaseException], None]) -> None:
        #: The number of steps that the group has completed.
        self.index = index
        self._runner, self._failed = runner, failed

    def __repr__(self) -> str:
        return f"Step(index={self.index})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if error is None:
            return False
        # It may come from an `asyncio.TaskGroup`. If the membership lives, it is that of another group.
        evicted = error.split(Evicted)[1] is None if isinstance(error, ExceptionGroup) else False
        if (evicted or isinstance(error, Evicted)) and self._runner.membership.ended:
            return True
        self._failed(error)
        return False


@dataclass(frozen=True)
class LoopSchedule:
    count: int
    checkpoint_every: int | None
    drift_every: int | None

    def saves_before(self, index: int) -> bool:
        every = self.checkpoint_every
        return every is not None and (index % every == 0 or index == self.count)

    def wishes_before(self, index: int, *, elastic: bool) -> int:
        compare = self.drift_every and index % self.drift_every == 0
        confirm = self.saves_before(index) or (elastic and index == self.count)
        return (Wish.COMPARE if compare else 0) | (Wish.CONFIRM if confirm else 0)


class Loop:
    """`enter` and `finish` block, and each returns the next step, or None after the last."""

    # Of the present membership.
    _runner: Runner
    _agreement: Agreement
    _scope: StepScope

    def __init__(self, peers: Peers, replica: Replica, schedule: LoopSchedule) -> None:
        self._peers, self._replica, self._schedule = peers, replica, schedule
        self._meetings, self._damage = Meetings(peers, replica, schedule.count), DamageChecks(peers, replica)
        # The steps in a row that this member has dropped out of, and the one that it last came back at.
        self._skips, self._entered_at = 0, 0
        self._begun = self._over = self._failed = False

    def __iter__(self) -> Iterator[Step]:
        try:
            step = self.enter()
            while step is not None:
                yield step
                step = self.finish(step)
        except GeneratorExit:
            if not self._failed:  # Now, as what follows a `break` may change the state, or fail.
                self._rescue()
            raise
        finally:
            self.close()

    def enter(self) -> Step | None:
        try:
            self._meetings.prepare()
            if self._peers.runner() is None:
                return self._begin(self._join(returning=False))
            self._peers.set_schema(self, self._replica.schema)
            try:
                return self._begin(self._start())
            except Evicted:
                return self._begin(self._join(returning=True))
        except BaseException as error:
            self.failed(error)
            raise

    def finish(self, step: Step, *, last: bool = False) -> Step | None:
        """`last`, given by all members in the same step, ends the loop before its count."""
        try:
            self._peers.finish_operations()
            planned = self._schedule
            if last:
                self._schedule = replace(self._schedule, count=step.index + 1)
                self._scope.heard |= Wish.COMPARE | Wish.CONFIRM
            try:
                return self._begin(self._conclude(step.index + 1))
            except Evicted as error:
                self._count_skips(step.index, error)
                self._schedule = planned  # Without this member, the others may have decided to go on.
                return self._begin(self._join(returning=True))
        except BaseException as error:
            self.failed(error)
            raise

    def failed(self, error: BaseException) -> None:
        """`error` is ending the program, or at least the loop."""
        self._failed = True
        if isinstance(error, SystemExit) and error.__context__:
            error = error.__context__
        cause = error.subgroup(_MISFORTUNES) if isinstance(error, BaseExceptionGroup) else None
        cancelled = not isinstance(error, Exception)
        if cause or cancelled or isinstance(error, _MISFORTUNES):
            self._rescue()

    def end(self, error: BaseException | None, *, at_rest: bool) -> None:
        """The group has been closed or begins another loop, perhaps with this one still open.

        Unless `at_rest`, another thread may be in the middle of a step.
        """
        if error:
            self.failed(error)
        elif at_rest and not (self._failed or self._over):  # It broke out, and kept the iterator.
            self._rescue()
        self._replica.close(for_good=True)

    def close(self) -> None:
        """Outside the loop there is no state to give or take."""
        self._peers.set_schema(self, "")
        if self._begun:
            self._scope.leave_step()
        self._replica.close(for_good=self._over)

    def _start(self) -> int:
        """With a new membership."""
        runner = self._peers.runner()
        assert runner is not None
        self._runner, self._scope, self._begun = runner, StepScope(runner.membership), True
        self._agreement = Agreement(self._peers, self._replica, runner, self._scope)
        runner.enter_scope(self._scope)
        self._entered_at = self._pause_if_wanted(self._meet())
        return self._entered_at

    def _meet(self) -> int:
        self._scope.begin(0, 0)
        self._scope.leave_step()
        self._damage.reset()
        membership = self._runner.membership
        admitted = bool(self._replica.progress.run and membership.released.joined)
        index = self._meetings.meet(self._agreement, admission=admitted)
        self._replica.settle(membership.view)
        self._replica.reach(index, membership.view)
        return index

    def _join(self, *, returning: bool) -> int:
        while True:
            self._peers.attach(None)
            self._peers.attach(admission.enter(self._peers, self._replica, self, returning=returning))
            try:
                index = self._start()
            except Evicted:
                returning = True
            else:
                log.info("joined at step %d", index)
                return index

    def _begin(self, index: int) -> Step | None:
        runner, schedule, over = self._runner, self._schedule, index >= self._schedule.count
        self._peers.note_step(index, schedule.count)
        self._scope.begin(index, schedule.wishes_before(index + 1, elastic=runner.membership.terms.elastic))
        if over:
            self._over = True
            self._scope.leave_step()
            return None
        self._replica.begin_step(runner.members)
        return Step(index, runner, self.failed)

    def _conclude(self, index: int) -> int:
        """What follows a step's body. All members take the same branches, as they saw the same results."""
        runner, scope, membership = self._runner, self._scope, self._runner.membership
        if membership.ended and membership.terms.elastic:
            raise failures.ended(f"step {index - 1}", membership.ended)
        scope.enter(Phase.END)
        if not scope.operations:
            self._peers.barrier()  # Something must carry the flags.
        self._replica.end_step(scope.reducers or runner.members)
        if scope.heard & Wish.CONFIRM or index == self._schedule.count:
            self._replica.align()
        self._replica.reach(index, membership.view)
        if scope.heard:
            self._grant_wishes(index)
        return self._pause_if_wanted(index)

    def _grant_wishes(self, index: int) -> None:
        runner, scope, heard = self._runner, self._scope, self._scope.heard
        if heard & Wish.INSPECT:
            self._damage.inspect(self._agreement, index - 1, scope.first_non_finite)
        if heard & Wish.COMPARE and len(runner.members) > 1:
            self._damage.compare(self._agreement, index - 1)
        elif heard & Wish.COMPARE:
            self._damage.look_for_nan(self._agreement, index - 1)
        if heard & (Wish.INSPECT | Wish.COMPARE):
            self._replica.reach(index, runner.membership.view)  # It may have been repaired.
        if heard & Wish.CONFIRM:
            # A member about to be evicted can hold one result that the others never see, but not two.
            scope.enter(Phase.CONFIRMATION)
            self._peers.barrier()
        if self._schedule.saves_before(index):
            self._replica.save(index, runner.membership.view, last=index == self._schedule.count)

    def _pause_if_wanted(self, index: int) -> int:
        """Returns the step to go on at, which is later if a newcomer brings a later checkpoint."""
        runner, scope, terms = self._runner, self._scope, self._runner.membership.terms
        while terms.elastic and (scope.heard or len(runner.members) < terms.min_size):
            wanted = scope.heard & Wish.PAUSE or len(runner.members) < terms.min_size
            if not (wanted and (index < self._schedule.count or scope.heard & Wish.READMIT)):
                break
            # A member that was evicted may now return, and its old messages must not pass for new ones.
            self._peers.drop_messages(keep=runner.members)
            admission.park(self._peers, runner, self._replica, index)
            if not runner.membership.released.joined:
                break
            index = self._meet()
        return index

    def _rescue(self) -> None:
        self._spoil_if_skipped()
        self._replica.rescue()

    def _spoil_if_skipped(self) -> bool:
        skipped = self._begun and self._peers.node.id in self._runner.membership.view.skippers()
        if skipped and self._peers.runner() is self._runner:
            self._replica.spoil()
        return skipped

    def _count_skips(self, index: int, error: Evicted) -> None:
        """A member learns of a skip in that step, or in the next."""
        if self._spoil_if_skipped():
            self._skips = self._skips + 1 if index <= self._entered_at + 1 else 1
            if self._skips >= MAX_SKIPS:
                self._peers.node.stop_seeking()
                raise MismatchError(
                    f"steps: this process has left out a collective that others made, in {MAX_SKIPS} steps "
                    "in a row. Every member must make the same calls in each step."
                ) from error
