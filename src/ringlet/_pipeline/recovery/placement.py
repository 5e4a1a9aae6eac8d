"""Agreeing on a plan and on the weights to go on from, and moving the units to where the plan has them."""

import contextlib
import math
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ringlet._errors import PeerLost
from ringlet._group.runner import Runner
from ringlet._log import log
from ringlet._pipeline.host import Background, Host
from ringlet._pipeline.planning.estimate import Machine, Work, stage_seconds
from ringlet._pipeline.planning.pace import Paces
from ringlet._pipeline.planning.plan import Plan, size_in_words
from ringlet._pipeline.planning.planner import DoesNotFit, Planner
from ringlet._pipeline.progress import INITIAL, Progress
from ringlet._pipeline.recovery.inventory import Inventory, Stock
from ringlet._pipeline.recovery.replication import Replication
from ringlet._pipeline.recovery.saving import SAVE_EVERY
from ringlet._pipeline.running.attempts import Attempt, AttemptFailed, Unanimous
from ringlet._pipeline.stage import Part, Shard
from ringlet._text import printable

# Moves in a row that may fail while no member is lost.
TRIES = 5
# The group waits this long for a member to load its new units, and then trains on by the old plan.
LOADING_PATIENCE = 1.0
# After running out of memory, a member plans with this share of what the model was to take on it.
LESS_MEMORY = 0.8


