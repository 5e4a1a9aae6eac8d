"""What members do when they meet: at the start, and whenever one is admitted. There is no I/O here.

They tell each other how far their states and checkpoints are, go on from the furthest, and compare programs.
"""

from ringlet._errors import MismatchError
from ringlet._log import log
from ringlet._text import printable
from ringlet._training.loop import resuming
from ringlet._training.loop.agreement import Agreement
from ringlet._training.loop.phases import Phase
from ringlet._training.loop.ports import Checkpoint, LoopProgress, Peers, Replica
from ringlet._wire import Packed


class Standing(Packed, frozen=True):
    # Of the state in memory.
    progress: LoopProgress
    # Only from a member that has not yet trained in this loop.
    checkpoint: Checkpoint | None
    fingerprint: bytes
    # Why its checkpoint does not fit, as the rest of a sentence about it.
    refusal: str = ""


def choose(standings: dict[str, Standing]) -> tuple[str, Checkpoint | None]:
    """The member to go on from, with its checkpoint unless that is its state in memory."""
    furthest = max(standings, key=lambda m: (bool(standings[m].progress.run), standings[m].progress.step))
    saved = {member: standing.checkpoint for member, standing in standings.items() if standing.checkpoint}
    source = resuming.latest(saved, standings[furthest].progress)
    return (source, saved[source]) if source else (furthest, None)


class Meetings:
    """One member's part in the meetings of one loop."""

    def __init__(self, peers: Peers, replica: Replica, count: int) -> None:
        self._node, self._replica, self._count = peers.node, replica, count
        self._checkpoint: Checkpoint | None = None
        self._refusal = ""
        # The machines that are known to differ, each with what does.
        self._warned: set[tuple[str, str]] = set()

    def prepare(self) -> None:
        """Read this member's checkpoint before any other member waits for it."""
        try:
            self._checkpoint = self._replica.newest_checkpoint()
        except MismatchError as error:
            self._refusal = str(error)

    def meet(self, agreement: Agreement, *, admission: bool) -> int:
        """Returns the step to go on at, with the same state on every member.

        After an `admission` the states are the same already, unless a checkpoint takes them forward.
        """
        replica, level = self._replica, admission
        lost_step, lost_source = 0, ""
        while True:
            own = Standing(replica.progress, self._checkpoint, replica.fingerprint(), self._refusal)
            standings = agreement.gather(Phase.MEETING, own, Standing)
            if not any(each.progress.run for each in standings.values()):  # Else no file is needed.
                agreement.settle_refusals({member: each.refusal for member, each in standings.items()})
                standings = {member: each for member, each in standings.items() if not each.refusal}
            self._compare_programs(standings)
            source, checkpoint = choose(standings)
            if (level and not checkpoint) or self._go_on_from(agreement, source, checkpoint, standings):
                break
            level, step = False, (checkpoint or standings[source]).progress.step
            lost_step, lost_source = max((lost_step, lost_source), (step, source))
        if lost_step > replica.progress.step:
            log.warning(
                "%s was lost before it had passed on step %d, so the group goes on at step %d",
                *(self._node.name(lost_source), lost_step, replica.progress.step),
            )
        if checkpoint:
            self._announce(source, checkpoint, standings)
        self._tell_of_unused_checkpoint()
        self._checkpoint, self._refusal = None, ""
        return replica.progress.step

    def _go_on_from(
        self, agreement: Agreement, source: str, checkpoint: Checkpoint | None, standings: dict[str, Standing]
    ) -> bool:
        """Returns False if the members that had that state are gone."""
        replica, saved = self._replica, self._checkpoint
        goal = checkpoint.progress if checkpoint else standings[source].progress
        if checkpoint and saved and (saved.progress, saved.finite) == (goal, checkpoint.finite):
            replica.load_checkpoint()
        digests = agreement.gather(Phase.MEETING, replica.digest(), bytes)
        if source not in digests:
            return False
        holds = {member: digest == digests[source] for member, digest in digests.items()}
        if holds[self._node.id]:
            replica.progress = LoopProgress(goal.step, goal.run or digests[source].hex()[:16])
        return agreement.spread(holds)

    def _compare_programs(self, standings: dict[str, Standing]) -> None:
        differing: dict[str, list[str]] = {}
        for member, standing in standings.items():
            name = self._node.name(member)
            what = (
                "" if member == self._node.id else "; ".join(self._replica.differences(standing.fingerprint))
            )
            if what and (name, what) not in self._warned:
                self._warned.add((name, what))
                differing.setdefault(what, []).append(name)
        for what, names in differing.items():
            log.warning("this machine and %s do not run the same job: %s", ", ".join(names), what)

    def _announce(self, source: str, checkpoint: Checkpoint, standings: dict[str, Standing]) -> None:
        step, held = checkpoint.progress.step, max(each.progress.step for each in standings.values())
        notes = []
        if overridden := self._replica.overridden():
            notes.append(f"It overrides this program's settings: {'; '.join(overridden)}")
        if not checkpoint.finite:
            notes.append("It holds NaN or infinities, and no member has a checkpoint that does not")
        if step >= self._count:
            notes.append(
                f"No step of the {self._count} is left. To start afresh, give checkpoint= another directory"
            )
        resuming.announce(step, held, checkpoint.path, self._node.name(source), notes)

    def _tell_of_unused_checkpoint(self) -> None:
        saved, progress = self._checkpoint, self._replica.progress
        if self._refusal:
            log.warning("this process goes on at the group's step %d, as it %s", progress.step, self._refusal)
        if saved is None or (
            saved.progress.step <= progress.step and resuming.is_of_run(saved, progress.run)
        ):
            return
        why = "is of a run that began with another state" if saved.finite else "holds NaN or infinities"
        log.warning(
            "%s, of step %d, %s. It is kept, and this process goes on at the group's step %d",
            *(printable(saved.path, 500), saved.progress.step, why, progress.step),
        )
