"""How fast the members really are. A laptop heats up, and its owner starts other programs."""

from collections import defaultdict
from collections.abc import Mapping

# Speeds are judged over this many steps and seconds at least. Each new plan doubles the seconds.
LEAST_STEPS = 2
LEAST_SECONDS, MOST_SECONDS = 5.0, 600.0
# The cuts move between the same members only to save this share of a step.
LEAST_GAIN = 0.03
# A plan's first step also pays for allocations. So it is judged alone, and only to mend a bad first cut.
LEAST_FIRST_SECONDS, LEAST_FIRST_GAIN = 0.5, 0.1


class Paces:
    """Every member feeds it the same figures, so all come to the same result in the same attempt."""

    def __init__(self) -> None:
        #: Each member's time over the time that was predicted for it, in the latest full window.
        self.latest: dict[str, float] = {}
        self._window = LEAST_SECONDS
        self.begin()

    def begin(self) -> None:
        """Under a new plan."""
        self._first = True
        self._restart()

    def _restart(self) -> None:
        self._steps = 0
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._predicted: defaultdict[str, float] = defaultdict(float)

    def lengthen(self) -> None:
        self._window = min(2 * self._window, MOST_SECONDS)

    def add(self, spent: Mapping[str, float], predicted: Mapping[str, float]) -> float | None:
        """If this step completes a window: the share of a step that a new plan must save by its figures."""
        self._steps += 1
        for member in predicted:
            self._spent[member] += spent[member]
            self._predicted[member] += predicted[member]
        first, self._first = self._first, False
        longest = max(self._spent.values())
        if not first and (self._steps < LEAST_STEPS or longest < self._window):
            return None
        paces = {member: self._spent[member] / total for member, total in self._predicted.items() if total}
        self._restart()
        if first and (longest < LEAST_FIRST_SECONDS or self._window > LEAST_SECONDS):
            return None
        self.latest = paces
        return LEAST_FIRST_GAIN if first else LEAST_GAIN
