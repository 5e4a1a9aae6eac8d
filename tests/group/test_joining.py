"""Who meets whom, and what `join` says when nobody does."""

import sys

import numpy as np
import pytest

import ringlet
from lab import listen, report, results
from ringlet._settings import Settings


def count_members(stay=False, **settings):
    with ringlet.join(**settings) as group:
        total = group.all_reduce(np.ones(1))[0]
        report("formed")
        if stay:
            listen()
        return total


def test_processes_on_one_host_and_on_another_form_one_group(lab):
    one, other = lab.hosts(2)
    assert results([host.start(count_members, size=4) for host in (one, one, one, other)]) == [4] * 4


def join_when_told(**settings):
    report("imported")
    listen()
    return count_members(**settings)


def test_without_a_size_all_who_start_together_are_taken(lab):
    processes = [host.start(join_when_told) for host in lab.hosts(3)]
    for process in processes:
        process.expect("imported")
    for process in processes:
        process.tell()
    assert results(processes) == [3] * 3


def test_a_timeout_says_who_was_found_and_what_is_wrong_with_the_rest(lab):
    seeker, friend, other_size = lab.hosts(3)
    stranger = lab.host("stranger", key=None)
    lab.plug(stranger, lab.lan)
    others = [
        friend.start(join_when_told, size=3),
        other_size.start(join_when_told, size=4),
        stranger.start(join_when_told, size=3),
    ]
    for process in others:
        process.expect("imported")
        process.tell()
    error = seeker.start(count_members, size=3, timeout=4).error()
    assert error.kind == "JoinTimeout"
    assert f"Found 2: this process, {friend.name}" in error.message
    assert f"{other_size.name} ({other_size.address}) cannot be grouped with: it has size=4" in error.message
    assert "stranger" in error.message and "ringlet pair" in error.message


def test_a_surplus_process_is_told_that_the_group_is_full(lab):
    *hosts, spare = lab.hosts(3)
    members = [host.start(count_members, stay=True, size=2) for host in hosts]
    members[0].expect("formed")
    error = spare.start(count_members, size=2, timeout=3).error()
    assert error.kind == "JoinTimeout" and "already full" in error.message
    for member in members:
        member.tell()
    assert results(members) == [2, 2]


def test_open_groups_need_no_pairing_and_say_so(lab):
    processes = [host.start(count_members, size=2, open=True) for host in lab.hosts(2, key=None)]
    assert results(processes) == [2, 2]
    assert all("anyone on this network can join" in process.stderr for process in processes)


MARKER = b"a recognisable tensor..."


def send_marker(encrypt):
    with ringlet.join(size=2, encrypt=encrypt) as group:
        group.broadcast(np.frombuffer(MARKER * 100, np.uint8).copy())


def sniff():
    import socket

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
        report("listening")
        listen()
        tap.setblocking(False)
        packets = []
        try:
            while True:
                packets.append(tap.recv(1 << 16))
        except BlockingIOError:
            return sum(map(len, packets)), any(MARKER in packet for packet in packets)


@pytest.mark.parametrize(("wishes", "readable"), [((False, False), True), ((False, True), False)])
def test_data_travels_in_clear_only_if_every_member_asks(lab, wishes, readable):
    hosts = lab.hosts(2)
    sniffer = hosts[0].start(sniff)
    sniffer.expect("listening")
    results([host.start(send_marker, wish) for host, wish in zip(hosts, wishes, strict=True)])
    sniffer.tell()
    captured, seen = sniffer.result()
    assert captured > 100 * len(MARKER) and seen == readable


def test_an_argument_beats_its_variable(monkeypatch):
    for name, value in {
        "SIZE": " 3 ",
        "OPEN": "1",
        "ENCRYPT": "no",
        "PEERS": "a, b:7,",
        "TIMEOUT": "2.5",
    }.items():
        monkeypatch.setenv(f"RINGLET_{name}", value)
    settings = Settings.resolve(size=2, open=False, timeout=None)
    assert (settings.size, settings.open, settings.encrypt, settings.timeout) == (2, False, False, 2.5)
    assert [str(peer) for peer in settings.peers] == ["a", "b:7"]
    assert Settings.resolve().size == 3


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"size": 65}, ValueError, "size.*from 1 to 64"),
        ({"size": "2"}, TypeError, "size.*whole number"),
        ({"name": 2}, TypeError, "write size="),
        ({"name": "a\x1b[2J"}, ValueError, r"printable.*\\x1b"),
        ({"timeout": float("nan")}, ValueError, "timeout must be a positive"),
        ({"elastic": "yes"}, TypeError, "True or False"),
        ({"on_quorum_loss": "fork"}, ValueError, "needs elastic=True"),
        ({"interface": "no-such0"}, ValueError, "no-such0.*It has"),
        ({"peers": ["a:b"]}, ValueError, "'a:b'"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, text):
    with pytest.raises(error, match=text):
        ringlet.join(**arguments)


@pytest.mark.parametrize("variable", ["RINGLET_SIZE", "RINGLET_ELASTIC", "RINGLET_TIMEOUT"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "two")
    with pytest.raises(ValueError, match=f"{variable}.*'two'"):
        ringlet.join()


def test_importing_ringlet_imports_no_framework(local):
    program = "import sys, ringlet; print({'torch', 'mlx', 'jax', 'sklearn'} & set(sys.modules))"
    assert local.start([sys.executable, "-c", program]).result() == "set()\n"
