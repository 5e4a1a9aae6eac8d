"""Deciding what each attempt does, from what the programs ask for and what has befallen the group."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from msgspec.structs import replace

from ringlet._errors import MismatchError, PeerLost, RingletError
from ringlet._log import log
from ringlet._pipeline.host import Host
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import Position, Report, Stopped, Version, Wish
from ringlet._pipeline.recovery.placement import TRIES, Placement
from ringlet._pipeline.recovery.replication import Copy, Replication
from ringlet._pipeline.recovery.saving import Save
from ringlet._pipeline.running.attempts import Attempt, Unanimous
from ringlet._pipeline.stage import Part, Stage
from ringlet._text import printable
from ringlet._wire import Count, Packed

# How long an attempt that only waits takes. Newcomers are admitted between two attempts.
IDLE_SECONDS = 0.2
REPORT_EVERY = 60.0


class Task(IntEnum):
    TRAIN = 1
    SAVE = 2
    EVALUATE = 3
    GENERATE = 4
    GATHER = 5
    ROLL_CALL = 6


class Call(Packed, frozen=True):
    """A call of the program's. It says all that another member needs to take part in it."""

    task: Task
    position: Position
    prompt: list[Count] = []  # noqa: RUF012
    most: Count = 0
    stop: list[Count] = []  # noqa: RUF012


class Opening(Packed, frozen=True):
    """What opens an attempt."""

    call: Call | None
    #: In a gather that this member wants the tensors of: how many it has.
    taken: Count | None
    inventory: str
    prepared: bool
    copy: Copy
    save: Save
    out_of_patience: bool
    wish: Wish
    #: In a roll call.
    answer: str | None


class Diverged(Unanimous):
    pass


class Receiver:
    """Counts what a gather has delivered, so that another attempt goes on from there."""

    def __init__(self, write: Callable[[str, Any], object]) -> None:
        self._write, self.taken = write, 0

    def __call__(self, name: str, tensor: Any) -> None:
        self._write(name, tensor)
        self.taken += 1


