"""For each fault that keeps machines apart, `ringlet doctor` names that cause and no other."""

import itertools
import json
import socket

from lab import listen, report, results
from ringlet import _kernels
from tests.telemetry.jobs import train, wait_for_a_group


def doctor(host, *arguments, **env):
    return host.start(["ringlet", "doctor", "--json", *arguments], env=env)


def reported(process, *causes, notes=None):
    """The findings by cause, or else by check. Exactly `causes` must have failed."""
    code = process.wait(60)
    findings = json.loads(process.stdout)["findings"]
    assert sorted(f["cause"] for f in findings if f["level"] == "fail") == sorted(causes)
    assert code == (1 if causes else 0)
    assert all(f["remedy"] for f in findings if f["level"] != "ok")
    if notes is not None:
        assert [f["cause"] for f in findings if f["level"] == "note" and f["check"] != "kernels"] == notes
    return {f["cause"] or f["check"]: f"{f['text']} {f['remedy']}" for f in findings}


def test_a_healthy_pair_shows_each_link_s_speed_and_the_kernels(lab):
    a, b = lab.hosts(2, rate="20mbit")
    lab.cable(a, b, name="cable0")
    plain, other = a.start(["ringlet", "doctor"], env={"COLUMNS": 200}), doctor(b, RINGLET_KERNELS="numpy")
    page = plain.result(60)
    assert "No problem found" in page and f"{_kernels.implementation} kernels" in page
    assert "bit/s back, over cable0 to host1" in page and "Mbit/s back, over eth0 to host1" in page
    assert "numpy kernels" in reported(other, notes=[])["slow_kernels"]


def test_faults_of_this_machine_are_named_without_waiting(lab):
    unplugged, damaged = lab.hosts(1)[0], lab.hosts(1, key=None)[0]
    unplugged.interface.down()
    damaged.home.mkdir(mode=0o700, exist_ok=True)
    (damaged.home / "cluster_key").write_text("ringlet1-abc\n")
    (damaged.home / "cluster_key").chmod(0o600)
    first, second, third = doctor(unplugged), doctor(damaged), doctor(damaged, "--peers", "10.0.7")
    assert "eth0 is down" in reported(first, "no_interface")["no_interface"]
    assert "cluster_key is damaged" in reported(second, "damaged_key")["damaged_key"]
    assert "'10.0.7'" in reported(third, "bad_setting")["bad_setting"]


def hold_the_mdns_port():
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as sock:
        sock.bind(("::", 5353))
        report("holding")
        listen()


def test_the_reasons_for_seeing_nobody_are_told_apart(lab):
    held, walled, alone = (lab.hosts(1, lab.switch())[0] for _ in range(3))
    held.start(hold_the_mdns_port).expect("holding")
    walled.firewall("udp dport 5353 drop")
    doctors = [doctor(host, "--timeout", "1") for host in (held, walled, alone)]
    assert "lsof" in reported(doctors[0], "mdns_port_held")["mdns_port_held"]
    assert "Allow UDP port 5353" in reported(doctors[1], "multicast_blocked")["multicast_blocked"]
    found = reported(doctors[2], "nobody", notes=["multicast_unheard"])
    assert f"--peers {alone.address}" in found["multicast_unheard"]


def test_across_a_router_an_address_is_enough_and_shows_that_multicast_is_dropped(lab):
    near, far = lab.switch(), lab.switch()
    (a,), (b,) = lab.hosts(1, near), lab.hosts(1, far)
    lab.router(near, far)
    first, second = doctor(a, "--peers", b.address), doctor(b)
    assert f"RINGLET_PEERS={b.address}" in reported(first, notes=["multicast_dropped"])["multicast_dropped"]
    assert "both ways" in reported(second, notes=["multicast_dropped"])["ports"]


def test_each_listed_host_that_fails_is_named_with_its_own_cause(lab):
    a, idle, walled = lab.hosts(3)
    walled.firewall(policy="drop")
    process = doctor(a, "--timeout", "1", "--peers", f"nowhere.invalid,{idle.address},{walled.address}")
    found = reported(process, "peer_unresolved", "peer_not_running", "peer_silent")
    assert "nowhere.invalid" in found["peer_unresolved"]
    assert idle.address in found["peer_not_running"] and walled.address in found["peer_silent"]


def test_another_key(lab):
    a, b = lab.hosts(2, key=None)
    for process, other in (doctor(a), b), (doctor(b), a):
        text = reported(process, "other_key")["other_key"]
        assert other.address in text and "ringlet pair" in text


def test_a_job_with_the_open_key_and_one_held_to_loopback(lab):
    a, b = lab.hosts(2)
    confined = a.start(wait_for_a_group, "job", interface="lo")
    b.start(wait_for_a_group, "job", open=True).expect("waiting")
    confined.expect("waiting")
    found = reported(doctor(a, "--timeout", "3"), "other_key", "held_to_loopback")
    assert "open=True" in found["other_key"] and "RINGLET_INTERFACE" in found["held_to_loopback"]


