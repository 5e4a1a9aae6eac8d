"""The pipeline's use of the elastic loop. One step of the loop is a round: one attempt at one piece of work.

A round begins and ends with a collective, so all who are left agree on whether it succeeded. Only a round
that succeeded changes the weights.
"""

import hashlib
import logging
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
from torch import Tensor

from ringlet._api import Group
from ringlet._errors import Evicted, MismatchError
from ringlet._group import failures
from ringlet._group.collectives import dispatcher_of
from ringlet._group.stall_detector import ASK_EVERYONE_AFTER, REPORT_AFTER, REPORT_EVERY
from ringlet._pipeline.recovery.snapshots import differences
from ringlet._training.loop.loop import Step

log = logging.getLogger("ringlet")

# The loop ends when the pipeline is closed.
ENDLESS = 1 << 61
ROW_BYTES = 256

T = TypeVar("T")


class MemberLost(Exception):
    """This member has seen a loss. It must still make the round's last collective."""


class RoundFailed(Exception):
    """Every member that is left raises this from the same collective."""


class Unanimous(Exception):
    """Carries an error that every member raises in this round, so that none need leave the group for it."""


class Round:
    def __init__(self, group: Group) -> None:
        self._group, self.node = group, dispatcher_of(group).node
        self.runner = dispatcher_of(group).runner("a pipeline")
        self.members, self.me = self.runner.members, self.node.id
        #: The same on all members, and in no other round of any run.
        self.tag = hashlib.sha256(
            repr((self.runner.membership.view.group, self.members, self.runner.done)).encode()
        ).hexdigest()[:12]

    def gather(self, value: object, kind: type[T]) -> dict[str, T]:
        """Every member's `value`, in rank order."""
        payload = msgspec.msgpack.encode(value)
        framed, width = len(payload).to_bytes(8, "little") + payload, ROW_BYTES
        while True:
            rows = self._group.all_gather(np.frombuffer(framed[:width].ljust(width), np.uint8))
            self.check_contributors()
            ends = [8 + int.from_bytes(row[:8].tobytes(), "little") for row in rows]
            if max(ends) <= width:
                values = (
                    msgspec.msgpack.decode(row[8:end].tobytes(), type=kind)
                    for row, end in zip(rows, ends, strict=True)
                )
                return dict(zip(self.members, values, strict=True))
            width = max(ends)

    def all_reduce(self, tensors: list[Tensor], op: str = "sum", **options: Any) -> None:
        self._group.all_reduce(tensors, op, **options)
        self.check_contributors()

    def conclude(self, work: Callable[[], T], kind: type[T]) -> dict[str, T]:
        """Do work in which members send to each other, and gather what it gives if all of them finish it."""
        try:
            outcome = [work()]
        except MemberLost:
            outcome = []
        outcomes = self.gather(outcome, list[kind])  # type: ignore[valid-type]
        if not all(outcomes.values()):
            raise RoundFailed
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
        raise RoundFailed

    def check(self) -> None:
        """Raise if any member of this round has gone. Any thread may call it."""
        membership = self.runner.membership
        if self.runner.stopped:
            raise failures.stopped("a pipeline", self.runner.stopped)
        if membership.ended:
            raise failures.ended("a pipeline", membership.ended)
        if any(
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
            raise RoundFailed


class Rounds:
    """Owns the group's loop.

    A step of the loop stays open until the next round, so that a newcomer is admitted only while the others
    have more to do.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._steps = cast(Generator[Step, None, None], group.steps(ENDLESS, drift_every=None))

    def run(self, body: Callable[[Round], T]) -> T | None:
        """None if the round failed, or this member was evicted in it."""
        if (step := next(self._steps, None)) is None:
            raise ValueError("This pipeline is closed, or an error has ended it.")
        round = Round(self._group)
        with step:
            try:
                return body(round)
            except RoundFailed:
                pass
            except Unanimous as error:
                raise error.args[0] from None
            except Evicted:
                raise
            except BaseException as error:
                round.runner.abandon(error)  # The others are waiting for this member's part.
                self.close()
                raise
        return None

    def close(self) -> None:
        self._steps.close()