class Director:
    """For the training thread only. Every branch depends only on what all members have gathered."""

    def __init__(self, host: Host, stage: Stage, placement: Placement, replication: Replication) -> None:
        self._host, self._stage, self._placement, self._replication = host, stage, placement, replication
        self._next_report = 0.0

    def direct(
        self, attempt: Attempt, call: Call | None, receiver: Receiver | None, answer: str | None
    ) -> Any:
        """Returns the result of `call`, if this attempt has completed it."""
        placement, replication, stage = self._placement, self._replication, self._stage
        brake = self._host.brake
        if placement.progress.report:
            brake.at_stake = placement.progress.version.step - replication.copied
        # Nobody sends in this attempt before it is open, so what is here is left from a failed one.
        self._host.drop_messages()
        inventory = placement.tag(attempt)
        waited = self._host.now() - placement.short_since if placement.shortage else 0.0
        own = Opening(
            call,
            receiver.taken if receiver else None,
            inventory,
            not inventory or placement.prepared(),
            replication.state(placement.progress.version.step),
            replication.saving.state(placement.progress.version),
            waited > self._host.peers.settings.stall_timeout,
            brake.wish,
            answer,
        )
        openings = attempt.gather(own, Opening)
        leavers = {member for member, opening in openings.items() if opening.wish}
        if any(opening.wish is Wish.STOP for opening in openings.values()):
            leavers = set(openings)
            brake.pull(Wish.STOP)  # It holds even if the member that asked for it is lost.
        if {opening.inventory for opening in openings.values()} != {inventory} or not inventory:
            self._next_report = 0.0
            return placement.take_inventory(attempt)
        if leavers:
            return self._hand_over(attempt, leavers, [opening.copy for opening in openings.values()])
        if placement.coming and (not placement.plan or all(s.prepared for s in openings.values())):
            return placement.move(attempt)
        plan, progress = placement.plan, placement.progress
        due = replication.note([opening.copy for opening in openings.values()])
        if plan is None:
            return self._wait(attempt, any(opening.out_of_patience for opening in openings.values()))
        chosen = self._choose(attempt, openings)
        if chosen and chosen.task is not Task.TRAIN:
            stage.align(attempt, plan)
        if due and not (chosen and chosen.task is Task.SAVE):
            replication.begin(attempt, plan, progress.version, progress.losses)
        elif not chosen or chosen.task is Task.TRAIN:
            saves = [opening.save for opening in openings.values()]
            replication.saving.note(saves, plan, progress.version, progress.losses)
        if progress.version.step < len(progress.losses) or (chosen and chosen.task is Task.TRAIN):
            return self._step(attempt, plan)
        if chosen is None:
            return None
        result: object = True
        if chosen.task is Task.SAVE:
            if replication.failures >= TRIES:
                raise Unanimous(PeerLost(f"The checkpoint of step {progress.version.step} does not arrive."))
            if not replication.hurry(attempt, plan, progress.version, progress.losses):
                return None
        elif chosen.task is Task.EVALUATE:
            result = sum(attempt.conclude(lambda: stage.evaluate(attempt, plan), float).values())
        elif chosen.task is Task.GENERATE:
            asked = chosen.prompt, chosen.most, chosen.stop
            answers = attempt.conclude(lambda: stage.generate(attempt, plan, *asked), list[Count])
            result = max(answers.values())
        elif chosen.task is Task.ROLL_CALL:
            result = {m: s.answer for m, s in openings.items() if s.call == chosen and s.answer is not None}
        else:
            taken = {m: s.taken for m, s in openings.items() if s.call == chosen and s.taken is not None}
            attempt.conclude(lambda: stage.gather(attempt, plan, taken, receiver), type(None))
        step, calls = chosen.position
        placement.progress = replace(progress, position=(step, calls + 1))
        return result if chosen == call else None

    def _choose(self, attempt: Attempt, openings: dict[str, Opening]) -> Call | None:
        """The earliest call. One that a program makes after a step comes before the next step."""
        reached = self._placement.progress.position
        asked = {member: opening.call for member, opening in openings.items() if opening.call}
        calls = {
            m: each for m, each in asked.items() if each.task is not Task.TRAIN and each.position >= reached
        }
        first = min(calls.values(), key=lambda call: call.position, default=None)
        if first and first.position[0] > len(self._placement.progress.losses):
            return Call(Task.TRAIN, reached)  # It comes from a group that had got further.
        if first is None or first.position[0] > reached[0]:
            return next((each for each in asked.values() if each.task is Task.TRAIN), first)
        if any(call.position == first.position and call != first for call in calls.values()):
            made = ", ".join(
                f"{attempt.node.name(m)} called {call.task.name.lower()}" for m, call in calls.items()
            )
            raise Unanimous(
                MismatchError(
                    f"After step {first.position[0]}, {made}. Every machine must make the same calls, "
                    "with the same arguments, in the same order."
                )
            )
        return first

    def _step(self, attempt: Attempt, plan: Plan) -> None:
        placement, started = self._placement, self._host.now()
        progress = placement.progress
        version = Version(progress.version.step + 1, progress.run, attempt.tag)
        log.debug("step %d begins", version.step)
        self._host.brake.at_stake = self._host.brake.at_stake or 0
        try:
            loss, norm, parts = self._train(attempt, plan, version)
        except Diverged:
            if placement.retreat():
                return
            raise
        if version.step > len(progress.losses):
            seconds = self._host.now() - started
            report = Report(
                version.step, loss, parts[attempt.me].tokens, len(attempt.members), plan.split, seconds, norm
            )
            progress.losses.append(loss)
            progress = replace(progress, position=(version.step, 0), report=report)
        placement.progress = replace(progress, version=version)
        placement.note_step(attempt, parts)

    def _train(self, attempt: Attempt, plan: Plan, version: Version) -> tuple[float, float, dict[str, Part]]:
        """Make the weights of `version`. Returns the loss, the gradient's norm and the members' parts."""
        stage = self._stage
        stage.begin_step(attempt, plan, version.step - 1)
        try:
            parts = attempt.conclude(lambda: stage.accumulate(attempt, plan), Part)
            attempt.require_equal({member: part.facts for member, part in parts.items()}, attempt.members[0])
            loss, norm = sum(part.loss for part in parts.values()), stage.combine(attempt, plan, parts)
            if not math.isfinite(loss + norm):
                raise Diverged(
                    RingletError(
                        f"Step {version.step} has a loss of {loss:.4g} and a gradient of norm {norm:.4g}, "
                        "so it was not applied. Lower the learning rate, or look at that step's examples."
                    )
                )
        except BaseException:
            stage.undo_step()
            raise
        stage.update(version, norm)
        return loss, norm, parts

    def _hand_over(self, attempt: Attempt, leavers: set[str], copies: list[Copy]) -> None:
        """Training pauses until its latest step is in every checkpoint folder, and with those who stay."""
        plan, progress, replication = self._placement.plan, self._placement.progress, self._replication
        replication.note(copies)
        replication.expect_to_lose(leavers)
        if plan:
            self._stage.align(attempt, plan)
        if replication.failures >= TRIES:
            log.warning("step %d could not be handed over", progress.version.step)
        elif not replication.hurry(attempt, plan, progress.version, progress.losses):
            return
        if attempt.me in leavers:
            self._host.brake.at_stake = progress.version.step - replication.copied
            self._host.brake.last_members = attempt.members
            raise Stopped

    def _wait(self, attempt: Attempt, out_of_patience: bool) -> None:
        """These members cannot hold the model. They save it, and wait for another."""
        progress, shortage = self._placement.progress, printable(self._placement.shortage, 2000)
        limit, step = self._host.peers.settings.stall_timeout, progress.version.step
        whole = self._replication.hurry(attempt, None, progress.version, progress.losses)
        if not whole and self._replication.failures < TRIES:
            return
        saved = f" Step {step} is saved." if whole and step and self._host.snapshots.durable else ""
        if not attempt.runner.membership.terms.elastic:
            raise Unanimous(RingletError(shortage + saved))
        if out_of_patience:
            raise Unanimous(RingletError(f"{shortage} No machine has joined in {limit:g} s.{saved}"))
        if self._host.now() >= self._next_report:
            self._next_report = self._host.now() + REPORT_EVERY
            log.warning("%s%s Waiting up to %g s for another machine.", shortage, saved, limit)
        self._host.sleep(IDLE_SECONDS)