def doctor_from_the_future():
    from ringlet._diagnosis.doctor import run_checks
    from ringlet._network.transport import node_info

    node_info.OLDEST_VERSION = node_info.PROTOCOL_VERSION = node_info.PROTOCOL_VERSION + 1
    return [(f.cause, f.remedy) for f in run_checks({}, print) if f.level == "fail"]


def test_another_protocol_version(lab):
    old, new = lab.hosts(2)
    process, newer = doctor(old), new.start(doctor_from_the_future)
    assert "Upgrade ringlet on this machine, host0" in reported(process, "other_version")["other_version"]
    assert newer.result(60) == [["other_version", "Upgrade ringlet on that machine."]]


def doctor_that_polls_at_every_turn():
    from ringlet._diagnosis import network_check
    from ringlet._diagnosis.doctor import run_checks

    network_check.POLL_EVERY = 0
    findings = run_checks({}, lambda text: report("told"))
    return [f.level for f in findings if f.check == "ports"]


def test_a_machine_that_was_only_just_found_is_checked_before_the_verdict(lab):
    a, b = lab.hosts(2)
    eager = a.start(doctor_that_polls_at_every_turn)
    eager.expect("told")
    reported(doctor(b))
    assert eager.result(60) == ["ok"]


def test_each_port_blocked_in_one_direction_and_in_both(lab):
    started = []
    for (kind, port), both in itertools.product([("control", 52415), ("data", 52416)], [False, True]):
        a, b = lab.hosts(2, lab.switch())
        for host in (a, b) if both else (b,):
            host.firewall(f"tcp dport {port} drop")
        out, back = (f"{kind}_blocked_{'both' if both else way}" for way in ("out", "in"))
        started += [(doctor(a), out, f"{port} on {b.name}"), (doctor(b), back, f"{port} on this machine")]
    for process, cause, where in started:
        assert f"TCP port {where}" in reported(process, cause)[cause]


def test_one_machine_that_can_only_dial_out_and_a_path_that_drops_large_packets(lab):
    (a, b), (c, d) = lab.hosts(2), lab.hosts(2, lab.switch("10.9.0.0/24"))
    b.firewall("tcp flags & (syn | ack) == syn drop")
    d.firewall("meta l4proto tcp meta length > 1400 drop")
    first, second, *stalled = map(doctor, (a, b, c, d))
    assert f"host1 ({b.address}) can only dial out" in reported(first, "dial_out_only")["dial_out_only"]
    assert "This machine can only dial out" in reported(second, "dial_out_only")["dial_out_only"]
    for process in stalled:
        assert "MTU" in reported(process, "data_stalls")["data_stalls"]


def test_two_machines_that_can_only_dial_out(lab):
    hosts = lab.hosts(2)
    for host in hosts:
        host.add_bridge("docker0", "172.17.0.1/16")
        host.firewall("tcp flags & (syn | ack) == syn drop")
    for process, other in zip([doctor(host) for host in hosts], reversed(hosts), strict=True):
        assert (
            f"{other.name} ({other.address})" in reported(process, "both_dial_out_only")["both_dial_out_only"]
        )


def test_waiting_jobs_that_will_never_meet(lab):
    a, b = lab.hosts(2)
    jobs = [a.start(wait_for_a_group, "sized", size=2), b.start(wait_for_a_group, "sized", size=3)]
    jobs += [a.start(wait_for_a_group, "job"), b.start(wait_for_a_group, "typo")]
    jobs.append(b.start(wait_for_a_group, "listed", peers=f"{a.address}:9"))
    for job in jobs:
        job.expect("waiting")
    found = reported(doctor(a), "conflicting_settings", "different_names", "job_peer_silent")
    assert "has size=3 and host0 (this machine) has size=2" in found["conflicting_settings"]
    assert "'job' on host0 (this machine); 'typo' on host1" in found["different_names"]
    assert f"{a.address}:9" in found["job_peer_silent"]


def test_beside_a_running_job_it_tries_the_job_s_ports_and_leaves_it_alone(lab):
    hosts = lab.hosts(2)
    for host in hosts:
        host.firewall("tcp dport 52417-52446 drop")  # where the doctors themselves must listen
    members = [host.start(train, size=2, elastic=True) for host in hosts]
    for member in members:
        member.expect("running")
    for process in [doctor(host) for host in hosts]:
        found = reported(process, notes=[])
        assert "'job' is running" in found["jobs"] and "not measured" in found["speed"]
    members[0].tell("stop")
    for outcome in results(members):
        assert outcome["peers"] == 1 and outcome["warnings"] == []
    assert min(member.result()["view_changes"] for member in members) == 0
