"""`ringlet status` shows jobs from outside, and what they say stays text."""

import json
import socket

import msgspec
import pytest
from rich.console import Console

from lab import results, wait_until
from ringlet import Metrics, NodeProfile
from ringlet._cli.status import page
from ringlet._diagnosis.status import ClusterStatus, Hop, JobStatus, MemberStatus
from ringlet._telemetry.report import Event, Load
from tests.telemetry.jobs import train

MARKUP = "[bold red]x[/] :smile:"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b\u202e\n"


def train_under_a_strange_name(**settings):
    socket.gethostname = lambda: "[/b]\x1b[2J"
    return train(**settings)


def test_a_job_is_followed_through_a_wait_and_a_loss_and_never_disturbed(lab):
    *hosts, viewer = lab.hosts(4)
    settings = {"name": MARKUP, "size": 3, "elastic": True}
    members = [hosts[0].start(train_under_a_strange_name, **settings)]
    members += [host.start(train, **settings) for host in hosts[1:]]
    for member in members:
        member.expect("running")
    watcher = viewer.start(["ringlet", "status", "--watch", "--json"])

    def job_once(condition):
        def latest():
            lines = watcher.stdout.split("\n")[:-1]
            jobs = json.loads(lines[-1])["jobs"] if lines else []
            return jobs[0] if jobs and condition(jobs[0]) else None

        return wait_until(latest, 60)

    job = job_once(lambda job: job["steps_per_second"] and all(m["metrics"] for m in job["members"]))
    assert (job["name"], job["state"], job["elastic"]) == (MARKUP, "running", True)
    assert sorted(member["address"] for member in job["members"]) == [host.address for host in hosts]
    assert all(member["profile"]["cores"] and member["metrics"]["sent_bytes"] for member in job["members"])
    assert sorted(hop["source"] for hop in job["ring"]) == [0, 1, 2]
    assert job["step"] > 0 and job["steps_per_second"] <= 20  # each step sleeps for 50 ms
    assert job["seconds_left"] == pytest.approx((job["steps"] - job["step"]) / job["steps_per_second"])

    # With no multicast, one address leads to all. Another key sees nothing.
    viewer.firewall("udp dport 5353 drop")
    once = viewer.start(["ringlet", "status", "--peers", hosts[1].address], env={"COLUMNS": 200})
    text = once.result(60)
    assert MARKUP in text and "[/b]\\x1b[2J" in text and "\x1b" not in text and "?" not in text
    viewer.firewall()

    members[2].tell("dawdle")
    job = job_once(lambda job: any(member["awaited"] for member in job["members"]))
    assert job["seconds_left"] is None
    assert "host2" in [member["name"] for member in job["members"] if member["awaited"]]
    assert [event["text"].split()[0] for event in job["events"]] == ["formed"]
    members[2].kill()
    job = job_once(lambda job: len(job["members"]) == 2)
    assert job["events"][-1]["text"].startswith("host2 has died")

    stranger = viewer.start(["ringlet", "status", "--json", "--timeout", "1"], env={"RINGLET_KEY": None})
    seen = json.loads(stranger.result(60))
    assert seen["jobs"] == [] and f"host1 ({hosts[1].address}) has another cluster key." in seen["notes"]

    watcher.interrupt()
    assert watcher.wait(30) == 130
    members[0].tell("stop")
    assert [outcome["peers"] for outcome in results(members[:2])] == [2, 2]


def test_no_field_from_the_network_is_markup_or_an_escape():
    text = MARKUP + ESCAPES
    member = MemberStatus(text, text, text, NodeProfile(1, 1, 1, text), Metrics(), Load(0.5, 10**6), text)
    hops = [Hop(0, 1, 10**9, (text, text)), Hop(1, 0, None, (text, text))]
    job = JobStatus(
        text, text, text, 0, True, 2, 5, 0.5, [member, member], hops, [Event(1, text)], 9, 1.5, 8, text
    )
    console = Console(width=400, force_terminal=True, color_system=None)
    with console.capture() as capture:
        console.print(page(ClusterStatus([job, msgspec.structs.replace(job, group="", ring=[])], [text])))
    shown = capture.get()
    assert all(line.isprintable() for line in shown.split("\n"))
    assert shown.count("[bold red]x[/] :smile:") == shown.count("\\x1b]0;title") > 20
