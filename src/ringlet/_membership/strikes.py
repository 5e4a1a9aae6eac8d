"""The failures of one member's data links since it last completed an operation."""

from collections.abc import Collection
from typing import NamedTuple

# A data link is bad once it has failed this often, over at least the silence limit.
STRIKES = 3
# The first retry is immediate. Later ones wait, or a refused link would end epochs as fast as they begin.
FIRST_WAIT = 0.1
LONGEST_WAIT = 1.0


class _Failures(NamedTuple):
    times: int
    first: float
    last: float
    how: str


class Strikes:
    def __init__(self, silence: float) -> None:
        self._silence = silence
        self._links: dict[str, _Failures] = {}

    def add(self, peer: str, how: str, now: float) -> None:
        before = self._links.get(peer, _Failures(0, now, now, how))
        self._links[peer] = _Failures(before.times + 1, before.first, now, how)

    def clear(self) -> None:
        self._links.clear()

    def keep_only(self, members: Collection[str]) -> None:
        self._links = {peer: link for peer, link in self._links.items() if peer in members}

    def bad(self) -> dict[str, str]:
        """How each bad link fails."""
        return {
            peer: link.how
            for peer, link in self._links.items()
            if link.times >= STRIKES and link.last - link.first >= self._silence
        }

    def may_retry(self, now: float) -> bool:
        return all(
            now >= link.last + min(FIRST_WAIT * (link.times - 1), LONGEST_WAIT)
            for link in self._links.values()
        )