class Placement:
    """Owns the run's progress and its plans. For the training thread only."""

    def __init__(
        self,
        host: Host,
        own: Machine,
        work: Work,
        identity: dict[str, str],
        shard: Shard,
        replication: Replication,
        on_plan: Callable[[Plan], object],
    ) -> None:
        self._own, self._work, self._identity = own, work, identity
        self._host, self._shard, self._snapshots = host, shard, host.snapshots
        self._replication, self._on_plan = replication, on_plan
        #: Its `run` is empty until the first inventory.
        self.progress = Progress("", INITIAL, INITIAL, [])
        #: The plan whose units are loaded, if all of them still are, and the one to move to.
        self.plan: Plan | None = None
        self.coming: Plan | None = None
        self.announced: Plan | None = None
        #: The step up to which this member's program has asked to train.
        self.goal = 0
        #: Why there is no plan, if these members cannot hold the model, and since when.
        self.shortage, self.short_since = "", 0.0
        # Of the latest inventory.
        self._runner: Runner | None = None
        self._members: tuple[str, ...] = ()
        self._tag = ""
        self._inventories: dict[str, Inventory] = {}
        # The step of a latecomer's checkpoint, which waits until the program asks to train that far.
        self._ahead = math.inf
        self._links: dict[str, int] = {}
        self._paces = Paces()
        self._loading: tuple[Plan, Background] | None = None
        self._failures = 0

    def tag(self, attempt: Attempt) -> str:
        """Names the inventory that still holds for this attempt's members, if one does."""
        holds = attempt.runner is self._runner and attempt.members == self._members
        return self._tag if holds and not len(self.progress.losses) < self._ahead <= self.goal else ""

    def take_inventory(self, attempt: Attempt) -> None:
        """Take stock after a loss or a join, and plan anew."""
        self._tag, shard, progress = "", self._shard, self.progress
        self._replication.reset()
        self._replication.saving.finish()
        # Each member starts with the next in rank, so that two rarely measure one link at once.
        rank = attempt.members.index(attempt.me)
        others = attempt.members[rank + 1 :] + attempt.members[:rank]
        self._links = {
            member: self._links.get(member) or self._host.measure_link(member) for member in others
        }
        own = Inventory(
            self._identity,
            replace(self._own, pace=self._paces.latest.get(attempt.me)),
            self._links,
            (attempt.runner is self._runner, len(progress.losses), progress.position)
            if progress.run
            else None,
            (shard.version, shard.units) if shard.version else None,
            list(self._snapshots.holdings().items()),
            self.goal,
        )
        inventories = self._inventories = attempt.gather(own, Inventory)
        standings = {member: each.standing for member, each in inventories.items() if each.standing}
        senior = max(standings, key=standings.__getitem__, default=None)
        attempt.require_equal({member: each.identity for member, each in inventories.items()}, senior)
        progress = self._agree(attempt, senior)
        if shard.version != progress.version:
            self._replication.saving.keep_live(self.progress.losses)
        if progress.version != self.progress.version:
            self._replication.copied = progress.version.step
        outcome = attempt.share(attempt.members[0], lambda: self._choose(running=bool(senior)), Plan | str)
        if isinstance(outcome, str) and not senior:
            raise Unanimous(DoesNotFit(printable(outcome, 2000)))
        self.progress, self._paces = progress, Paces()
        self._runner, self._members, self._tag = attempt.runner, attempt.members, attempt.tag
        intact = progress.plan and all(
            (held := inventories.get(stage.member))
            and held.live == (progress.version, stage.units)
            and stage.memory <= held.machine.limit
            for stage in progress.plan.working
        )
        self.plan, self.coming = progress.plan if intact else None, None
        if isinstance(outcome, Plan):
            self.shortage = ""
            self._announce(outcome)
        elif not intact:
            self.short_since = self.short_since if self.shortage else self._host.now()
            self.shortage = outcome

    def use_less_memory(self) -> None:
        """This member has run out. The next attempt makes a new plan."""
        own, plan = self._own, self.plan or self.coming
        planned = stage.memory if plan and (stage := plan.stage_of(own.member)) else own.limit
        limit = own.base + int(LESS_MEMORY * (min(planned, own.limit) - own.base))
        self._own, self._tag = replace(own, limit=limit), ""
        log.warning("this machine ran out of memory, so the plan is made again for %s", size_in_words(limit))

    def prepared(self) -> bool:
        """Whether this member could move without keeping the others waiting. It gets ready meanwhile."""
        if self._loading and not self._loading[1].done():
            return False
        if not (self.plan and self.coming) or (self._loading and self._loading[0] is self.coming):
            return True
        shard, units = self._shard, self.coming.units_of(self._own.member)
        streamed = self.coming.streamed_of(self._own.member)
        idle, initial = not self.plan.units_of(self._own.member), not self.progress.version.step

        def load(check: Callable[[], None]) -> None:
            shard.fetch(units, initial=initial)
            if idle:  # The others have no room for new units until they have let go of old ones.
                shard.keep(units, INITIAL)
                with contextlib.suppress(MemoryError):  # The move meets it again.
                    shard.load_frozen(units, streamed)

        self._loading = self.coming, self._host.background("ringlet-load", load)
        return self._loading[1].done(LOADING_PATIENCE)

    def move(self, attempt: Attempt) -> None:
        plan, shard, replication = self.coming, self._shard, self._replication
        assert plan is not None
        version, losses, units = self.progress.version, self.progress.losses, plan.units_of(attempt.me)
        if self._loading:
            self._loading[1].done(None)
        replication.reset()
        self.plan, self._loading, tag, self._tag = None, None, self._tag, ""
        live = shard.units if shard.version == version else []
        stored = [unit for unit in units if unit not in live and unit in replication.units and version.step]
        holders = replication.publish(attempt, version, stored, losses, None) if version.step else {}

        def load() -> tuple[str, dict[int, str]]:
            """What went wrong, and who gave each damaged unit."""
            started = self._host.now()
            try:
                sources = self._host.courier.fetch(version, stored, holders, attempt.check)
            except OSError as error:
                return f"{self._own.name} could not fetch the trained state: {error}", {}
            shard.fetch([unit for unit in units if unit not in live], initial=not version.step)
            shard.keep(units, version)
            shard.load_frozen(units, plan.streamed_of(attempt.me))
            if bad := [unit for unit in stored if not self._snapshots.read(version, unit, shard.load_state)]:
                return f"{self._own.name} has a damaged file", {unit: sources.get(unit, "") for unit in bad}
            for unit in set(units) - set(shard.units):
                shard.load_state(unit, None)
            log.info("loaded this machine's part in %.1f s", self._host.now() - started)
            return "", {}

        outcomes = attempt.conclude(load, tuple[str, dict[int, str]]).values()
        for unit in {unit for _, bad in outcomes for unit, source in bad.items() if source == attempt.me}:
            self._snapshots.set_aside(self._snapshots.path(version, unit), "another machine cannot read it")
        if failure := "; ".join(failure for failure, _ in outcomes if failure):
            self._failures += 1
            if self._failures >= TRIES:
                failure = printable(failure, 2000)
                raise Unanimous(PeerLost(f"The model cannot be loaded at step {version.step}: {failure}."))
            if self.progress.plan is None:  # An older checkpoint is a start like any other.
                self.progress = replace(self.progress, run="")
            raise AttemptFailed
        self.plan, self.coming, self._tag, self._failures = plan, None, tag, 0
        self.progress = replace(self.progress, plan=plan)
        self._paces.begin()

    def note_step(self, attempt: Attempt, parts: Mapping[str, Part]) -> None:
        """Plan anew if the members' speeds have turned out otherwise."""
        plan, predicted = self.plan, {}
        if plan is None or self.coming or len(attempt.members) == 1:
            return
        for stage in plan.working:
            part, machine = parts[stage.member], self._inventories[stage.member].machine
            usual = part.own_tokens / max(part.micro_batches, 1) if plan.capacity else 1
            predicted[stage.member] = part.micro_batches * stage_seconds(stage, machine, self._work, usual)
        if not (gain := self._paces.add({member: part.seconds for member, part in parts.items()}, predicted)):
            return

        def improve() -> Plan | None:
            # A program may train in several calls, so at least as many steps are expected as it has made.
            made = self.progress.version.step
            return self._planner(self._paces.latest).improve(
                plan, self._work.split, max(self.goal - made, made), gain
            )

        if better := attempt.share(attempt.members[0], improve, Plan | None):
            self._paces.lengthen()
            self._announce(better)

    def retreat(self) -> bool:
        """After a step that is not finite. A lower rate cannot mend weights that have already diverged."""
        version = self.progress.version
        if not self.progress.new_rate or version != self.progress.origin:
            return False
        self._replication.reset()
        self._replication.saving.finish()
        if (record := self._snapshots.folder(version) / "run.json").exists():
            self._snapshots.set_aside(record, "its weights have diverged")
        self._shard.keep((), INITIAL)
        self.progress, self._tag = replace(self.progress, run=""), ""
        return True

    def close(self) -> None:
        if self._loading:
            self._loading[1].cancel(LOADING_PATIENCE)

    def _agree(self, attempt: Attempt, senior: str | None) -> Progress:
        """On the step and the weights to go on from."""
        stock = Stock(self._inventories, self._replication.units)
        progress = Progress("", INITIAL, INITIAL, [])
        if senior:
            progress = attempt.share(senior, lambda: self.progress, Progress)
        if version := stock.ahead_of(progress):
            progress = stock.resume(attempt, progress, version, self._snapshots, self.progress.losses)
        else:
            progress = stock.go_back(progress)
        self._ahead = stock.next_after(len(progress.losses))
        return replace(progress, run=progress.run or attempt.tag)

    def _choose(self, *, running: bool) -> Plan | str:
        try:
            return self._planner({}).choose(self._work.split, running=running)
        except DoesNotFit as error:
            return str(error)

    def _planner(self, paces: Mapping[str, float]) -> Planner:
        inventories = self._inventories
        machines = [
            replace(s.machine, pace=paces.get(m, None if paces else s.machine.pace))
            for m, s in inventories.items()
        ]
        links = {
            (source, member): bits
            for member, each in inventories.items()
            for source, bits in each.links.items()
        }
        return Planner(self._work, machines, links)

    def _announce(self, plan: Plan) -> None:
        def layout(plan: Plan) -> object:
            parts = [(stage.member, stage.units, stage.recompute, stage.streamed) for stage in plan.stages]
            return plan.split, plan.capacity, parts

        plan = replace(plan, saves_every=SAVE_EVERY * self._snapshots.durable)
        previous, self.coming, self.announced = self.announced, plan, plan
        if previous is None or layout(previous) != layout(plan):
            log.info("%s", plan)
            self._on_plan(plan)
