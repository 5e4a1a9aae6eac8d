"""The paths to one peer: which of them work, how fast they are, and which one data should take."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ringlet._log import log
from ringlet._network.interfaces import dialable
from ringlet._network.routes import Route, interface_of, is_direct
from ringlet._network.transport import speed
from ringlet._network.transport.connector import Connector
from ringlet._network.transport.dial import DialTarget, dial
from ringlet._network.transport.peer import Peer
from ringlet._network.transport.speed import Speed
from ringlet._network.transport.transport import Connection, Transport

# Seconds for the peer's kernel to accept, and as long again for its process, which may be busy, to answer.
CHECK_WAIT = 1.0
# Seconds for its kernel to accept on a route that has never worked, while operations may be waiting.
HURRIED_WAIT = 0.25
CHOICE_WAIT = 2.0
MAX_ROUTES = 48
MAX_PATHS = 8
MAX_FAILURES = 3
# Speeds closer than this may differ by noise alone.
MARGIN = 1.5
# A path that seems this many times slower than another really is slower.
NOISE = 3
# A link is striped over at most this many paths, each of which must add this much of a path's speed.
MAX_STRIPED = 4
WORTH_STRIPING = 0.35
# Seconds until paths that showed no gain together are tried again. Each wait is twice the last.
FIRST_TRIAL_WAIT, LONGEST_TRIAL_WAIT = 3.0, 600.0


class _Ends(NamedTuple):
    """The interfaces that a route joins. The peer's is empty if its address does not tell."""

    ours: str
    theirs: str


