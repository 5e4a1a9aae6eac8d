"""Several paths between two hosts: the fast one is measured, left when it fails, and taken again."""

import asyncio
import time
from types import SimpleNamespace

import numpy as np
import pytest

import ringlet
from lab import report, results, wait_until
from ringlet._network.routes import Route
from ringlet._network.transport import mesh, paths, speed
from tests.connectivity.members import Job, checked_sum


def two_cables(
    lab, fast_first=False, subnets=(("10.1.0.0/24", "fe80::/64"), ("192.168.0.0/24", "fe80::/64"))
):
    a, b = hosts = lab.host(), lab.host()
    rates = ["1gbit", "100mbit"] if fast_first else ["100mbit", "1gbit"]
    ends = [
        lab.cable(a, b, *nets, name=n, rate=r)[0]
        for nets, n, r in zip(subnets, ["eth0", "wlan0"], rates, strict=True)
    ]
    return hosts, ends[rates.index("1gbit")]


@pytest.mark.parametrize("fast_first", [True, False])
def test_the_fast_link_carries_the_bytes_whatever_its_name_and_address(lab, fast_first):
    hosts, fast = two_cables(lab, fast_first)
    job = Job(hosts)
    job.do("sums", 10)
    # Counted from the start, so the probes are in it.
    assert fast.sent / sum(interface.sent for interface in hosts[0].interfaces) > 0.85
    ours, theirs = job.do("describe")
    [link] = ours["links"]
    assert ours["links"] == theirs["links"]
    assert link["interfaces"] == [fast.name] * 2
    assert set(link["addresses"]) == {fast.address, fast.far_end.address}
    assert 100e6 < link["bits_per_second"] < 1.3e9
    job.close()
    assert f"goes through {fast.name} to {fast.far_end.address}" in job.processes[0].stderr


def test_two_cables_on_one_subnet_are_told_apart_in_both_directions(lab):
    hosts, fast = two_cables(lab, subnets=[["169.254.0.0/16"]] * 2)
    fast.set_addresses("169.254.7.1/16")
    fast.far_end.set_addresses("169.254.7.2/16")
    job = Job([hosts[0], *hosts])  # The two on one host must still get ports of their own.
    job.do("describe")
    before = [end.sent for cable in hosts[0].interfaces for end in (cable, cable.far_end)]
    job.do("sums", 2)
    after = [end.sent for cable in hosts[0].interfaces for end in (cable, cable.far_end)]
    slow_out, slow_back, fast_out, fast_back = np.subtract(after, before)
    assert fast_out > 20 * slow_out and fast_back > 20 * slow_back


def test_wifi_and_a_cable_into_one_switch(lab):
    hosts = lab.hosts(2, rate="100mbit")
    fast = [lab.plug(host, lab.lan, rate="1gbit") for host in hosts]
    job = Job(hosts)
    job.do("describe")
    # There are six paths here, so on a busy machine their probes go on in a later round.
    wait_until(lambda: job.share(fast[0]) > 0.85 and job.share(fast[1]) > 0.85, timeout=15)


@pytest.mark.parametrize("shy", [0, 1])
def test_the_fast_link_is_found_by_whichever_end_can_dial(lab, shy):
    hosts, fast = two_cables(lab)
    hosts[shy].firewall("tcp flags == syn drop")
    job = Job(hosts)
    job.do("describe")
    assert job.share(fast) > 0.85


def test_interface_on_one_side_overrides_the_choice(lab):
    hosts, fast = two_cables(lab)
    hosts[0].env["RINGLET_INTERFACE"] = "eth0"
    assert Job(hosts).share(fast) < 0.01


@pytest.mark.parametrize("pull, plug", [("cut", "heal"), ("down", "up")])
def test_a_pulled_cable_is_left_and_taken_again(lab, pull, plug):
    hosts, fast = two_cables(lab, fast_first=True)
    job = Job(hosts, elastic=True, silence_timeout=5)
    job.do("describe")
    before = fast.sent
    job.begin("sums", 1, 1 << 22)
    wait_until(lambda: fast.sent > before + (1 << 20))
    getattr(fast, pull)()
    assert job.finish() == job.do("sums", 1) == [2, 2]  # The first sum may have ended before the pull.
    assert job.share(fast, 1) < 0.1
    getattr(fast, plug)()
    wait_until(lambda: job.share(fast, 1) > 0.85, timeout=15)
    assert job.do("sums") == [2, 2]


def test_a_cable_that_is_plugged_in_during_the_job_is_taken(lab):
    hosts = lab.hosts(2, rate="100mbit")
    job = Job(hosts)
    job.do("sums")
    fast, _ = lab.cable(*hosts, "fe80::/64", rate="1gbit")
    wait_until(lambda: job.share(fast, 1) > 0.85, timeout=15)


def shares_evenly(job, interface):
    """In each of six sums, which neither probes nor a change of path can bring about.

    Of the bytes sent: on one switch, ARP may lead those that come by one path to the other's interface.
    """

    def share():
        before = np.array([each.sent for each in interfaces])
        job.do("sums", 1)
        sent = [each.sent for each in interfaces] - before
        return sent[interfaces.index(interface)] / sent.sum()

    interfaces = interface.owner.interfaces
    return all(0.4 < share() < 0.6 for _ in range(6))


def test_two_equal_cables_share_the_bytes_until_one_is_pulled(lab):
    hosts = lab.host(), lab.host()
    ends = [lab.cable(*hosts, rate="100mbit")[0] for _ in range(2)]
    job = Job(hosts, silence_timeout=4)
    wait_until(lambda: shares_evenly(job, ends[0]), timeout=30)
    for pulled in ends:
        before = pulled.sent
        job.begin("sums", 1, 1 << 20)
        wait_until(lambda: pulled.sent > before + (1 << 18))  # noqa: B023
        pulled.cut()
        assert job.finish() == job.do("sums", 1) == [2, 2]
        assert job.share(pulled, 1) < 0.1
        pulled.heal()
        wait_until(lambda: shares_evenly(job, ends[0]), timeout=20)


