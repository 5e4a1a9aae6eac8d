"""What one node knows about whether the others are alive.

A peer is *dead* on proof alone. It is *suspected* once dead, or once its host has been silent for
`silence` seconds, or once its host answers but its process has not for `stall` seconds. A held GIL looks
like a stopped process, which is why the second limit is the long one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

PROBE_INTERVAL = 2.0
# A dial that began just before a path came back must time out before the next can succeed.
REDIAL_TIME = 4.0


@dataclass(slots=True)
class _Peer:
    up: bool
    # While down: when the host last answered.
    contact: float
    # Since when an answer from the process is overdue: its link is down, or a ping is outstanding.
    overdue: float | None = None
    probed: float = -math.inf
    # When its link last returned from a silence.
    returned: float = -math.inf
    # How it died, if it has.
    death: str = ""
    # Whether a silence came first, in which another device may have taken its address.
    died_in_silence: bool = False


class Liveness:
    def __init__(self, silence: float, stall: float) -> None:
        self.silence = silence
        self.stall = stall
        self.now = 0.0
        self._peers: defaultdict[str, _Peer] = defaultdict(lambda: _Peer(False, self.now, self.now))
        # The peers with a link and no answer overdue. Every event looks at the rest, who are few.
        self._sound: set[str] = set()

    def link_up(self, peer: str) -> None:
        if not self.dead(peer):
            state = self._peers[peer]
            # The links that one cut breaks do not reach `silence` together. This one may be just short of
            # it, while another, which returns next, is past it. `contact` cannot tell how long it was down,
            # as the host answers a dial just before the link is up.
            was_cut = not state.up and self.quiet_for(peer) >= self.silence / 4
            self._peers[peer] = _Peer(True, self.now, returned=self.now if was_cut else state.returned)
            self._sound.add(peer)

    def link_down(self, peer: str, silent_for: float) -> None:
        state = self._peers[peer]
        self._sound.discard(peer)
        state.up = False
        state.contact = self.now - silent_for
        if state.overdue is None or state.overdue > state.contact:
            state.overdue = state.contact

    def host_answered(self, peer: str) -> None:
        self._peers[peer].contact = self.now

    def died(self, peer: str, how: str) -> None:
        state = self._peers[peer]
        self._sound.discard(peer)
        if not state.death:
            state.death, state.died_in_silence = how, self.silent(peer)
        state.up = False

    def forget(self, peer: str) -> None:
        self._peers.pop(peer, None)
        self._sound.discard(peer)

    def heard(self, peer: str) -> None:
        state = self._peers[peer]
        if state.up:
            state.overdue = None
            self._sound.add(peer)

    def probe(self, peer: str) -> bool:
        """Whether to ping `peer` now. At most one ping is outstanding."""
        state = self._peers[peer]
        if not state.up or state.overdue is not None or self.now - state.probed < PROBE_INTERVAL:
            return False
        state.overdue = state.probed = self.now
        self._sound.discard(peer)
        return True

    def doubtful(self, peers: frozenset[str]) -> list[str]:
        """Those of `peers` that have no link, or owe an answer."""
        return sorted(peers - self._sound)

    def connected(self) -> tuple[str, ...]:
        return tuple(peer for peer, state in self._peers.items() if state.up)

    def up(self, peer: str) -> bool:
        return peer in self._peers and self._peers[peer].up

    def dead(self, peer: str) -> bool:
        return peer in self._peers and bool(self._peers[peer].death)

    def quiet_for(self, peer: str) -> float:
        """For how long an answer has been overdue."""
        state = self._peers[peer]
        if state.death:
            return math.inf
        return 0.0 if state.overdue is None else self.now - state.overdue

    def silent(self, peer: str) -> bool:
        state = self._peers[peer]
        return not state.up and self.now - state.contact >= self.silence

    def may_be_asleep(self, peer: str) -> bool:
        """Whether a peer that seems dead is still worth waiting for, where nothing else can be done."""
        state = self._peers[peer]
        return state.died_in_silence and self.now - state.contact < self.stall

    def healing(self, peers: Iterable[str]) -> bool:
        """Whether one of `peers` is just back from a silence, so that more may follow."""
        since = self.now - max(self.silence / 2, REDIAL_TIME)
        return any(self._peers[peer].returned > since for peer in peers if peer in self._peers)

    def suspected(self, peer: str) -> bool:
        return self.quiet_for(peer) >= self.stall or self.silent(peer)

    def trouble(self, peer: str) -> str:
        """What is wrong with a peer that is not answering, as the rest of a sentence about it."""
        state = self._peers[peer]
        if state.death:
            return state.death
        seconds = f"{self.quiet_for(peer):.0f} s"
        if state.up:
            return f"has not answered for {seconds}, though its host does (stopped, or holding the GIL)"
        return f"has been unreachable for {seconds}"
