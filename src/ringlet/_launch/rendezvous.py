"""The launchers of one job. They stay linked from launch to launch, and form a fixed group for each."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from ringlet._errors import PeerLost, RingletError
from ringlet._launch import endpoints
from ringlet._launch.obstacles import REMEDY
from ringlet._launch.states import LauncherState, LaunchResult, Resources, StateTable
from ringlet._launch.world import Machine, World
from ringlet._membership.view import MAX_MEMBERS, Terms, View
from ringlet._network import platform
from ringlet._network.interfaces import local_addresses
from ringlet._network.transport import speed
from ringlet._node.formation import form, wait_and_explain
from ringlet._node.node import Node, NodeOptions
from ringlet._settings import Settings
from ringlet._text import printable

# Launchers are never busy, so one is given up sooner than a member that trains.
STALL_TIMEOUT = 30.0

Check = Callable[[], None]


def launcher_settings(keywords: dict[str, Any], prefix: str, suffix: str = "") -> Settings:
    """The settings of `join`, with a group name that the commands' own groups never have."""
    if "stall_timeout" not in keywords and not os.environ.get("RINGLET_STALL_TIMEOUT", "").strip():
        keywords = keywords | {"stall_timeout": STALL_TIMEOUT}
    settings = Settings.resolve(**keywords)
    return dataclasses.replace(settings, name=f"{prefix}.{settings.name}{suffix}", family=settings.name)


class _AlreadyRunning(Exception):
    pass


