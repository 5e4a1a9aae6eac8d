"""How fast the members really are. A laptop heats up, and its owner starts other programs."""

from collections import defaultdict
from collections.abc import Mapping

# Speeds are judged over this many steps and seconds at least. Each new plan doubles the seconds.
LEAST_STEPS = 2
LEAST_SECONDS, MOST_SECONDS = 5.0, 600.0


class Paces:
    """Every member feeds it the same figures, so all come to the same result in the same attempt."""

    def __init__(self) -> None:
        #: Each member's time over the time that was predicted for it, in the latest full window.
        self.latest: dict[str, float] = {}
        self._window = LEAST_SECONDS
        self.restart()

    def restart(self, *, warm: bool = False) -> None:
        """The first step of a plan pays for allocations, so it does not count."""
        self._steps = 0 if warm else -1
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._predicted: defaultdict[str, float] = defaultdict(float)

    def lengthen(self) -> None:
        self._window = min(2 * self._window, MOST_SECONDS)

    def add(self, spent: Mapping[str, float], predicted: Mapping[str, float]) -> bool:
        """Whether this step completes a window."""
        self._steps += 1
        for member in predicted if self._steps else ():
            self._spent[member] += spent[member]
            self._predicted[member] += predicted[member]
        if self._steps < LEAST_STEPS or max(self._spent.values()) < self._window:
            return False
        self.latest = {
            member: self._spent[member] / total for member, total in self._predicted.items() if total
        }
        self.restart(warm=True)
        return True