class Paths:
    """Checks and measures the routes to one peer, and sets `peer.preferred` and `peer.further`.

    Routes that join the same two interfaces are one path, of which only one route is measured. For the
    node's thread only.
    """

    def __init__(self, transport: Transport, connector: Connector, peer: Peer) -> None:
        self._transport, self._connector, self.peer = transport, connector, peer
        self._addresses: object = None
        self._ends: dict[Route, _Ends] = {}
        self._alive: set[Route] = set()
        self._failures: dict[Route, int] = {}
        # The best speed that each route has shown: other traffic can only make a path look slower.
        self._speeds: dict[Route, Speed] = {}
        # The routes that were measured to gain together.
        self._striped: list[Route] = []
        self._next_trial, self._trial_wait = math.inf, FIRST_TRIAL_WAIT
        # The routes that have worked at some time.
        self.familiar: set[Route] = set()

    def refresh(self) -> bool:
        """Follow the addresses of both ends, and say whether they have changed."""
        peer, local = self.peer, self._transport.local
        if self._addresses == (local, peer.interfaces):
            return False
        self._addresses = local, peer.interfaces
        own = {address.ip for address in local}
        self._ends = {
            route: _Ends(interface_of(route, local), peer.interface_at(route.host))
            for route in peer.routes(self._transport)[:MAX_ROUTES]
            if route.host not in own
        }
        self._alive &= self._ends.keys()
        self._failures.clear()
        self.familiar = (self.familiar | {target.route for target in peer.proven}) & self._ends.keys()
        return True

    @property
    def plain(self) -> bool:
        """Whether there is nothing to choose, whichever routes work."""
        theirs = {interface for _, interface in self.peer.interfaces}
        return len(theirs) <= 1 and len({ends.ours for ends in self._ends.values()}) <= 1

    @property
    def diallable(self) -> bool:
        return self.plain or bool(self._alive)

    def routes(self) -> list[Route]:
        return [] if self.plain else [r for r in self._ends if self._failures.get(r, 0) < MAX_FAILURES]

    def missing(self) -> list[Route]:
        """The dead routes that may come up with no change of address, such as an unplugged cable."""
        local = self._transport.local
        dead = [route for route in self.routes() if route not in self._alive]
        return [route for route in dead if route in self.familiar or is_direct(route, local)]

    def unmeasured(self) -> list[Route]:
        paths = self._paths()
        return [route for route in paths if route not in self._speeds] if len(paths) > 1 else []

    def best(self) -> Speed | None:
        return self._speeds.get(self.peer.preferred) if self.peer.preferred else None

    def slowest(self) -> int | None:
        return min(filter(None, map(self._bits, self._paths())), default=None)

    def is_detour(self, connection: Connection) -> bool:
        """Whether a link would be much better off on the preferred route, or with the further ones."""
        best, route, further = self.best(), connection.route, self.peer.further
        # One attempt for each choice, so that a path which will not connect does not end epoch after epoch.
        if further and connection.tried is not further and self._transport.info.id < connection.info.id:
            return {route, *(each.route for each in connection.further)} != {self.peer.preferred, *further}
        if best is None:
            return False
        if route is None:
            # The peer dialled it, so all that is known is whether it could have chosen badly.
            same = (connection.local_host, connection.remote_host) == (best.local_host, best.remote_host)
            return not same and best.slower > MARGIN * (self.slowest() or best.slower)
        if route not in self._ends:
            return False
        alike = [r for r in self._speeds if self._alike(r, self._ends[route])]
        twins = [route] if route in self._speeds else alike
        return best.slower > MARGIN * max(map(self._bits, twins), default=0)

    async def check(self, route: Route, hurry: bool) -> bool:
        """Find out whether a route works, at the cost of a few packets."""
        assert self.peer.info is not None
        loop, works = asyncio.get_running_loop(), False
        wait = HURRIED_WAIT if hurry and route not in self.familiar else CHECK_WAIT
        with contextlib.suppress(OSError):
            async with asyncio.timeout(wait) as limit:

                def accepted(target: DialTarget) -> None:
                    if not limit.expired():
                        limit.reschedule(loop.time() + CHECK_WAIT)

                targets = [DialTarget(route, self.peer.info.data_port)]
                (await dial(targets, self.peer.tag, on_accepted=accepted)).sock.close()
                works = route in self._ends
        if works:
            if route in self._speeds and route not in self._alive and route not in self._striped:
                # It is back, and the last trial may have been held without it.
                self._next_trial, self._trial_wait = time.monotonic(), FIRST_TRIAL_WAIT
            self._alive.add(route)
            self.familiar.add(route)
            self.peer.takes_data = True
        else:
            self._alive.discard(route)
        return works

    async def measure(self) -> None:
        """Measure the new paths, and the runner-up again if noise may explain the gap."""
        for route in self.unmeasured():
            await self._measure(route)
        ranking = sorted(self._paths(), key=self._bits, reverse=True)
        if len(ranking) > 1 and 1.1 < self._bits(ranking[0]) / max(self._bits(ranking[1]), 1) < NOISE:
            await self._measure(ranking[1])
        self.choose()

    def stripes_due(self) -> bool:
        return time.monotonic() >= self._next_trial

    async def measure_stripes(self) -> None:
        """Find out whether other paths gain beside the best. Shares are equal, so slow ones would not."""
        best, info, self._next_trial = self.peer.preferred, self.peer.info, math.inf
        if not (best and info and info.compiled and self._transport.info.compiled):
            return
        bits, striped, shown, doubtful = self._bits(best), [best], 0.0, False

        async def together(*routes: Route) -> float:
            return await speed.measure_together(self._connector, self.peer, routes, bits)

        for route in sorted(self._paths(), key=self._bits, reverse=True) if bits < speed.CEILING else ():
            # A change of addresses during a measurement may have taken routes away.
            ends = [self._ends.get(each) for each in (*striped, route)]
            apart = all(ends) and all(len(set(names)) == len(ends) for names in zip(*ends, strict=True))
            if apart and NOISE * self._bits(route) > bits and len(striped) < MAX_STRIPED:
                with contextlib.suppress(OSError):
                    # The job's traffic may slow this, and whatever came next would look like a gain.
                    shown = shown or max(await together(best), bits)
                    more = await together(*striped, route)
                    if more > shown * (1 + WORTH_STRIPING / len(striped)):
                        striped, shown = [*striped, route], more
                doubtful |= route not in striped
        # A job's start is a busy time, in which paths can look no better together than alone.
        if doubtful and len(striped) == 1:
            self._next_trial = time.monotonic() + self._trial_wait
            self._trial_wait = min(2 * self._trial_wait, LONGEST_TRIAL_WAIT)
        self._striped = striped if len(striped) > 1 else []
        self.choose()

    async def measure_best(self) -> Speed | None:
        """Measure, in one direction, the path that data takes."""
        route = self.peer.preferred
        if route:
            await self._measure(route, both=False)
            return self.best()
        with contextlib.suppress(OSError):
            return await speed.measure(self._connector, self.peer, both=False)
        return None

    async def rank_addresses(self, tier: Callable[[str], int], *, measure: bool) -> dict[str, str]:
        """For programs that cannot pick an interface: the peer's addresses that work by the routing table.

        Each maps to its spelling on this machine. Lower tiers come first, and then faster addresses.
        """
        # A link-local address may lie behind any interface, and a Mac has one on each of its many tunnels.
        # So only the one in use is tried, on the interface where it is known to be.
        hosts = {ip: ip for ip in self.peer.contact.ips if not ip.startswith("fe80:")}
        if "%" in self.peer.address:
            hosts[self.peer.address.partition("%")[0]] = self.peer.address
        found = await asyncio.gather(*map(self._default_route, hosts.values()))
        routes = {ip: route for ip, route in zip(hosts, found, strict=True) if route}
        rivals = [route for ip, route in routes.items() if tier(ip) == min(map(tier, routes))]
        if measure and len(rivals) > 1:
            for route in rivals:
                await self._measure(route)

        def order(ip: str) -> tuple[int, float]:
            in_use = routes[ip].host == self.peer.address
            return tier(ip), -max(self._bits(routes[ip]), 1) * (MARGIN if in_use else 1)

        return {ip: routes[ip].host for ip in sorted(routes, key=order)}

    def choose(self) -> None:
        peer, paths = self.peer, self._paths()
        peer.preferred = max(paths, key=self._bits, default=None)
        striped = self._striped if peer.preferred in self._striped else []
        further = tuple(route for route in striped if route in paths and route != peer.preferred)
        if further != peer.further:
            peer.further = further

    async def _default_route(self, ip: str) -> Route | None:
        """Only the peer's own answer counts: docker0 has the same address on every machine."""
        targets = [DialTarget(Route(h), self.peer.contact.port) for h in dialable(ip, self._transport.local)]
        with contextlib.suppress(OSError):
            answer = await dial(targets, self.peer.tag, head_start=0)
            answer.sock.close()
            return answer.target.route
        return None

    def _bits(self, route: Route) -> int:
        return self._speeds[route].slower if route in self._speeds else 0

    def _alike(self, route: Route, ends: _Ends) -> bool:
        other = self._ends.get(route)
        return other is not None and other.ours == ends.ours and ends.theirs in ("", other.theirs)

    def _paths(self) -> list[Route]:
        alive = [route for route in self.routes() if route in self._alive]
        alive.sort(key=lambda route: (not self._ends[route].theirs, ":" in route.host))
        paths: list[Route] = []
        for route in alive:
            if not any(self._alike(path, self._ends[route]) for path in paths):
                paths.append(route)
        # Where several of its interfaces are on one network, Linux answers ARP for each on all of them.
        # Only an IPv6 address is then sure to lead to its own.
        ours = Counter(self._ends[path].ours for path in paths)
        paths += [r for r in alive if ":" in r.host and ours[self._ends[r].ours] > 1 and r not in paths]
        return paths[:MAX_PATHS]

    async def _measure(self, route: Route, both: bool = True) -> None:
        try:
            result = await speed.measure(self._connector, self.peer, route, both=both)
        except OSError as error:
            log.debug("cannot measure the path to %s at %s: %s", self.peer.label, route.host, error)
            self._alive.discard(route)
            self._failures[route] = self._failures.get(route, 0) + 1
            return
        if before := self._speeds.get(route):
            out = max(before.out, result.out) if both else before.out
            result = result._replace(out=out, back=max(before.back, result.back))
        self._speeds[route] = result


async def choose_now(transport: Transport, connector: Connector, peer: Peer) -> None:
    """Set the preferred route to a peer that is outside the group, within a short time."""
    if peer.info is None or peer.info.machine == transport.info.machine:
        return
    paths = Paths(transport, connector, peer)
    paths.refresh()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(CHOICE_WAIT):
            await asyncio.gather(*(paths.check(route, hurry=True) for route in paths.routes()))
            await paths.measure()
    paths.choose()
