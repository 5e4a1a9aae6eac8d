"""Asks every node for its report, and puts the reports together into jobs, for `ringlet status`."""

import asyncio
import contextlib
from typing import Self

from msgspec import Struct

from ringlet._diagnosis.directory import KnownNode, NodeDirectory
from ringlet._membership.view import Members
from ringlet._network.profile import NodeProfile
from ringlet._network.security.cluster_key import ClusterKey
from ringlet._network.security.tls import WrongKey
from ringlet._network.transport.node_info import WrongVersion, tag_of
from ringlet._network.transport.stream import Stream
from ringlet._settings import Settings
from ringlet._telemetry import queries
from ringlet._telemetry.report import Event, Load, Report
from ringlet._telemetry.stats import Metrics

SEARCH_INTERVAL = 3.0
# Seconds within which nodes answer an mDNS query.
FIRST_ANSWERS = 0.7
ANSWER_LIMIT = 2.5
LONGEST_STOP = 86_400.0


class MemberStatus(Struct):
    id: str
    name: str
    address: str
    profile: NodeProfile
    # None if it did not answer.
    metrics: Metrics | None
    load: Load | None
    # Why the others wait for it, or nothing if they do not.
    awaited: str
    # The part of a model that it trains, if it says.
    stage: str = ""


class Hop(Struct):
    """A link of the ring, between two indices of `members`."""

    source: int
    target: int
    bits_per_second: int | None
    interfaces: tuple[str, str]


class JobStatus(Struct):
    name: str
    state: str
    group: str
    epoch: int
    elastic: bool
    wanted: int
    step: int | None
    steps_per_second: float | None
    members: list[MemberStatus]
    ring: list[Hop]
    events: list[Event]
    steps: int | None = None
    loss: float | None = None
    # None while the job is held up.
    seconds_left: float | None = None
    activity: str = ""


class ClusterStatus(Struct):
    jobs: list[JobStatus]
    # Sentences on the nodes and hosts that could not be asked.
    notes: list[str]


Answers = list[tuple[KnownNode, Report]]


class StatusCollector:
    """Keeps finding nodes while it is entered, on one event loop. `collect` asks them all afresh."""

    def __init__(self, settings: Settings) -> None:
        """Raises `RingletError` if the cluster key cannot be read."""
        self._directory = NodeDirectory("ringlet-status", settings, ClusterKey.load(settings.open))
        self._directory.interval = SEARCH_INTERVAL
        # The nodes with another key or version, by tag. A try leaves a warning in its log, so each gets one.
        self._refusals: dict[str, str] = {}

    async def __aenter__(self) -> Self:
        await self._directory.start()
        await asyncio.gather(self._directory.search_this_machine(), asyncio.sleep(FIRST_ANSWERS))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._directory.close()

    async def collect(self) -> ClusterStatus:
        directory = self._directory
        answers: Answers = []
        silent: list[KnownNode] = []

        async def ask(node: KnownNode) -> None:
            try:
                async with asyncio.timeout(ANSWER_LIMIT):
                    if report := (await directory.describe(node)).report:
                        answers.append((node, report))
            except WrongKey:
                self._refusals[node.tag] = f"{node.label} has another cluster key."
            except WrongVersion as error:
                self._refusals[node.tag] = f"{node.label} {error}."
            except OSError:
                silent.append(node)

        asked = set(self._refusals)
        while fresh := [
            node for tag, node in directory.nodes.items() if tag not in asked and not node.doctor
        ]:
            asked.update(node.tag for node in fresh)
            await asyncio.gather(*map(ask, fresh))
        for node in silent:
            del directory.nodes[node.tag]  # It is found again if it still lives.

        jobs = _jobs(answers, [node for node, _ in answers] + silent)
        listed = {tag_of(member.id) for job in jobs for member in job.members}
        notes = list(self._refusals.values())
        notes += [
            f"{node.label} was heard of, but does not answer." for node in silent if node.tag not in listed
        ]
        notes += [f"Nothing answers at {entry}: {why}." for entry, why in directory.silent_hosts().items()]
        if directory.discovery and directory.discovery.problem:
            notes.append(f"{directory.discovery.problem.rstrip('.')}.")
        return ClusterStatus(jobs, list(dict.fromkeys(notes)))

    async def stop(self, members: list[str]) -> dict[str, asyncio.Task[Members]]:
        """Ask members that `collect` has listed to stop their job. Each that will then says who has saved."""
        stopping = {}

        async def savers(stream: Stream) -> Members:
            with contextlib.suppress(OSError), stream:
                return await stream.receive_value(Members)
            return ()

        async def ask(member: str) -> None:
            with contextlib.suppress(OSError), contextlib.ExitStack() as held:
                if node := self._directory.nodes.get(tag_of(member)):
                    session = (await self._directory.open(node)).session
                    stream = held.enter_context(Stream(session, LONGEST_STOP))
                    await stream.send_value(queries.Stop())
                    if await asyncio.wait_for(stream.receive_value(bool), queries.REPLY_TIMEOUT):
                        stopping[member], _ = asyncio.create_task(savers(stream)), held.pop_all()

        await asyncio.gather(*map(ask, members))
        return stopping


