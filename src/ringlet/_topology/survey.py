"""A survey of the links, as the first member of a view leads it: one probe at a time, within a budget."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from ringlet._membership.view import Members, View
from ringlet._topology.prober import Path
from ringlet._topology.ring_order import Pair, Tiers, arrange, hops
from ringlet._wire import Packed

# Seconds after which no further probe starts, except those that confirm a new ring.
BUDGET = 2.5
CONFIRMATION_BUDGET = 1.0
# A hop counts as slow once it has been found so this often.
CONFIRMATIONS = 3
SCAN_WAIT = 2.0
PROBE_WAIT = 8.0
# With fewer machines every ring has the same links.
FEWEST_TO_ARRANGE = 4
# With more, two machines that find all their links alike speak for the rest.
MOST_TO_MEASURE_ALL = 8


class ProbeRequest(Packed, frozen=True, tag=1):
    """Measure the paths to `probe`, or without one, scan those to `members`."""

    ticket: int
    members: Members = ()
    # Those that cannot dial the receiver.
    adopted: Members = ()
    probe: str = ""


class Findings(Packed, frozen=True, tag=2):
    ticket: int
    paths: list[Path]
    unmeasured: Members
    undiallable: Members


def tiers_of(machines: Mapping[str, str], paths: Iterable[Path]) -> Tiers:
    speeds: dict[Pair, float] = {}
    fallbacks: dict[Pair, float] = {}
    for path in paths:
        pair = Pair(machines.get(member, "") for member in path.members)
        if len(pair) == 2 and "" not in pair and (bits := path.bits_per_second or 0) > speeds.get(pair, 0):
            speeds[pair], fallbacks[pair] = bits, path.fallback or bits
    return Tiers(machines, speeds, fallbacks)


class Survey:
    _tickets = itertools.count()

    def __init__(
        self, send: Callable[[Members, ProbeRequest], None], view: View, machines: Mapping[str, str]
    ) -> None:
        self._send, self._view, self._machines = send, view, machines
        self._awaited: dict[tuple[str, int], asyncio.Future[None]] = {}
        self._findings: dict[str, Findings] = {}
        self._probes: Counter[Pair] = Counter()
        self._deadline = 0.0

    @property
    def paths(self) -> list[Path]:
        """One for each pair. Where both ends have found one, that of the end which does the dialling."""
        found = [path for findings in self._findings.values() for path in findings.paths]
        found.sort(key=lambda path: path.members[0] == self._dialler(*path.members))
        return list({Pair(path.members): path for path in found}.values())

    @property
    def unfinished(self) -> bool:
        return any(findings.unmeasured for findings in self._findings.values())

    def take(self, sender: str, findings: Findings) -> None:
        if (awaited := self._awaited.get((sender, findings.ticket))) and not awaited.done():
            self._findings[sender] = findings
            awaited.set_result(None)

    async def run(self, explore: bool) -> bool:
        """Returns whether there is a better ring. `explore` is for a view with new members."""
        await self._scan(dict.fromkeys(self._view.members, ()))
        adopted: dict[str, Members] = {}
        for member, findings in self._findings.items():
            for other in findings.undiallable:
                if member < other and other in self._machines:
                    adopted[other] = (*adopted.get(other, ()), member)
        await self._scan(adopted)

        self._deadline = time.monotonic() + BUDGET
        choices = [(member, other) for member, f in self._findings.items() for other in f.unmeasured]
        neighbours = set(hops(self._view.ring))
        for member, other in sorted(choices, key=lambda pair: Pair(pair) not in neighbours):
            await self._probe(member, other)
        if explore:
            await self._explore()
        return await self._confirm()

    async def _explore(self) -> None:
        """Measure all links of one machine after another, each time of the one least like those before."""
        rest = list({machine: member for member, machine in self._machines.items()}.values())
        count = len(rest)
        centres: list[str] = []
        while count >= FEWEST_TO_ARRANGE and rest and time.monotonic() < self._deadline:
            tiers = tiers_of(self._machines, self.paths)
            if count > MOST_TO_MEASURE_ALL and len(centres) == 2 and tiers.slowest == 1:
                return
            centres.append(max(rest, key=lambda m: min((tiers.of(m, c) for c in centres), default=0)))
            rest.remove(centre := centres[-1])
            for other in rest:
                if not tiers.is_measured(centre, other):
                    await self._probe_pair(centre, other)

    async def _confirm(self) -> bool:
        """Probe the hops that speak against the present ring again, as they may only have been unlucky."""
        ring = self._view.ring
        self._deadline = time.monotonic() + CONFIRMATION_BUDGET
        while True:
            tiers = tiers_of(self._machines, self.paths)
            better = set(hops(arrange(ring, tiers)))
            dropped = [hop for hop in hops(ring) if hop not in better]
            doubtful = [hop for hop in dropped if tiers.of(*hop) > 1 and self._probes[hop] < CONFIRMATIONS]
            if not doubtful or time.monotonic() >= self._deadline:
                return bool(dropped)
            for hop in doubtful:
                await self._probe_pair(*hop)

    def _dialler(self, one: str, other: str) -> str:
        low, high = sorted((one, other))
        return high if low in self._findings and high in self._findings[low].undiallable else low

    async def _scan(self, adopted: Mapping[str, Members]) -> None:
        requests = {
            member: ProbeRequest(next(self._tickets), self._view.members, adopted[member])
            for member in adopted
        }
        await asyncio.gather(*(self._ask(member, request, SCAN_WAIT) for member, request in requests.items()))

    async def _probe_pair(self, one: str, other: str) -> None:
        await self._probe(*((one, other) if self._dialler(one, other) == one else (other, one)))

    async def _probe(self, member: str, other: str) -> None:
        self._probes[Pair((member, other))] += 1
        # One that has not answered the scan is stopped or very busy.
        if time.monotonic() < self._deadline and {member, other} <= self._findings.keys():
            await self._ask(member, ProbeRequest(next(self._tickets), probe=other), PROBE_WAIT)

    async def _ask(self, member: str, request: ProbeRequest, patience: float) -> None:
        answered = self._awaited[member, request.ticket] = asyncio.Future[None]()
        self._send((member,), request)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await answered
