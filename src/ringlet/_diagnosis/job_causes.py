"""Why the processes that wait for a group have not got one, as far as their settings explain it."""

from collections.abc import Iterator
from typing import NamedTuple

from ringlet._diagnosis.findings import Finding, fault, ok
from ringlet._diagnosis.network_check import NodeResult
from ringlet._membership.view import Terms
from ringlet._telemetry.report import Report


class _Process(NamedTuple):
    job: str
    label: str
    terms: Terms
    report: Report
    only_loopback: bool


def explain_jobs(results: list[NodeResult], *, across_machines: bool) -> Iterator[Finding]:
    processes = [
        _Process(info.job, r.node.label, report.terms, report, not info.ips)
        for r in results
        if (info := r.node.info) and (report := r.report) and report.terms
    ]
    processes.sort(key=lambda process: process[:2])
    for running in {process.report.group: process for process in processes if process.report.group}.values():
        yield ok("jobs", f"'{running.job}' is running, with {len(running.report.members)} in its group")
    waiting = [process for process in processes if not process.report.group]
    explained = set()
    for job in dict.fromkeys(process.job for process in waiting):
        same_name = [process for process in processes if process.job == job]
        if finding := _conflict(same_name) or _own_fault(same_name, across_machines):
            explained.add(job)
            yield finding
    yield from _unexplained([process for process in waiting if process.job not in explained], processes)


def _conflict(same_name: list[_Process]) -> Finding | None:
    for one in [process for process in same_name if not process.report.group]:
        for other in same_name:
            if other is not one and (conflict := one.terms.conflict(other.terms)):
                text = conflict.replace("it has", f"{other.label} has").replace("this process", one.label)
                remedy = "Start every member with the same settings."
                return fault("jobs", "conflicting_settings", f"In '{one.job}', {text}.", remedy)
            if other.report.group and not other.terms.elastic:
                size = len(other.report.members)
                text = f"{one.label} waits for '{one.job}', but that group is fixed, and full with {size}."
                remedy = "Start again with a larger size or elastic=True (--elastic), or use another name."
                return fault("jobs", "group_full", text, remedy)
    return None


def _own_fault(same_name: list[_Process], across_machines: bool) -> Finding | None:
    for process in [process for process in same_name if not process.report.group]:
        who = f"'{process.job}' on {process.label}"
        if process.only_loopback and across_machines:
            remedy = "Leave out interface=, and unset RINGLET_INTERFACE."
            return fault("jobs", "held_to_loopback", f"{who} keeps to loopback, so it meets nobody.", remedy)
        if process.report.unanswered and len(process.report.members) == 1:
            entry, why = next(iter(process.report.unanswered.items()))
            remedy = "Correct its peers= (--peers, RINGLET_PEERS), or start the job there."
            return fault("jobs", "job_peer_silent", f"{who} gets no answer from {entry}: {why}.", remedy)
    return None


def _unexplained(waiting: list[_Process], processes: list[_Process]) -> Iterator[Finding]:
    def names(some: list[_Process]) -> str:
        labels: dict[str, list[str]] = {}
        for process in some:
            labels.setdefault(process.job, []).append(process.label)
        return "; ".join(f"'{job}' on {', '.join(where)}" for job, where in labels.items())

    running = {process.job for process in processes if process.report.group}
    stranded = [process for process in waiting if process.job not in running]
    welcoming = [process for process in processes if process.report.group and process.terms.elastic]
    if stranded and len({process.job for process in stranded + welcoming}) > 1:
        text = f"Processes wait under different names, so they do not meet: {names(stranded + welcoming)}."
        remedy = "If they are one job, give them the same name (the argument of join, or RINGLET_NAME)."
        yield fault("jobs", "different_names", text, remedy)
    elif stranded:
        text = f"Waiting for {max(process.terms.least for process in stranded)} members: {names(stranded)}."
        yield fault("jobs", "waiting", text, "Start the same program on the other machines.", fatal=False)
    if newcomers := [process for process in waiting if process.job in running]:
        remedy = "A group admits newcomers between the steps of `group.steps`."
        yield fault("jobs", "waiting", f"Waiting to be admitted: {names(newcomers)}.", remedy, fatal=False)
