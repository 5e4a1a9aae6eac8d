"""Nodes of different releases: with ranges that overlap, and beside the real code of an older one."""

import asyncio
import json
import re
from pathlib import Path

import msgspec
import pytest

from lab import listen, needs_commit, report, results, wait_until
from ringlet._network.profile import NodeProfile
from ringlet._network.transport import node_info
from ringlet._network.transport.node_info import Hello, NodeInfo, WrongVersion, read_hello, write_hello
from ringlet._version import RELEASE
from tests.connectivity.members import checked_sum
from tests.network.test_false_hints import hint, node, until
from tests.wire import golden

RELEASE_0_1_0 = "fb27e44"
JOIN = "import ringlet, sys; input('ready'); ringlet.join(size=2, timeout=5, peers=sys.argv[1:] or None)"


def test_each_protocol_has_releases_of_its_own():
    """Otherwise the advice to upgrade would name one release twice."""
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    entries = re.findall(r"^## (\S+) \(protocol (\d+)\)$", changelog, re.MULTILINE)
    assert entries[0] == (RELEASE, str(node_info.PROTOCOL_VERSION))
    assert len(dict(entries)) == len(entries), "a new protocol needs a new RELEASE in _version.py"
    captured = {folder.name for folder in golden.FOLDER.parent.iterdir()}
    assert {f"v{protocol}" for _, protocol in entries} == captured


def speaking(info, oldest, newest):
    return msgspec.structs.replace(info, oldest=oldest, newest=newest)


@pytest.mark.parametrize(
    ("first", "second", "agreed"), [((2, 2), (2, 5), 2), ((2, 4), (3, 9), 4), ((2, 9), (4, 5), 5)]
)
def test_both_ends_use_the_highest_version_in_common(first, second, agreed):
    async def run():
        async with node() as a, node() as b:
            a.transport.info = speaking(a.transport.info, *first)
            b.transport.info = speaking(b.transport.info, *second)
            a.suggest(hint(b))
            await until(lambda: a.linked() and b.linked())
            return [mesh.linked()[0].link.connection.version for mesh in (a, b)]

    assert asyncio.run(run()) == [agreed] * 2


def test_ranges_that_do_not_meet_name_the_machine_to_upgrade():
    info = NodeInfo.new("peer", "job", NodeProfile())
    old, new = speaking(info, 2, 3), speaking(info, 4, 4)
    with pytest.raises(WrongVersion, match=r"protocol 2 to 3.*protocol 4.*Upgrade ringlet on that machine"):
        read_hello(write_hello(Hello(old)), "peer", new)
    with pytest.raises(WrongVersion, match=r"protocol 4.*protocol 2 to 3.*Upgrade ringlet on this machine"):
        read_hello(write_hello(Hello(new)), "peer", old)


def test_a_later_version_may_add_to_the_hello():
    info = NodeInfo.new("peer", "job", NodeProfile())
    later = msgspec.msgpack.decode(write_hello(Hello(speaking(info, info.oldest, 99))))
    later["more"] = later["card"]["more"] = 1
    later["hello"].append(1)
    later["hello"][0].append(1)
    hello, version = read_hello(msgspec.msgpack.encode(later), "peer", info)
    assert (hello.info.id, version) == (info.id, info.newest)


def sum_with_more_versions(more):
    import ringlet

    node_info.PROTOCOL_VERSION += more
    report("ready")
    listen()
    with ringlet.join(size=3, timeout=30) as group:
        checked_sum(group, 50_000)
        return group.size


def test_a_group_of_mixed_releases_works(lab):
    processes = [host.start(sum_with_more_versions, more) for more, host in enumerate(lab.hosts(3))]
    for process in processes:
        process.expect("ready")
    for process in processes:
        process.tell()
    assert results(processes) == [3] * 3


@pytest.fixture(scope="module")
def old_code(tmp_path_factory):
    """The environment of a host that runs release 0.1.0, which reads its number from the metadata."""
    source = needs_commit(RELEASE_0_1_0, tmp_path_factory.mktemp("release"))
    (metadata := source / "ringlet-0.1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: ringlet\nVersion: 0.1.0\n")
    return {"PYTHONPATH": source}


@pytest.mark.parametrize("dialler", ["old", "new", "either"])
def test_beside_an_older_release_both_ends_say_which_to_upgrade(lab, old_code, dialler):
    old, new = lab.hosts(2)
    old.env |= old_code
    peers = {old: [], new: []}
    if dialler != "either":
        caller, called = (old, new) if dialler == "old" else (new, old)
        peers[caller] = [called.address]
        caller.firewall("udp dport 5353 drop", "ct state new drop")
        called.firewall("udp dport 5353 drop")
    processes = [host.start(["python", "-c", JOIN, *peers[host]]) for host in (old, new)]
    for process in processes:
        process.expect_output("ready")
    for process in processes:
        process.type("\n")
    assert [process.wait() for process in processes] == [1, 1]
    on_old, on_new = (process.stderr.rpartition("Traceback")[2] for process in processes)
    older, newer = "0.1.0 (protocol 2)", f"{RELEASE} (protocol {node_info.PROTOCOL_VERSION})"
    assert f"{newer}, and this machine runs {older}. Upgrade ringlet on this machine, host0" in on_old
    assert f"{older}, and this machine runs {newer}. Upgrade ringlet on that machine" in on_new
    assert old.address in on_new


def test_beside_an_older_release_both_doctors_say_which_to_upgrade(lab, old_code):
    old, new = lab.hosts(2)
    old.env |= old_code
    doctors = [host.start(["ringlet", "doctor", "--json"]) for host in (old, new)]
    for doctor, machine in zip(doctors, ["this machine, host0", "that machine"], strict=True):
        assert doctor.wait() == 1
        faults = [finding for finding in json.loads(doctor.stdout)["findings"] if finding["level"] == "fail"]
        assert [(f["cause"], f["remedy"]) for f in faults] == [
            ("other_version", f"Upgrade ringlet on {machine}.")
        ]


@pytest.mark.parametrize("old_has_the_key", [True, False])
def test_pairing_with_an_older_release(lab, old_code, old_has_the_key):
    giver, taker = lab.hosts(2, key=None)
    old = giver if old_has_the_key else taker
    old.env |= old_code
    where = old.start(["python", "-c", "import ringlet; print(ringlet.__file__)"])
    offer = giver.start(["ringlet", "pair"])
    code = wait_until(lambda: re.search(r"ringlet pair (\d{4}-\d{4})", offer.stdout), timeout=60)[1]
    results([taker.start(["ringlet", "pair", code]), offer])
    assert (taker.home / "cluster_key").read_text() == (giver.home / "cluster_key").read_text()
    assert where.result().startswith(str(old_code["PYTHONPATH"]))
