"""The pipeline's use of the elastic loop. One step of the loop is an attempt at one piece of work.

An attempt begins and ends with a collective, so all who are left agree on whether it succeeded. Only one
that succeeded changes the weights.
"""

import hashlib
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import msgspec

from ringlet._errors import Evicted, MismatchError
from ringlet._group import failures
from ringlet._group.stall_detector import ASK_EVERYONE_AFTER, REPORT_AFTER, REPORT_EVERY
from ringlet._log import log
from ringlet._recipe import differences
from ringlet._training.loop.loop import Step
from ringlet._training.loop.ports import Peers

T = TypeVar("T")


class MemberLost(Exception):
    """This member has seen a loss. It must still make the attempt's last collective."""


class AttemptFailed(Exception):
    """Every member that is left raises this from the same collective."""


class Unanimous(Exception):
    """Carries an error that every member raises in this attempt, so that none need leave the group for it."""


class Attempt:
    def __init__(self, peers: Peers, out_of_memory: Callable[[], None]) -> None:
        runner = peers.runner()
        assert runner is not None
        self._peers, self.node, self.runner = peers, peers.node, runner
        self.members, self.me = self.runner.members, self.node.id
        self._out_of_memory = out_of_memory
        #: Whether another member has said that it cannot finish its part.
        self.called_off: Callable[[], bool] = lambda: False
        #: The same on all members, and in no other attempt of any run.
        self.tag = hashlib.sha256(
            repr((self.runner.membership.released.group, self.members, self.runner.done)).encode()
        ).hexdigest()[:12]

    def gather(self, value: object, kind: type[T]) -> dict[str, T]:
        """Every member's `value`, in rank order."""
        payloads = self._peers.all_gather(msgspec.msgpack.encode(value))
        self.check_contributors()
        return {member: msgspec.msgpack.decode(payload, type=kind) for member, payload in payloads.items()}

    def conclude(self, work: Callable[[], T], kind: type[T]) -> dict[str, T]:
        """Do work in which members send to each other, and gather what it gives if all of them finish it."""
        outcome = []
        try:
            outcome.append(work())
        except MemberLost:
            pass
        except MemoryError:
            self._out_of_memory()
        outcomes = self.gather(outcome, list[kind])  # type: ignore[valid-type]
        if not all(outcomes.values()):
            raise AttemptFailed
        return {member: outcome[0] for member, outcome in outcomes.items()}

    def share(self, sender: str, make: Callable[[], T], kind: Any) -> T:
        """Give every member what `make` returns on `sender`."""
        value: T = self.gather([make()] if sender == self.me else [], list[kind])[sender][0]
        return value

    def require_equal(self, facts: dict[str, dict[str, str]], senior: str | None) -> None:
        """An elastic group goes on without a member that differs from `senior`. Otherwise all raise."""
        reference = senior or self.members[0]
        if not (misfits := [member for member in facts if facts[member] != facts[reference]]):
            return
        other = reference if self.me in misfits else misfits[0]
        error = MismatchError(
            f"{self.node.name(other)} differs from this machine in "
            f"{differences(facts[other], facts[self.me])}. "
            "Every machine must be given the same model, settings and data."
        )
        if not (senior and self.runner.membership.terms.elastic):
            raise Unanimous(error)
        if self.me in misfits:
            raise error
        log.warning("%s The group goes on without it.", error)
        raise AttemptFailed

    def check(self) -> None:
        """Raise if any member of this attempt has gone. Any thread may call it."""
        membership = self.runner.membership
        if self.runner.stopped:
            raise failures.stopped("a pipeline", self.runner.stopped)
        if membership.ended:
            raise failures.ended("a pipeline", membership.ended)
        if self.called_off() or any(
            member not in membership.view.members or member in membership.leavers for member in self.members
        ):
            raise MemberLost

    def while_awaiting(self, awaited: str) -> Callable[[], None]:
        """A `check` for one wait, which also finds a stopped process and says who is being waited for."""
        node = self.node
        next_probe, next_report = node.now() + ASK_EVERYONE_AFTER, node.now() + REPORT_AFTER
        started = node.now()

        def check() -> None:
            nonlocal next_probe, next_report
            self.check()
            if (now := node.now()) >= next_probe:
                next_probe = now + ASK_EVERYONE_AFTER
                node.probe(self.runner.membership.others)
            if now >= next_report:
                next_report = now + REPORT_EVERY
                log.warning("this stage has waited %.0f s for %s", now - started, node.name(awaited))

        return check

    def check_contributors(self) -> None:
        if self.runner.members != self.members:
            raise AttemptFailed


class Attempts:
    """Owns the group's loop.

    A step of the loop stays open until the next attempt, so that a newcomer is admitted only while the others
    have more to do.
    """

    def __init__(self, peers: Peers, steps: Generator[Step, None, None]) -> None:
        self._peers, self._steps = peers, steps
        self.closed = False

    def run(self, body: Callable[[Attempt], T], out_of_memory: Callable[[], None]) -> T | None:
        """None if the attempt failed, or this member was evicted in it."""
        if (step := next(self._steps, None)) is None:
            raise ValueError("This pipeline is closed, or an error has ended it.")
        attempt = Attempt(self._peers, out_of_memory)
        with step:
            try:
                return body(attempt)
            except AttemptFailed:
                pass
            except Unanimous as error:
                raise error.args[0] from None
            except Evicted:
                raise
            except BaseException as error:
                attempt.runner.abandon(error)  # The others are waiting for this member's part.
                self.close()
                raise
        return None

    def close(self) -> None:
        self.closed = True
        self._steps.close()
