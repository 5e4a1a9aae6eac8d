"""One member's part in a run: its program's calls, each made in as many attempts as it takes."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ringlet._errors import RingletError
from ringlet._pipeline.host import Host
from ringlet._pipeline.planning.estimate import Machine, Work
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import Position, Progress, Report, Stopped, Wish
from ringlet._pipeline.recovery.placement import Placement
from ringlet._pipeline.recovery.replication import Replication
from ringlet._pipeline.running.attempts import Attempt, Attempts
from ringlet._pipeline.running.director import Call, Director, Receiver, Task
from ringlet._pipeline.stage import Stage
from ringlet._telemetry.report import Course

_ACTIVITIES = {
    Task.SAVE: "saving a checkpoint",
    Task.EVALUATE: "validating",
    Task.GENERATE: "generating",
    Task.GATHER: "collecting the result",
}


class Run:
    """Owns the group's loop and the host's snapshots. For one thread. Making one agrees on a plan.

    A newcomer's program starts from the top, and a call that the group has already made returns None.
    Once the host's brake is pulled, a call hands this member's state over and raises `Stopped`.
    """

    def __init__(
        self,
        host: Host,
        stage: Stage,
        own: Machine,
        work: Work,
        identity: dict[str, str],
        checkpoint_every: int | None,
        on_plan: Callable[[Plan], object],
    ) -> None:
        """`identity` has what must be equal on all members."""
        self._host, self._shard = host, stage.shard
        self._replication = Replication(host, work, stage.shard, checkpoint_every)
        self._placement = Placement(host, own, work, identity, stage.shard, self._replication, on_plan)
        self._director = Director(host, stage, self._placement, self._replication)
        self._attempts = Attempts(host.peers, host.steps(identity))
        self._position: Position = (0, 0)
        self._closed = False
        try:
            while self._placement.announced is None:
                self._attempt(None)
        except BaseException:
            self.close()
            raise

    @property
    def plan(self) -> Plan:
        assert self._placement.announced is not None
        return self._placement.announced

    @property
    def progress(self) -> Progress:
        return self._placement.progress

    def train(self, count: int) -> Iterator[Report]:
        self._placement.goal = count
        while True:
            report = self.progress.report
            if report and self._position[0] < report.step <= count:
                self._position = report.step, 0
                yield report
            elif len(self.progress.losses) < count:
                self._attempt(Call(Task.TRAIN, self._position))
            else:
                break
        self._call(Call(Task.SAVE, self._position))

    def evaluate(self) -> float | None:
        loss: float | None = self._call(Call(Task.EVALUATE, self._position))
        return loss

    def generate(self, prompt: list[int], most: int, stop: list[int]) -> list[int] | None:
        tokens: list[int] | None = self._call(Call(Task.GENERATE, self._position, prompt, most, stop))
        return tokens

    def gather(self, write: Callable[[str, Any], object] | None) -> bool:
        return bool(self._call(Call(Task.GATHER, self._position), Receiver(write) if write else None))

    def deliver(self, write: Callable[[], str], *, wanted: bool) -> dict[str, str]:
        """See to it that the result is written, and return where each member has put it.

        `write` makes one call to `gather`, and returns the place, or nothing if it came too late. It is
        called if this member has `wanted` the result, or if it is the first of a group in which none has.
        """
        me, place = self._host.peers.node.id, ""
        while True:
            try:
                self._call(Call(Task.SAVE, self._position))
                if wanted and not place:
                    place = write()
                else:
                    self.gather(None)
                answer = place if wanted else None
                places: dict[str, str] | None = self._call(Call(Task.ROLL_CALL, self._position), None, answer)
            except (RingletError, Stopped):
                if not place:
                    raise
                return {me: place}
            if places and all(places.values()):
                return places
            wanted = wanted or (places == {} and me == self.plan.stages[0].member)

    def saved(self) -> tuple[int, dict[int, Path]]:
        """The run's latest step that is whole on this member's disk, with its units' files. Or else 0."""
        version, units = self.progress.newest(self._replication.on_disk()), self._replication.units
        return version.step, {unit: self._host.snapshots.path(version, unit) for unit in units}

    def leave(self) -> None:
        """Hand this member's state over, if it is still in the group and has any."""
        brake = self._host.brake
        if not (self._attempts.closed or brake.gave_up or brake.at_stake is None) and brake.press(Wish.LEAVE):
            with contextlib.suppress(Stopped):
                while True:
                    self._attempt(None)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._host.show(None, len(self.progress.losses), Course())
        if not self._host.close():
            return  # An attempt is still running, and may be changing the weights.
        try:
            self._attempts.close()
            self._placement.close()
            self._replication.close(self.progress.losses)
        finally:
            self._host.courier.withdraw()
            self._host.snapshots.close()
            self._shard.keep((), self.progress.version)

    def _call(self, call: Call, receiver: Receiver | None = None, answer: str | None = None) -> Any:
        result = None
        while self.progress.position <= call.position:
            result = self._attempt(call, receiver, answer)
        self._position = call.position[0], call.position[1] + 1
        return result

    def _attempt(self, call: Call | None, receiver: Receiver | None = None, answer: str | None = None) -> Any:
        def body(attempt: Attempt) -> Any:
            return self._host.shield(lambda: self._director.direct(attempt, call, receiver, answer))

        self._show(call)
        try:
            result = self._attempts.run(body, self._placement.use_less_memory)
        except RingletError:
            if self._host.brake.gave_up:
                raise Stopped from None
            raise
        self._show(None)
        return result

    def _show(self, call: Call | None) -> None:
        placement, losses, made = self._placement, self.progress.losses, self.progress.version.step
        if self._host.brake.wish:
            activity = "saving the last step"
        elif placement.plan is None:
            activity = "waiting for a machine with more memory" if placement.shortage else "loading layers"
        elif made < len(losses):
            activity = f"replaying step {made + 1:,}, to get back to step {len(losses):,}"
        else:
            activity = _ACTIVITIES.get(call.task, "") if call else ""
        plan = placement.plan or placement.coming
        own = plan and plan.stage_of(self._host.peers.node.id)
        course = Course(placement.goal or None, losses[-1] if losses else None, activity)
        self._host.show(f"{own.holds} on {own.device}" if own else "", len(losses), course)
