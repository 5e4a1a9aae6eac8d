"""Drift and NaN: finding them, naming the machine, and mending what can be. There is no I/O here."""

from ringlet._log import log
from ringlet._state.summary import Summary, drifted
from ringlet._text import NAMES_SHOWN, listed
from ringlet._training.loop.agreement import Agreement
from ringlet._training.loop.phases import Phase
from ringlet._training.loop.ports import Peers, Replica
from ringlet._wire import Count, Packed


class Checkup(Packed, frozen=True):
    # The first few entries that are not finite, and how many there are.
    non_finite: list[str]
    count: Count
    # The step and the operation in it at which this member lately began to add NaN or infinities to sums.
    began: tuple[Count, Count] | None
    # Of the state's summary, if states are being compared.
    digest: bytes = b""


def healthiest(summaries: dict[str, Summary]) -> str:
    """A member whose state the others should have: a finite one, then the commonest, then the lowest rank."""

    def merit(member: str) -> tuple[bool, int]:
        own = summaries[member]
        return not own.non_finite, sum(not drifted(own, other) for other in summaries.values())

    return max(summaries, key=merit)


class DamageChecks:
    """One member's part in the checks of one loop."""

    def __init__(self, peers: Peers, replica: Replica) -> None:
        self._node, self._replica = peers.node, replica
        self.reset()

    def reset(self) -> None:
        """All members call it when they meet, so that they agree on when to look."""
        # The steps in a row whose sums were not finite: the last, and their count.
        self._last, self._streak = -1, 0
        self._began: tuple[int, int] | None = None
        # Whether the states were found finite after `_began`, as they are after a loss scaler's overflow.
        self._harmless = False
        self._reported = False

    def inspect(self, agreement: Agreement, step: int, own: int | None) -> None:
        """A sum of `step` was not finite. `own` is the operation in which this member's part was not."""
        self._streak, self._last = self._streak + 1 if step == self._last + 1 else 1, step
        if self._harmless or self._streak == 1:
            self._began, self._harmless = None, False
        if own is not None and self._began is None:
            self._began = step, own
        # A metric that is NaN at every step must not cost a pass over the state at every step.
        if not self._reported and self._streak.bit_count() == 1:
            self.look_for_nan(agreement, step)

    def look_for_nan(self, agreement: Agreement, step: int) -> None:
        checkups = agreement.gather(Phase.INSPECTION, self._checkup(self._replica.non_finite()), Checkup)
        if len({bool(checkup.count) for checkup in checkups.values()}) > 1:
            self.compare(agreement, step)
        else:
            self._judge(step, checkups)

    def compare(self, agreement: Agreement, step: int) -> None:
        """Members whose state differs take the best one."""
        while True:
            summary = self._replica.summary()
            own = self._checkup(summary.non_finite, summary.digest)
            checkups = agreement.gather(Phase.COMPARISON, own, Checkup)
            if len({(checkup.digest, bool(checkup.count)) for checkup in checkups.values()}) == 1:
                return self._judge(step, checkups)
            summaries = agreement.gather(Phase.COMPARISON, summary, Summary)
            source = healthiest(summaries)
            names = {member: _differing(each, summaries[source]) for member, each in summaries.items()}
            if agreement.spread({member: not differing for member, differing in names.items()}):
                break
        for member, differing in names.items():
            if differing:
                what = "was not finite" if summaries[member].non_finite else "had drifted"
                advice = "" if summaries[member].non_finite else ". Put what should differ in ringlet.Local"
                log.warning(
                    "by step %d the state of %s %s, in %s; it now has %s's%s",
                    *(step + 1, self._node.name(member), what, listed(differing)),
                    *(self._node.name(source), advice),
                )
        self._judge(step, {m: checkup for m, checkup in checkups.items() if checkups[source].count})

    def _checkup(self, non_finite: list[str], digest: bytes = b"") -> Checkup:
        return Checkup(non_finite[:NAMES_SHOWN], len(non_finite), self._began, digest)

    def _judge(self, step: int, checkups: dict[str, Checkup]) -> None:
        """Either all states are finite, or none is."""
        damaged = next((checkup for checkup in checkups.values() if checkup.count), None)
        reported, self._reported, self._harmless = self._reported, damaged is not None, damaged is None
        if damaged is None or reported:
            return
        began = {member: checkup.began for member, checkup in checkups.items() if checkup.began}
        if began:
            first = min(began.values())
            names = self._node.names(member for member in began if began[member] == first)
            origin = f"It began in step {first[0]} on {names}, which added NaN or infinity to a sum"
        else:
            origin = "No member added NaN or infinity to a sum, so it began in the update or before the start"
        log.warning(
            "after step %d no member's state is finite, in %s. %s. The last finite checkpoint, if there is "
            "one, is kept, and a restart resumes from it",
            *(step, listed(damaged.non_finite, damaged.count), origin),
        )


def _differing(own: Summary, best: Summary) -> list[str]:
    """Buffers are not compared, but one that holds NaN is damage all the same."""
    return drifted(own, best) or ([] if best.non_finite else own.non_finite)
