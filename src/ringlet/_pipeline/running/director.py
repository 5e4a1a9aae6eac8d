"""Deciding what each round does, from what the members' programs ask for and what has befallen the group."""

import logging
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from ringlet._errors import MismatchError, PeerLost, RingletError
from ringlet._group.mailbox import Mailbox
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import Position, Report
from ringlet._pipeline.recovery.placement import ATTEMPTS, Placement
from ringlet._pipeline.recovery.replication import Copy, Replication
from ringlet._pipeline.recovery.snapshots import Version
from ringlet._pipeline.running.attempts import Round, Unanimous
from ringlet._pipeline.running.tasks import Tasks
from ringlet._text import printable
from ringlet._wire import Count, Packed
from ringlet.torch._stage.channel import BOX

log = logging.getLogger("ringlet")

# How long a round that only waits takes. Newcomers are admitted between two rounds.
IDLE_SECONDS = 0.2
REPORT_EVERY = 60.0


class Task(IntEnum):
    TRAIN = 1
    SAVE = 2
    EVALUATE = 3
    GENERATE = 4
    GATHER = 5


class Request(Packed, frozen=True):
    """A call of the program's. It says all that another member needs to take part in it."""

    task: Task
    position: Position
    prompt: list[Count] = []  # noqa: RUF012
    most: Count = 0
    stop: list[Count] = []  # noqa: RUF012


class Status(Packed, frozen=True):
    """What opens a round."""

    request: Request | None
    #: In a gather that this member wants the tensors of: how many it has.
    taken: Count | None
    inventory: str
    prepared: bool
    copy: Copy
    out_of_patience: bool


class Receiver:
    """Counts what a gather has delivered, so that another attempt goes on from there."""

    def __init__(self, write: Callable[[str, Tensor], object]) -> None:
        self._write, self.taken = write, 0

    def __call__(self, name: str, tensor: Tensor) -> None:
        self._write(name, tensor)
        self.taken += 1


class Trainer:
    """For the training thread only. Every branch depends only on what all members have gathered."""

    def __init__(
        self, placement: Placement, replication: Replication, tasks: Tasks, mailbox: Mailbox
    ) -> None:
        self._placement, self._replication, self._tasks, self._mailbox = (
            placement,
            replication,
            tasks,
            mailbox,
        )
        self._next_report = 0.0

    def round(self, round: Round, request: Request | None, receiver: Receiver | None = None) -> Any:
        """Returns the result of `request`, if this round has completed it."""
        placement, replication = self._placement, self._replication
        # Nobody sends in this round before it is open, so what is here is left from a failed one.
        self._mailbox.empty(BOX)
        saving, inventory = request is not None and request.task is Task.SAVE, placement.tag(round)
        waited = time.monotonic() - placement.short_since if placement.shortage else 0.0
        own = Status(
            request,
            receiver.taken if receiver else None,
            inventory,
            not inventory or placement.prepared(),
            replication.state(placement.progress.version.step, IDLE_SECONDS * saving),
            waited > round.node.settings.stall_timeout,
        )
        statuses = round.gather(own, Status)
        if {status.inventory for status in statuses.values()} != {inventory} or not inventory:
            self._next_report = 0.0
            return placement.take_inventory(round)
        if placement.coming and (not placement.plan or all(s.prepared for s in statuses.values())):
            return placement.move(round)
        plan, progress = placement.plan, placement.progress
        due = replication.note([status.copy for status in statuses.values()])
        if plan is None:
            return self._wait(round, any(status.out_of_patience for status in statuses.values()))
        chosen = self._choose(round, statuses)
        if chosen and chosen.task is not Task.TRAIN:
            self._tasks.align(round, plan)
        if due and not (chosen and chosen.task is Task.SAVE):
            replication.begin(round, plan, progress.version, progress.losses)
        if progress.version.step < len(progress.losses) or (chosen and chosen.task is Task.TRAIN):
            return self._step(round, plan)
        if chosen is None:
            return None
        result: object = True
        if chosen.task is Task.SAVE:
            if replication.failures >= ATTEMPTS:
                raise Unanimous(PeerLost(f"The checkpoint of step {progress.version.step} does not arrive."))
            if not replication.hurry(round, plan, progress.version, progress.losses):
                return None
        elif chosen.task is Task.EVALUATE:
            result = self._tasks.evaluate(round, plan)
        elif chosen.task is Task.GENERATE:
            result = self._tasks.generate(round, plan, chosen.prompt, chosen.most, chosen.stop)
        else:
            taken = {m: s.taken for m, s in statuses.items() if s.request == chosen and s.taken is not None}
            self._tasks.gather(round, plan, taken, receiver)
        step, calls = chosen.position
        placement.progress = replace(progress, position=(step, calls + 1))
        return result if chosen == request else None

    def _choose(self, round: Round, statuses: dict[str, Status]) -> Request | None:
        """The earliest call. One that a program makes after a step comes before the next step."""
        reached = self._placement.progress.position
        requests = {member: status.request for member, status in statuses.items() if status.request}
        calls = {
            m: each
            for m, each in requests.items()
            if each.task is not Task.TRAIN and each.position >= reached
        }
        first = min(calls.values(), key=lambda call: call.position, default=None)
        if first is None or first.position[0] > reached[0]:
            return next((each for each in requests.values() if each.task is Task.TRAIN), first)
        if any(call.position == first.position and call != first for call in calls.values()):
            made = ", ".join(
                f"{round.node.name(m)} called {call.task.name.lower()}" for m, call in calls.items()
            )
            raise Unanimous(
                MismatchError(
                    f"After step {first.position[0]}, {made}. Every machine must make the same calls, "
                    "with the same arguments, in the same order."
                )
            )
        return first

    def _step(self, round: Round, plan: Plan) -> None:
        placement, started = self._placement, time.perf_counter()
        progress = placement.progress
        version = Version(progress.version.step + 1, progress.run, round.tag)
        log.debug("step %d begins", version.step)
        loss, norm, tokens, parts = self._tasks.step(round, plan, version)
        if version.step > len(progress.losses):
            seconds = time.perf_counter() - started
            report = Report(version.step, loss, tokens, len(round.members), plan.split, seconds, norm)
            progress.losses.append(loss)
            progress = replace(progress, position=(version.step, 0), report=report)
        placement.progress = replace(progress, version=version)
        spent = {member: part.seconds for member, part in parts.items()}
        placement.note_step(round, spent, {member: part.micro_batches for member, part in parts.items()})

    def _wait(self, round: Round, out_of_patience: bool) -> None:
        """These members cannot hold the model. They save it, and wait for another."""
        progress, shortage = self._placement.progress, printable(self._placement.shortage, 2000)
        limit, step = round.node.settings.stall_timeout, progress.version.step
        if not self._replication.hurry(round, None, progress.version, progress.losses):
            if self._replication.failures < ATTEMPTS:
                return time.sleep(IDLE_SECONDS / 10)
            saved = ""
        else:
            saved = f" Step {step} is saved." if step and self._replication.durable else ""
        if out_of_patience:
            raise Unanimous(RingletError(f"{shortage} No machine has joined in {limit:g} s.{saved}"))
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + REPORT_EVERY
            log.warning("%s%s Waiting up to %g s for another machine.", shortage, saved, limit)
        time.sleep(IDLE_SECONDS)
