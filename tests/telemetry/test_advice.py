"""Advice must apply to the case at hand."""

import logging
import os
import resource
import time
from collections import Counter

import numpy as np
import pytest

import ringlet
from lab import listen, report, results
from ringlet._telemetry import advice


def advised(jobs):
    """For each job, what was logged. A job is a name, and the seconds that this member computes a step."""
    advice.SAMPLE_EVERY, said = 0.3, []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said[-1].append(record.getMessage())
    logging.getLogger("ringlet").addHandler(handler)
    for name, pause in jobs:
        said.append([])
        with ringlet.join(name, size=3) as group:
            started, array = time.monotonic(), np.zeros(20_000, np.float32)
            while array[0] < group.size:
                time.sleep(pause)
                awaited = name == "wire" and not any("on the network" in text for text in said[-1])
                array[0] = time.monotonic() - started > (40 if awaited else 3.5)
                group.all_reduce(array)
    return [[text for text in texts if "on the network" in text] for texts in said]


def test_advice_comes_once_and_only_when_the_wire_is_to_blame(lab):
    jobs = [[("wire", 0), ("laggard", 0.2 * (rank == 0)), ("ringlet-bench", 0)] for rank in range(3)]
    hosts = lab.hosts(3, rate="10mbit")
    outcomes = results([host.start(advised, own) for host, own in zip(hosts, jobs, strict=True)], 90)
    for wire, laggard, bench in outcomes:
        assert len(wire) == 1 and 'Compression("int8")' in wire[0]
        assert laggard == bench == []


def remedy_for(call):
    """The warning that a job of this call gets, among two members."""
    advice.SAMPLE_EVERY, said = 0.1, []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("ringlet").addHandler(handler)
    with ringlet.join(call, size=2) as group:
        array, compression = np.ones(10_000, np.float32), ringlet.Compression("bf16")
        while not group.all_reduce(np.array([len(said)]), "min")[0]:
            if call == "sharded":
                group.reduce_scatter(group.all_gather(array))
            else:
                group.all_reduce(array, "mean", compression=compression)
    return said


def remedies():
    return [remedy_for(call)[0] for call in ("sharded", "compressed")]


def test_only_a_job_that_compresses_is_told_that_it_does(lab):
    for sharded, compressed in results([host.start(remedies) for host in lab.hosts(2, rate="5mbit")], 120):
        assert "FSDP" in sharded and "already compresses" not in sharded
        assert "already compresses with bf16" in compressed


def period(seconds, wire, method="all_reduce", size=1 << 20):
    return advice.Period(seconds, wire, 1, size, size, 0, Counter({method: wire}))


LIGHT, HEAVY = period(2, 0.6), period(2, 1.6)


@pytest.mark.parametrize(
    ("periods", "share"),
    [
        pytest.param([LIGHT] * 4 + [period(16, 15.5)], 0.3, id="an outage"),
        pytest.param([LIGHT, LIGHT, period(6, 4.6)] * 5, 0.3, id="repeated dropouts"),
        pytest.param([period(2, 2, "broadcast")] * 20 + [LIGHT] * 5, 0.3, id="an opening broadcast"),
        pytest.param([period(90, 90, "all_gather")] + [LIGHT] * 4, 0.3, id="the wait for a state transfer"),
        pytest.param([period(50, 2)] + [period(2, 2)] * 5, 0.2, id="a burst after long computing"),
        pytest.param([period(50, 40)] * 5, 0.8, id="long operations"),
        pytest.param([HEAVY] * 4, 0, id="too early to tell"),
    ],
)
def test_only_steady_traffic_counts(periods, share):
    assert advice.steady_share(periods) == pytest.approx(share)


def test_the_remedy_fits_what_the_job_already_does():
    assert "one call" in advice.remedy([period(2, 2, size=100)])
    for method in ("all_reduce", "int8"):
        assert 'compression="auto"' in advice.remedy([period(2, 2, method)])
    assert "send far less" in advice.remedy([period(2, 2, "int8")])
    assert "send far less" not in advice.remedy([period(2, 2, "sparse")])


def short_of_descriptors(short):
    with ringlet.join(size=2, stall_timeout=3, silence_timeout=1) as group:
        if short:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        report("joined")
        listen()
        with pytest.raises(ringlet.RingletError) as caught:
            group.barrier()
    return str(caught.value)


def test_running_out_of_descriptors_is_not_blamed_on_a_firewall(local):
    members = [local.start(short_of_descriptors, short) for short in (True, False)]
    for member in members:
        member.expect("joined")
    for member in members:
        member.tell()
    texts = results(members, 90)
    members[0].expect_output("ulimit -n")
    assert not any("firewall" in text for text in texts), texts
    assert any("file descriptors" in text for text in texts), texts


def sum_of_ones(**settings):
    with ringlet.join(size=2, **settings) as group:
        return group.all_reduce(np.ones(1))


def test_a_key_in_the_environment_needs_no_home(local):
    from ringlet._network.security.cluster_key import ClusterKey

    # Not even root can make a directory here.
    env = {"RINGLET_HOME": f"{os.devnull}/home", "RINGLET_KEY": ClusterKey.generate().token()}
    assert results([local.start(sum_of_ones, env=env) for _ in range(2)]) == [[2], [2]]
    assert "set RINGLET_HOME" in local.start(sum_of_ones, env=env | {"RINGLET_KEY": ""}).error().message
