"""`ringlet stop` reports a job as saved only on its members' word."""

import time

import pytest

import ringlet
from lab import listen, report
from ringlet._group.collectives import dispatcher_of
from ringlet._pipeline.brake import Brake
from ringlet._pipeline.progress import Wish


def member():
    """Stands in for a pipeline's hand-over, which ends when it is told that no step is at stake."""
    with ringlet.join(size=2) as group:
        brake = Brake(group, interrupt=lambda: None)
        brake.at_stake = 1
        report("ready", True)
        while brake.wish is not Wish.STOP:
            time.sleep(0.01)
        report("asked", True)
        brake.at_stake = listen(60)
        brake.release()
        dispatcher_of(group).engine.hurry()


@pytest.mark.parametrize("fate", ["saves", "is cut off"])
def test_only_a_member_that_says_so_counts_as_having_saved(lab, fate):
    hosts = lab.hosts(2)
    first, second = members = [host.start(member) for host in hosts]
    for each in members:
        each.expect("ready")
    stop = hosts[0].start(["ringlet", "stop"])
    for each in members:
        each.expect("asked")
    first.tell(0)
    if fate == "is cut off":
        hosts[1].cut()
    else:
        second.tell(0)
    assert stop.wait(60) == (fate != "saves")
    assert ("Stopped" in stop.stdout) == (fate == "saves")
    assert ("Error: host1 did not confirm saving" in stop.stderr) == (fate != "saves")
