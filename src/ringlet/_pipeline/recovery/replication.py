"""Keeping a recent copy of every unit's trained state on a second machine, and in every checkpoint folder."""

from collections.abc import Callable, Set
from enum import IntEnum

from ringlet._log import log
from ringlet._pipeline.host import Background, Host
from ringlet._pipeline.planning.estimate import Work
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import INITIAL, Version
from ringlet._pipeline.recovery.saving import SAVE_EVERY, Saving
from ringlet._pipeline.running.attempts import Attempt
from ringlet._pipeline.stage import Shard
from ringlet._wire import Count

# Between two copies, training has the link and the disk to itself for this many times as long as one takes.
REST = 15
LONGEST_REST = 300.0
# On a fast link that would wear out a disk, so copies keep to this rate, or else to that of the saves.
DISK_BYTES_PER_SECOND = 5e6
# A checkpoint folder also keeps the version before the newest, if a version is no larger than this.
SMALL_BYTES = 1 << 30
# An attempt waits this long for a copy that training has paused for.
PATIENCE = 0.2


class Copy(IntEnum):
    """How a member's part in the latest copy stands."""

    RESTING = 0
    #: The slowest link sets the interval, so a copy begins once every member has rested.
    RESTED = 1
    #: Any one member's `checkpoint_every` is enough.
    WANTED = 2
    BUSY = 3
    FAILED = 4


class Replication:
    """The old copy stays until the new one is whole everywhere. For the training thread only."""

    def __init__(self, host: Host, work: Work, shard: Shard, every: int | None) -> None:
        self._host, self._snapshots, self._every = host, host.snapshots, every
        self.saving = Saving(host, work, shard)
        #: The units that training changes.
        self.units = [number for number, unit in enumerate(work.units) if unit.state_bytes]
        self._nbytes = sum(unit.state_bytes for unit in work.units)
        #: The latest version that these members have copied.
        self.whole = INITIAL
        #: The step that a loss would take the run back to.
        self.copied = 0
        #: Copies in a row that did not arrive.
        self.failures = 0
        self._pending: Version | None = None
        self._work: Background | None = None
        self._due_at, self._hurried = 0.0, False
        # The members that the latest copy does not count on, as they are leaving.
        self._leavers: Set[str] = set()

    def reset(self) -> None:
        """The members or the plan have changed, so a new copy is due. What has arrived stays."""
        if self._work:
            self._work.cancel()
        self.saving.reset()
        self.whole, self._pending, self._work, self._due_at = INITIAL, None, None, 0.0
        self.failures, self._leavers = 0, set()

    def on_disk(self) -> list[Version]:
        """The versions of which this member's disk has every unit."""
        return [version for version, units in self._snapshots.holdings().items() if units == self.units]

    def state(self, step: int) -> Copy:
        try:
            if self._work and not self._work.done(PATIENCE * self._hurried):
                return Copy.BUSY
        except OSError as error:
            log.warning("the copy of step %d did not arrive: %s", (self._pending or self.whole).step, error)
            return Copy.FAILED
        since = step - (self._pending or self.whole).step
        if since > 0 and self._every:
            passed = step // self._every > (step - since) // self._every
            return Copy.WANTED if passed else Copy.RESTING
        return Copy.RESTED if since > 0 and self._host.now() >= self._due_at else Copy.RESTING

    def note(self, states: list[Copy]) -> bool:
        """Take in every member's `state`, and say whether a copy should begin."""
        if Copy.BUSY in states:
            return False
        if self._pending and Copy.FAILED not in states:
            older = [version for version in self.on_disk() if version.step < self._pending.step]
            keeps_two = self._snapshots.durable and self._nbytes <= SMALL_BYTES
            self._snapshots.prune(self._pending, older[-1:] if keeps_two else ())
            self.whole, self.copied = self._pending, self._pending.step
        self._pending = self._work = None
        self.failures = self.failures + 1 if Copy.FAILED in states else 0
        return Copy.FAILED in states or Copy.WANTED in states or set(states) == {Copy.RESTED}

    def expect_to_lose(self, leavers: Set[str]) -> None:
        """The next copy gives the first of the other members all that it will need."""
        if leavers != self._leavers:
            self.reset()
            self._leavers = leavers

    def hurry(self, attempt: Attempt, plan: Plan | None, version: Version, losses: list[float]) -> bool:
        """Whether `version` is whole. If not, its copy goes ahead of an older one."""
        if version not in (self.whole, self._pending):
            if self._work:
                self._work.cancel()
            self.begin(attempt, plan, version, losses)
        self._hurried = version != self.whole
        return version == self.whole

    def begin(self, attempt: Attempt, plan: Plan | None, version: Version, losses: list[float]) -> None:
        """A checkpoint folder gets every unit. Without one, a stage gets those of the stage before."""
        started, snapshots = self._host.now(), self._snapshots
        wanted = self.units if snapshots.durable else []
        if plan and plan.split == "pipeline" and attempt.runner.membership.terms.elastic and not wanted:
            order = [stage.member for stage in plan.stages]
            if attempt.me in order and len(order) > 1:
                before = plan.units_of(order[order.index(attempt.me) - 1])
                wanted = [unit for unit in before if unit in self.units]
        stayers = [member for member in attempt.members if member not in self._leavers]
        if self._leavers and stayers[:1] == [attempt.me]:
            kept = {unit for member in stayers for unit in plan.units_of(member)} if plan else ()
            wanted = [unit for unit in self.units if unit in wanted or unit not in kept]
        holders = self.publish(attempt, version, wanted, losses, plan)
        others, writing = set(wanted) - set(self.saving.live(version)), self.saving.writing

        def work(check: Callable[[], None]) -> None:
            self._host.courier.fetch(version, others, holders, check)
            if writing:
                writing.done(None)
            snapshots.sync(version)
            now, wear = self._host.now(), min(self._nbytes / DISK_BYTES_PER_SECOND, SAVE_EVERY)
            self._due_at = now + min(max(REST * (now - started), wear), LONGEST_REST)

        self._pending, self._work, self._hurried = version, self._host.background("ringlet-copy", work), False

    def publish(
        self, attempt: Attempt, version: Version, wanted: list[int], losses: list[float], plan: Plan | None
    ) -> dict[str, list[int]]:
        """Write and serve what this member has in memory and anyone wants. Returns what each one serves."""
        saving, live = self.saving, self.saving.live(version)
        lacking = attempt.gather([unit for unit in wanted if unit not in live], list[Count])
        units = set(live) & set(wanted).union(*lacking.values())
        if units or wanted:
            saving.write(version, sorted(units), losses, plan)
        units.update(self._snapshots.holdings().get(version, ()))
        self._host.courier.offer(version, units, saving.writing.wait if saving.writing else lambda: None)
        return attempt.gather(sorted(units), list[Count])

    def close(self, losses: list[float]) -> None:
        """Write this member's own units to its checkpoint folder. It needs no other member."""
        if self._work:
            self._work.cancel()
        self.saving.keep_live(losses if self._snapshots.durable else [])