def _jobs(answers: Answers, nodes: list[KnownNode]) -> list[JobStatus]:
    groups: dict[tuple[str, str], Answers] = {}
    for node, report in answers:
        assert node.info is not None
        groups.setdefault((node.info.job, report.group), []).append((node, report))
    addresses = {node.tag: node.address for node in nodes}
    return [_job(name, groups[name, group], addresses) for name, group in sorted(groups)]


def _job(name: str, answers: Answers, addresses: dict[str, str]) -> JobStatus:
    # Take the report with the latest view. The tag breaks ties, so that each refresh takes the same.
    _, latest = max(answers, key=lambda answer: (answer[1].epoch, len(answer[1].members), answer[0].tag))
    reports = {node.tag: report for node, report in answers}
    current = [report for report in reports.values() if report.epoch == latest.epoch]
    known = {member.id: member for report in current for member in report.members if member.address}
    members = {member.id: member for report in (latest, *current) for member in report.members}
    awaited = {member: why for report in current for member, why in report.waiting_for.items()}
    statuses = []
    for member in members.values():
        own = reports.get(tag_of(member.id))
        address = addresses.get(tag_of(member.id)) or known.get(member.id, member).address
        metrics, load = (own.metrics, own.load) if own else (None, None)
        why, stage = awaited.get(member.id, ""), own.stage if own else ""
        statuses.append(
            MemberStatus(member.id, member.name, address, member.profile, metrics, load, why, stage)
        )
    terms, course, left = latest.terms, latest.course, None
    moving = latest.state == "running" and not (course.activity or any(r.waiting_for for r in current))
    if moving and course.steps and latest.step is not None and latest.steps_per_second:
        left = max(course.steps - latest.step, 0) / latest.steps_per_second
    return JobStatus(
        name=name,
        state=latest.state,
        group=latest.group,
        epoch=latest.epoch,
        elastic=bool(terms and terms.elastic),
        wanted=terms.least if terms else 0,
        step=latest.step,
        steps_per_second=latest.steps_per_second,
        members=statuses,
        ring=_ring(latest) if latest.group else [],
        events=_events(current),
        steps=course.steps,
        loss=course.loss,
        seconds_left=left,
        activity=course.activity,
    )


def _ring(report: Report) -> list[Hop]:
    links, ring = {frozenset(link.ends): link for link in report.links}, report.ring
    if len(ring) < 2 or sorted(ring) != list(range(len(report.members))):
        return []
    hops = []
    for source, target in zip(ring, ring[1:] + ring[:1], strict=True):
        link = links.get(frozenset((source, target)))
        ours, theirs = link.interfaces[:: 1 if source < target else -1] if link else ("", "")
        hops.append(Hop(source, target, link.bits_per_second if link else None, (ours, theirs)))
    return hops


def _events(reports: list[Report]) -> list[Event]:
    """The longest history that any member has."""
    histories = [report.events for report in reports if report.events]
    return list(max(histories, key=lambda events: (len(events), events[0].seconds_ago), default=()))
