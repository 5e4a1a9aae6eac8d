"""The decisions that make an operation all or nothing through any change of view. There is no I/O here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ringlet._collectives import LinkBroken, Missing, Operation, SignatureDiffers
from ringlet._errors import PeerLost, RingletError
from ringlet._group import failures
from ringlet._membership.driver import Driver, GroupHandle
from ringlet._membership.view import Call, Members, View
from ringlet._wire import Count, Packed

MAX_DESCRIBED_LEAVES = 4096


class Result(Packed, frozen=True):
    """A completed operation. Its bytes are kept until every member has entered the next."""

    number: Count
    nbytes: Count
    # The OR of the flags that the contributors gave it.
    flags: Count
    contributors: Members


class DataPlane(Protocol):
    """Moves a runner's bytes. While it waits it calls `Runner.check`, which raises to end the attempt."""

    def prepare(self, operation: Operation) -> None: ...

    def execute(self, view: View, operation: Operation, number: int, flags: int) -> Result:
        """Start from the untouched inputs. Raises `LinkBroken` or `SignatureDiffers`."""

    def fetch(self, view: View, holder: str, number: int) -> Result:
        """Take the result from a member that has completed the operation. Raises `LinkBroken`."""

    def count_retry(self) -> None: ...

    def deliver(self, operation: Operation, result: Result) -> Any:
        """Hand the committed result to the caller."""


@dataclass(slots=True)
class Prepared:
    """An operation's one plan in one view, whose result is as large as its input."""

    view: View
    # Takes the inputs, the number, the signature, the flags and True, and returns all members' flags.
    execute: Callable[..., int]


class Scope(Protocol):
    """A stretch of operations, such as a training step. It signals to the other members on their records."""

    def stamp(self, operation: Operation) -> None:
        """Called before each operation. It may change the signature, to match only those of this stretch."""

    def describe(self, call: Call) -> Call: ...
    def flags(self) -> int: ...
    def completed(self, operation: Operation, result: Result) -> None: ...


class _EpochOver(Exception):
    pass


class Runner:
    """Numbers the operations of one membership, and commits, retries or repairs each.

    One thread at a time calls `run`. Any thread may call the other methods, and read the fields.
    """

    def __init__(self, node: Driver, membership: GroupHandle, data: DataPlane) -> None:
        first = membership.released  # The view that admitted this member may since have been replaced.
        self._node, self.membership, self._data = node, membership, data
        # As of the last completed operation or pause, which is the same on every member.
        self.members, self._number = first.members, max(first.done)
        self._view: View | None = None
        self._current: Operation | None = None
        # The result in the data plane. It is asked for only if a view says that this member completed it.
        self.latest: Result | None = None
        self._scope: Scope | None = None
        # Why no more operations can run here, if none can.
        self.stopped = ""
        self.interrupted = False
        membership.report_calls_with(self.call)

    @property
    def done(self) -> int:
        """Between operations: the number of the last."""
        return self._number

    def run(self, operation: Operation) -> Any:
        """Raises a `RingletError` with the caller's arrays unchanged. Any other failure leaves the group."""
        operation.begin(self.members)
        result = self.complete(operation)
        try:
            return self._data.deliver(operation, result)
        except Missing as error:
            lost = self._node.names(error.members) or "a member"
            raise PeerLost(
                f"{operation.kind} #{result.number} cannot be done without {lost}, which is no longer in the "
                "group. Call it again with the present ranks."
            ) from None

    def complete(self, operation: Operation, prepared: Prepared | None = None) -> Result:
        """`run`, short of the delivery. `prepared` stands in for the data plane while its view lasts."""
        if self.stopped:
            raise failures.stopped(operation.kind, self.stopped)
        membership, scope, view = self.membership, self._scope, self._view
        if scope:
            scope.stamp(operation)
        try:
            if prepared is None:
                self._data.prepare(operation)
            self._number = number = self._number + 1
            self._current = operation
            if view is None or not (membership.calm or membership.is_running(view, number)):
                view = self._await_view(after=None)
            while True:
                try:
                    flags = scope.flags() if scope else 0
                    if prepared is not None and prepared.view is view:
                        flags = prepared.execute(operation.summands, number, operation.signature, flags, True)
                        result = Result(number, operation.nbytes, flags, view.members)
                    elif number <= max(view.done):
                        holders = view.holders()
                        holder = holders[(view.members.index(self._node.id) + view.epoch) % len(holders)]
                        result = self._data.fetch(view, holder, number)
                    else:
                        result = self._data.execute(view, operation, number, flags)
                    # In this order: once `finished` is set, any event may commit it. See `catch_up`.
                    self.latest, membership.finished = result, number
                    if membership.calm or self._commit(number, view):
                        break
                except _EpochOver:
                    pass
                except SignatureDiffers:
                    self._node.post(membership.calls_differ, view.epoch)
                except LinkBroken as error:
                    self._node.post(
                        membership.link_failed, view.epoch, view.members[error.rank], error.reason
                    )
                self._data.count_retry()
                view = self._await_view(after=view)
        except RingletError:
            raise
        except BaseException as error:
            self.abandon(error)
            raise
        finally:
            self._current = None
        self.members = result.contributors
        if scope:
            scope.completed(operation, result)
        return result

    def call(self, detailed: bool = False) -> Call | None:
        """The operation in progress."""
        number, operation = self._number, self._current
        if operation is None or number != self._number:
            return None
        leaves = tuple(leaf[:200] for leaf in operation.leaves[:MAX_DESCRIBED_LEAVES]) if detailed else ()
        call = Call(number, operation.signature, operation.call, leaves)
        return self._scope.describe(call) if self._scope else call

    def label(self) -> str:
        """The operation in progress, as messages name it."""
        return f"{operation.kind} #{self._number}" if (operation := self._current) else ""

    def check(self) -> None:
        """Raise if the present attempt should end."""
        if self.stopped or not self.membership.is_running(self._view, self._number):
            raise _EpochOver

    def enter_scope(self, scope: Scope) -> None:
        """Between operations."""
        self._scope = scope

    def resume(self) -> None:
        """After a pause: take on the members of the view that ended it."""
        self.members = self.membership.released.members

    def stop(self, reason: str) -> None:
        """Fail the operation in progress, and all later ones."""
        self.stopped = self.stopped or reason

    def leave(self) -> None:
        self._node.post(self.membership.leave)

    def abandon(self, cause: BaseException) -> None:
        """Leave: the others cannot complete an operation without this member, and it cannot skip one."""
        self.stop(f"this process left the group when {type(cause).__name__} cut an operation short")
        self.interrupted = not isinstance(cause, Exception)
        self.leave()

    def _commit(self, number: int, view: View) -> bool:
        with self._node.lock:
            committed = self.membership.complete(number, view.epoch)
            if committed and self.membership.leavers:
                self._node.post(lambda: None)  # They are waiting to be told.
            return committed

    def _await_view(self, after: View | None) -> View:
        membership, node, number, label = self.membership, self._node, self._number, self.label()

        def running() -> View | None:
            if calls := membership.take_mismatch(number):
                raise failures.mismatch(label, calls, node.name)
            if self.stopped:
                raise failures.stopped(label, self.stopped)
            if leaver := membership.leaver_before(number):
                reason = f"{node.name(leaver)} left the group without making this call"
                raise failures.peer_lost(label, reason)
            if membership.ended:
                raise failures.ended(label, membership.ended)
            return None if membership.frozen or membership.view is after else membership.view

        self._view = view = node.wait(running)
        return view