def own_peer_id():
    return ringlet.NodeIdentity.load_or_generate().peer_id


def train_and_forget_soon(primary):
    mesh.EXPIRY = 0.5
    with ringlet.join(elastic=True, size=2, primary=primary, silence_timeout=3) as group:
        peers = group._dispatcher.engine.node.mesh.peers
        for step in group.steps(10**9, {"weights": np.ones(1)}):
            with step:
                checked_sum(group, 1 << 18)
                if not peers:
                    report("forgotten")
                time.sleep(0.1)


def test_a_member_that_was_away_until_it_was_forgotten_gets_both_cables_again(lab):
    hosts = lab.host(), lab.host()
    ends = [lab.cable(*hosts, rate="100mbit")[0] for _ in range(2)]
    # The member with the lower id chooses the paths, so it is the one that must do the forgetting.
    ids = dict(zip(hosts, results([host.start(own_peer_id) for host in hosts]), strict=True))
    desk, laptop = sorted(hosts, key=ids.get)
    staying = desk.start(train_and_forget_soon, True)
    laptop.start(train_and_forget_soon, False)

    def both_carry_sums():
        before = np.array([end.sent for end in ends])
        wait_until(lambda: sum(end.sent for end in ends) > before.sum() + (4 << 20), timeout=30)
        sent = [end.sent for end in ends] - before
        return sent.min() > 0.4 * sent.sum()

    wait_until(both_carry_sums, timeout=30)
    laptop.cut()
    staying.expect("forgotten", 30)
    laptop.heal()
    wait_until(both_carry_sums, timeout=30)


def measured_job(hosts):
    job = Job(hosts)
    wait_until(lambda: job.do("describe")[0]["links"][0]["bits_per_second"], timeout=30)
    return job


def compute_and_sum_until_shared(job, interface):
    """A trial shows a gain only between a job's sums."""
    wait_until(lambda: job.do("idle", 3) and shares_evenly(job, interface), timeout=120)


def test_two_paths_are_not_both_used_until_their_bottleneck_is_gone(lab):
    switches = lab.switch(), lab.switch()
    trunk = lab.trunk(*switches, rate="50mbit")
    hosts = [lab.hosts(1, switch, rate="50mbit")[0] for switch in switches]
    interface, _ = (lab.plug(*pair, rate="50mbit") for pair in zip(hosts, switches, strict=True))
    job = measured_job(hosts)
    # For six seconds, so that the job's own traffic meets a later trial.
    assert not any(shares_evenly(job, interface) for _ in range(18))
    trunk.shape(None)
    compute_and_sum_until_shared(job, interface)


def test_a_cable_that_was_out_during_a_trial_is_tried_when_it_returns(lab):
    hosts = lab.host(), lab.host()
    _, (interface, far_end) = (lab.cable(*hosts, rate=rate) for rate in ("100mbit", "50mbit"))
    job = measured_job(hosts)
    interface.cut()
    interface.shape("100mbit")
    far_end.shape("100mbit")
    job.do("idle", 3 * paths.FIRST_TRIAL_WAIT)
    interface.heal()
    compute_and_sum_until_shared(job, interface)


def test_trials_grow_rarer_and_never_end(monkeypatch):
    """A day passes on a scripted clock, with scripted speeds."""
    now, trials = 0, []

    async def together(connector, peer, routes, bits):
        if len(routes) == 2:
            trials.append(now)
        return bits * (len(routes) if now > 86_400 else 1)

    monkeypatch.setattr(speed, "measure_together", together)
    monkeypatch.setattr(paths, "time", SimpleNamespace(monotonic=lambda: now))
    routes, info = [Route("10.1.0.2"), Route("10.2.0.2")], SimpleNamespace(compiled=True)
    peer = SimpleNamespace(info=info, interfaces=(), preferred=routes[0], further=())
    both = paths.Paths(SimpleNamespace(info=info), None, peer)
    both._ends = {route: paths._Ends(f"eth{n}", f"eth{n}") for n, route in enumerate(routes)}
    both._alive, both._speeds = set(routes), dict.fromkeys(routes, speed.Speed(10**8, 10**8, "", ""))

    asyncio.run(both.measure_stripes())
    for now in range(90_000):  # noqa: B007
        if both.stripes_due():
            asyncio.run(both.measure_stripes())
    waits = np.diff(trials).tolist()
    assert waits[:8] == [3, 6, 12, 24, 48, 96, 192, 384] and set(waits[8:]) == {600}
    assert trials[-2] <= 86_400 < trials[-1] and peer.further == (routes[1],)


def train_then_send(size):
    weights = np.full(1 << 24, size, np.float32)
    with ringlet.join(elastic=True, size=size) as group:
        for step in group.steps(10**9, {"weights": weights}):
            with step:
                group.barrier()
                if step.index == 0:
                    report("training")
                if group.size == 2:
                    break
                time.sleep(0.02)
        assert (weights == 1).all()
        for part in weights[:1], weights[: 1 << 22]:
            group.send(part, 1) if group.rank == 0 else group.recv(part, 0)
            assert group.topology.can_form_ring()
        group.barrier()


def test_a_newcomer_s_state_and_sent_arrays_take_the_fast_link(lab):
    (a, b), _ = two_cables(lab)
    founder = a.start(train_then_send, 1)
    founder.expect("training")
    results([founder, b.start(train_then_send, 2)], timeout=60)
    slow, fast = a.interfaces
    assert slow.sent < 8 << 20 and fast.sent > 80 << 20
