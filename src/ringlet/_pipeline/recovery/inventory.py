"""What members tell each other when they meet, and which of their weights they go on from."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from ringlet._log import log
from ringlet._pipeline.planning.estimate import Machine
from ringlet._pipeline.progress import INITIAL, Position, Progress, Report, Version
from ringlet._pipeline.recovery.snapshots import Snapshots
from ringlet._pipeline.running.attempts import Attempt, AttemptFailed
from ringlet._training.loop import resuming
from ringlet._training.loop.ports import Checkpoint, LoopProgress
from ringlet._wire import Count, Packed

Holding = tuple[Version, list[Count]]


class Inventory(Packed, frozen=True):
    identity: dict[str, str]
    machine: Machine
    #: Bits a second from each other member.
    links: dict[str, Count]
    #: Whether it has been in every attempt since its last inventory, and the steps and position that it knows
    #: of. None if it has no progress.
    standing: tuple[bool, Count, Position] | None
    #: The units in its memory, and on its disk.
    live: Holding | None
    stored: list[Holding]
    #: The step up to which its program has asked to train.
    goal: Count


class Source(Packed, frozen=True):
    """What a member knows of a version that the group resumes from."""

    losses: list[float]
    settings: dict[str, str]
    place: str


class Stock:
    """The versions that the members have between them. All members make the same calls."""

    def __init__(self, inventories: Mapping[str, Inventory], units: Collection[int]) -> None:
        self._inventories, held = inventories, defaultdict[Version, set[int]](set)
        for inventory in inventories.values():
            for version, some in filter(None, (inventory.live, *inventory.stored)):
                held[version].update(some)
        self._whole = sorted(version for version, some in held.items() if some.issuperset(units))
        self._furthest = max(held, default=INITIAL).step

    def next_after(self, step: int) -> float:
        """The least later step that is whole."""
        return min((version.step for version in self._whole if version.step > step), default=math.inf)

    def ahead_of(self, progress: Progress) -> Version | None:
        """A run that is under way goes forward only as far as its program has asked to train."""
        goal = max(each.goal for each in self._inventories.values()) if progress.run else math.inf
        checkpoints = {
            v: Checkpoint(LoopProgress(v.step), True, "") for v in self._whole if 0 < v.step <= goal
        }
        return resuming.latest(checkpoints, LoopProgress(len(progress.losses), progress.run))

    def go_back(self, progress: Progress) -> Progress:
        """To the run's newest whole version, which is its present one unless a member took a part away."""
        version = progress.newest(self._whole)
        if version.step < progress.version.step:
            log.warning("going back from step %d to the copy of step %d", len(progress.losses), version.step)
        elif self._furthest and not progress.run:
            log.warning(
                "these machines have only a part of step %d, so the run starts afresh", self._furthest
            )
        return replace(progress, version=version)

    def resume(
        self, attempt: Attempt, progress: Progress, version: Version, snapshots: Snapshots, known: list[float]
    ) -> Progress:
        """`known` are the losses of this member's own run so far."""
        own, live = None, self._inventories[attempt.me].live
        if record := snapshots.record(version):
            own = Source(record.losses, record.settings, str(snapshots.folder(version)))
        elif live and live[0] == version and len(known) >= version.step:
            own = Source(known[: version.step], {}, "memory")
        sources = attempt.gather(own, Source | None)  # type: ignore[arg-type]
        if not (member := next((member for member in sources if sources[member]), None)):
            raise AttemptFailed  # The damaged files have been set aside.
        source, step, notes = sources[member], version.step, []
        if self._furthest > step and not progress.run:
            notes.append(f"The steps up to {self._furthest} are lost, as these machines have only a part")
        if changes := snapshots.changes(source.settings):
            notes.append(f"The run goes on with another {changes}")
        resuming.announce(step, len(progress.losses), source.place, attempt.node.name(member), notes)
        new_rate = bool(snapshots.changes(source.settings, ["lr"]))
        progress = replace(progress, origin=version, version=version, losses=source.losses, new_rate=new_rate)
        if not progress.run:
            return progress
        # The programs are in `train`, and learn of it as a machine does that has missed steps.
        split = progress.plan.split if progress.plan else ""
        report = Report(step, source.losses[-1], 0, len(attempt.members), split, 0.0, math.nan)
        return replace(progress, position=(step, 0), report=report)