class Rendezvous:
    """Owns a launcher's node, and meets the other launchers for each launch. For one thread at a time.

    A launch has `least` to `most` launchers. If those differ, it takes all who appear together.
    With `exclusive`, there is one launch at a time under this name, and a launcher that is not in it waits.
    With `backend`, the options that put the commands on ringlet's links, it looks for no addresses.
    """

    def __init__(
        self, settings: Settings, least: int, most: int, *, exclusive: bool = False, backend: str = ""
    ) -> None:
        self._terms = Terms(size=most if least == most else None, least=least, primary=settings.primary)
        self._most, self._exclusive, self._backend = min(most, MAX_MEMBERS), exclusive, backend
        self._node = node = Node(settings, NodeOptions(offline=most == 1, family=settings.family))
        self._states = StateTable(node)
        # The latest launch's group.
        self._view: View | None = None
        # The launchers known to be of this job. Others may be left from an earlier job of the same name.
        self._same_job: set[str] = set()
        speed.serve(node.connector)
        try:
            node.start()
        except BaseException:
            node.close()
            raise

    def meet(
        self,
        processes: int,
        accelerated: bool,
        check: Check = lambda: None,
        prepare: Callable[[World], None] = lambda world: None,
    ) -> World:
        """Leave the last launch, and enter the next. `check` is called while waiting, and may raise.

        `prepare` may listen on this launcher's ports. No launcher returns before all have been through it.

        Raises `JoinTimeout`, `PeerLost` if a launcher goes before the launch begins, and `RingletError` if
        the machines have no addresses in common, or differ in `backend`.
        """
        self.leave()
        node, wish = self._node, os.environ.get("MASTER_PORT", "")
        port = int(wish) if wish.isdecimal() and len(wish) <= 5 and int(wish) < 1 << 16 else None
        loopback = self._most == 1 or all(address.loopback for address in node.transport.local)
        with endpoints.reserve_ports(1 + processes, port, loopback=loopback) as ports:
            own_resources = Resources(ports, accelerated, self._most, platform.SYSTEM, self._backend)
            launch, members = self._enter(own_resources, check)
            states = self._collect(members, "resources", check)
            resources = [state.resources for state in states if state.resources]
            self._check_backends(members, resources)
            if self._backend:
                return self._world_without_addresses(launch, members, resources)
            trials = node.thread.run(lambda: self._try_addresses(members, resources), check)
            hosts = {member: trial.hosts for member, trial in trials.items()}
            self._states.publish(
                reached={member: tuple(ips) for member, ips in hosts.items()},
                reaches_store=not (members[0] in trials and trials[members[0]].blocked),
            )
            states = self._collect(members, "reached", check)
        ips = self._choose_addresses(members, [state.reached or {} for state in states])
        rank = members.index(node.id)
        if (own := next(iter(local_addresses([ips[rank]])), None)) is None:
            raise RingletError(f"The others reach this machine at {printable(ips[rank])}, which it has lost.")
        hosts[node.id] = {ips[rank]: own.host}
        machines = tuple(
            Machine(member, node.name(member), hosts.get(member, {}).get(ip, ip), theirs, state.reaches_store)
            for member, ip, theirs, state in zip(members, ips, resources, states, strict=True)
        )
        world = World(launch, machines, rank, own.interface)
        prepare(world)
        self._states.publish(ready=True)
        self._collect(members, "ready", check)
        return world

    def report(self, result: LaunchResult) -> None:
        """Tell the others how this launcher's commands ended."""
        self._states.publish(result=result)

    def results(self, world: World) -> dict[str, LaunchResult | None]:
        """How the others' commands ended, or None while they run. A launcher that vanishes has failed."""
        with self._node.lock:
            return {member: self._result(member, world.id) for member in world.others}

    def spares(self, world: World) -> set[str]:
        """The launchers of this job that are not in the launch."""
        with self._node.lock:
            return self._states.linked().keys() - world.others

    def final_result(self) -> LaunchResult | None:
        """The result with which another launcher has declared the job over, if one has."""
        with self._node.lock:
            results = [s.result for member, s in self._states.latest.items() if member in self._same_job]
        return next((result for result in results if result and result.final), None)

    @property
    def name(self) -> str:
        """This launcher, as the others should hear of it."""
        info = self._node.transport.info
        return f"{info.host} (pid {info.pid})"

    def leave(self) -> None:
        node = self._node
        if membership := node.membership():
            node.post(membership.leave)
            deadline = time.monotonic() + node.settings.stall_timeout
            node.wait(lambda: node.membership() is None or time.monotonic() > deadline)
        self._states.publish(present=False)

    def close(self) -> None:
        self._node.close()

    def _enter(self, resources: Resources, check: Check) -> tuple[str, tuple[str, ...]]:
        """Form a group, again and again if this launcher is one too many."""
        node, states = self._node, self._states
        deadline = time.monotonic() + node.settings.timeout
        while True:
            self._form(deadline, check)
            entered = node.search().entered
            assert entered is not None
            self._view = view = entered.view
            self._same_job |= set(view.members) - {node.id}
            states.publish(
                launch=view.group, present=True, resources=resources, reached=None, ready=None, result=None
            )
            first = self._collect(view.members[:1], "resources", check)[0].resources
            assert first is not None
            if node.id in view.members[: first.most]:
                return view.group, view.members[: first.most]
            self._collect(view.members[: first.most], "resources", check)
            self.leave()

    def _form(self, deadline: float, check: Check) -> None:
        node = self._node

        def busy() -> list[str]:
            """The launchers that are still in a launch. A group formed now would leave them out."""
            former = self._view.members if self._view else ()
            others = self._states.linked().items()
            present = {m: s for m, s in others if s.present and (self._exclusive or m in former)}
            self._same_job.update(member for member, state in present.items() if not state.result)
            return list(present)

        def check_still_wanted() -> None:
            check()
            if self._exclusive and busy() and not node.search().pledged:
                raise _AlreadyRunning

        while True:
            with node.lock:
                names = node.names(busy())
            if names:
                patience = round(max(deadline - time.monotonic(), 0.1), 1)
                wait_and_explain(node, lambda: not busy(), patience, f"{names} to end the launch", check)
            with contextlib.suppress(_AlreadyRunning):
                return form(node, self._terms, max(round(deadline - time.monotonic()), 1), check_still_wanted)

    def _collect(self, members: Sequence[str], field: str, check: Check) -> list[LauncherState]:
        """Wait until each of these members has set `field` in its state for this launch."""
        assert self._view is not None
        node, launch = self._node, self._view.group
        deadline = time.monotonic() + node.settings.stall_timeout

        def complete() -> list[LauncherState] | None:
            latest = [self._states.of(member, launch) for member in members]
            late = [m for m, state in zip(members, latest, strict=True) if getattr(state, field) is None]
            for member in late:
                if trouble := self._trouble(member):
                    raise PeerLost(f"{node.name(member)} {trouble}")
            if late and time.monotonic() > deadline:
                raise PeerLost(f"{node.names(late)} joined, but did not go on")
            return None if late else latest

        return node.wait(complete, check)

    def _check_backends(self, members: Sequence[str], resources: Sequence[Resources]) -> None:
        for member, theirs in zip(members, resources, strict=True):
            if theirs.backend != self._backend:
                there, here = (
                    printable(text or "no --backend", 100) for text in (theirs.backend, self._backend)
                )
                raise RingletError(
                    f"{self._node.name(member)} was started with {there}, and this machine with {here}. "
                    "Give every machine the same --backend and --compression."
                )

    def _world_without_addresses(
        self, launch: str, members: Sequence[str], resources: Sequence[Resources]
    ) -> World:
        """Each machine's host is only where this launcher has a link to it."""
        node, (loopback, *_) = self._node, local_addresses([endpoints.LOOPBACK])
        machines = tuple(
            Machine(member, node.name(member), node.member(member).address or endpoints.LOOPBACK, theirs)
            for member, theirs in zip(members, resources, strict=True)
        )
        return World(launch, machines, members.index(node.id), loopback.interface)

    async def _try_addresses(
        self, members: Sequence[str], resources: Sequence[Resources]
    ) -> dict[str, endpoints.Trial]:
        node = self._node
        if self._on_one_machine(members):
            return {}
        trials = {
            member: endpoints.try_addresses(node, peer, theirs.ports[0], measure=probers[0] == node.id)
            for member, theirs in zip(members, resources, strict=True)
            if member != node.id and (peer := node.mesh.peer(member))
            for probers in [self._probers(member, members)]
        }
        return dict(zip(trials, await asyncio.gather(*trials.values()), strict=True))

    def _choose_addresses(
        self, members: Sequence[str], reports: Sequence[dict[str, tuple[str, ...]]]
    ) -> list[str]:
        if self._on_one_machine(members):
            return [endpoints.LOOPBACK] * len(members)
        node, ips = self._node, []
        for member in members:
            seen = {m: reports[members.index(m)].get(member, ()) for m in self._probers(member, members)}
            if (ip := endpoints.choose_address(list(seen.values()))) is None:
                facts = [f"{node.name(m)} reaches {', '.join(ips) or 'none'}" for m, ips in seen.items()]
                raise RingletError(
                    f"No address of {node.name(member)} can be dialled by all the other machines, which "
                    f"Gloo, NCCL and MLX need: {printable('; '.join(facts), 1000)}. Check its firewall, or "
                    f"put the machines on one network. {REMEDY}."
                )
            ips.append(ip)
        return ips

    def _probers(self, member: str, members: Sequence[str]) -> list[str]:
        """The launchers that dial `member`: those on other machines. The first also measures speeds."""
        place = members.index(member)
        return [m for m in (*members[place:], *members[:place]) if not self._on_one_machine([m, member])]

    def _on_one_machine(self, members: Sequence[str]) -> bool:
        node = self._node
        peers = [node.mesh.peer(member) for member in members if member != node.id]
        machines = {peer.contact.machine for peer in peers if peer}
        return len(machines | ({node.transport.info.machine} if node.id in members else set())) == 1

    def _result(self, member: str, launch: str) -> LaunchResult | None:
        state, name = self._states.of(member, launch), self._node.name(member)
        if state.result:
            return state.result
        if trouble := self._trouble(member):
            return LaunchResult(1, f"the launcher on {name} {trouble}")
        return None if state.present else LaunchResult(1, f"{name} has left the launch")

    def _trouble(self, member: str) -> str:
        if member == self._node.id:
            return ""
        health = self._node.health(member)
        return health.trouble if health.quiet_for >= self._node.settings.stall_timeout else ""
