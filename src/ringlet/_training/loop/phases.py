"""Where in the loop a member's operations are, and what it learns from their results."""

from enum import IntEnum

from msgspec.structs import replace

from ringlet._collectives import Operation
from ringlet._group.runner import Result
from ringlet._membership.driver import GroupHandle
from ringlet._membership.view import Call, Members


class Wish(IntEnum):
    """What a member wants after a step. All do what any of them wants, so their schedules may differ."""

    PAUSE = 1
    COMPARE = 2
    CONFIRM = 4
    # A member has dropped out of this step, so pause for it even if the step is the last.
    READMIT = 8
    # A member has added a NaN or an infinity to a sum.
    INSPECT = 16


class Phase(IntEnum):
    BODY = 0
    MEETING = 1
    END = 2
    COMPARISON = 3
    TRANSFER = 4
    CONFIRMATION = 5
    INSPECTION = 6


_WORDS = {
    Phase.BODY: "{call} in step {step}",
    Phase.MEETING: "the start of steps",
    Phase.END: "{call} at the end of step {step}",
    Phase.COMPARISON: "the comparison of states after step {step}",
    Phase.TRANSFER: "a transfer of the state",
    Phase.CONFIRMATION: "the confirmation of step {step}",
    Phase.INSPECTION: "the search for NaN after step {step}",
}


class StepScope:
    """The runner's `Scope` while a loop runs. The loop changes it only between operations.

    The step's index goes into each signature, so operations of different steps never combine.
    """

    def __init__(self, membership: GroupHandle) -> None:
        self._membership = membership
        self.begin(0, 0)
        self.leave_step()

    def begin(self, step: int, wishes: int) -> None:
        self._step: int | None = step
        self._wishes, self._phase, self._tag = wishes, 0, step << 3
        # The wishes that came back with results, the count of those, and the first reduction's members.
        self.heard = self.operations = 0
        self.reducers: Members = ()
        # How many operations of this step came before the first to which this member added NaN or infinity.
        self.first_non_finite: int | None = None

    def enter(self, phase: Phase) -> None:
        self._phase, self._tag = phase, (self._step or 0) << 3 | phase

    def leave_step(self) -> None:
        """Signatures stay as they are: members that break out of a loop notice it at different times."""
        self._step = None

    def stamp(self, operation: Operation) -> None:
        operation.signature ^= self._tag
        if self.first_non_finite is None and self._step is not None and not operation.adds_finite_values():
            self.first_non_finite = self.operations
            self._wishes |= Wish.INSPECT

    def describe(self, call: Call) -> Call:
        phase, step = Phase(self._phase), self._step
        if step is None and phase is Phase.BODY:
            return call
        text = _WORDS[phase].format(call=call.text, step=self._tag >> 3)
        return replace(call, text=text, step=step, past_body=phase is not Phase.BODY)

    def flags(self) -> int:
        if not self._membership.pause_wanted:
            return self._wishes
        return self._wishes | Wish.PAUSE | (Wish.READMIT if self._membership.skippers else 0)

    def completed(self, operation: Operation, result: Result) -> None:
        self.heard |= result.flags
        self.operations += 1
        if not self.reducers and operation.kind == "all_reduce":
            self.reducers = result.contributors
