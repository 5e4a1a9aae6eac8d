"""Writing this member's own units to its own disk. That needs no link, so it can be frequent."""

from collections.abc import Callable, Iterable
from enum import IntEnum

from ringlet._log import log
from ringlet._pipeline.host import Background, Host
from ringlet._pipeline.planning.estimate import Work
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import INITIAL, Version
from ringlet._pipeline.stage import Shard

SAVE_EVERY = 60
# A disk that is too slow for that writes for one part in so many of the time.
DISK_SHARE = 4
# The units that wait in memory to be written take what the plan leaves free, within these bounds.
LEAST_HELD, MOST_HELD = 32 << 20, 1 << 30


class Save(IntEnum):
    RESTING = 0
    DUE = 1
    BUSY = 2


class Saving:
    """All members save the same step, so that together they have all of it. For the training thread only."""

    def __init__(self, host: Host, work: Work, shard: Shard) -> None:
        self._host, self._shard, self._snapshots = host, shard, host.snapshots
        self._sizes = {number: unit.state_bytes for number, unit in enumerate(work.units) if unit.state_bytes}
        #: The latest write. Its files exist once it is done.
        self.writing: Background | None = None
        self._written, self._due_at, self._slow = INITIAL, host.now() + SAVE_EVERY, False
        # The versions that these members have saved and not copied, the oldest first.
        self._saves: list[Version] = []

    def reset(self) -> None:
        """A member that has gone may not have finished the latest save, so the one before it stays."""
        self._saves.clear()

    def state(self, version: Version) -> Save:
        if self.writing and not self.writing.done():
            return Save.BUSY
        due = self._snapshots.durable and version != self._written and self._host.now() >= self._due_at
        return Save.DUE if due else Save.RESTING

    def note(self, states: list[Save], plan: Plan, version: Version, losses: list[float]) -> None:
        """Take in every member's `state`."""
        if Save.BUSY in states:
            return
        while len(self._saves) > 1:
            self._snapshots.remove(self._saves.pop(0))
        if Save.DUE in states and self._snapshots.durable and version != self._written:
            self.write(version, self.live(version), losses, plan)
            self._saves.append(version)

    def live(self, version: Version) -> list[int]:
        """The units of `version` in memory that training changes."""
        return [unit for unit in self._shard.units if unit in self._sizes and self._shard.version == version]

    def write(self, version: Version, units: Iterable[int], losses: list[float], plan: Plan | None) -> None:
        """A unit is written at once if there is no room for a copy of it, or no plan."""
        self.finish()
        host, snapshots, started = self._host, self._snapshots, self._host.now()
        self._written, self._saves = version, [saved for saved in self._saves if saved != version]
        room, held = self._room(plan), {}
        snapshots.begin(version, losses)
        for unit in (unit for unit in units if not snapshots.path(version, unit).exists()):
            if self._sizes[unit] <= room:
                room, held[unit] = room - self._sizes[unit], self._shard.capture(unit, copy=True)
            else:
                snapshots.write(version, unit, self._shard.capture(unit, copy=False))

        def work(check: Callable[[], None]) -> None:
            while held:
                snapshots.write(version, *held.popitem())
            snapshots.sync(version)
            interval = max(SAVE_EVERY, DISK_SHARE * (host.now() - started))
            if interval > SAVE_EVERY and snapshots.durable and not self._slow:
                self._slow = True
                log.warning("this disk is slow, so the layers are saved only every %.0f s", interval)
            self._due_at = started + interval

        self.writing = host.background("ringlet-save", work)

    def keep_live(self, losses: list[float]) -> None:
        """Before the units in memory are dropped. Another member may have the rest of their step."""
        version = self._shard.version
        if version and 0 < version.step <= len(losses) and (units := self.live(version)):
            self.write(version, units, losses, None)
        self.finish()

    def finish(self) -> None:
        if writing := self.writing:
            writing.wait()
            self.writing = None
            writing.done()

    def _room(self, plan: Plan | None) -> int:
        if not (own := plan and plan.stage_of(self._host.peers.node.id)):
            return 0
        free = MOST_HELD if own.device.startswith("cuda") else own.limit - own.memory
        return min(max(free, LEAST_HELD), MOST_HELD)
