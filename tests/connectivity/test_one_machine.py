"""Processes on one machine share memory, and sum there before anything crosses the network."""

import asyncio
import os
import signal
import socket
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import ringlet
from lab import report, results, wait_until
from ringlet._collectives import Communicator
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._network import platform, shared_memory
from tests.collectives.harness import connection_pair
from tests.connectivity.members import Job, checked_sum
from tests.group.test_faults import await_progress, reduce_until_lost, reduce_until_told

MIB = 1 << 20


def loopback_bytes(group):
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    checked_sum(group, 4 * MIB)
    sent = np.arange(MIB)
    group.send(sent, 1) if group.rank == 0 else np.testing.assert_array_equal(group.recv(-sent, 0), sent)
    group.barrier()
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before


def segments(pid):
    return {
        line.split()[4]
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
        if "memfd:ringlet" in line
    }


def test_no_data_passes_a_socket_and_the_segments_have_no_names(lab):
    job = Job(lab.hosts(1) * 2)
    assert max(job.do(f"{__name__}:loopback_bytes")) < MIB
    first, second = (segments(process.pid) for process in job.processes)
    assert len(first) == 3 and first == second  # for records, for sums and for messages
    for path in Path(f"/proc/{job.processes[0].pid}/fd").iterdir():
        if "memfd:ringlet" in os.readlink(path):
            assert path.stat().st_nlink == 0
            break
    else:
        pytest.fail("the segment is not open")
    job.close()


def measure_loopback():
    with ringlet.join(size=2) as group:
        return loopback_bytes(group)


def test_beside_a_process_without_the_extension_all_but_large_sums_go_by_tcp(lab):
    host = lab.hosts(1)[0]
    pair = [host.start(measure_loopback), host.start(measure_loopback, env={"RINGLET_KERNELS": "numpy"})]
    assert all(8 * MIB < nbytes < 9 * MIB for nbytes in results(pair))


def test_a_killed_process_is_noticed_at_once(lab):
    host, settings = lab.hosts(1)[0], {"silence_timeout": 1000, "stall_timeout": 1000}
    victim, *others = [host.start(reduce_until_lost, 3, **settings) for _ in range(3)]
    victim.expect("running")
    assert segments(victim.pid)
    victim.kill()
    for message in results(others):
        assert f"{host.name} (" in message and "has died" in message


def test_resets_cost_only_time_and_old_segments_are_given_back(lab):
    hosts = lab.hosts(2)
    processes = [host.start(reduce_until_told, 4) for host in hosts * 2]
    changes = await_progress(processes[0])
    for turn in range(4):
        assert hosts[turn % 2].reset_connections()
        changes = await_progress(processes[0], changes + 1)
    assert [len(segments(process.pid)) for process in processes] == [1] * 4
    processes[0].tell()
    results(processes)


def test_large_sums_on_one_machine_go_on_through_resets_and_old_memory_is_given_back(lab):
    host = lab.hosts(1)[0]
    processes = [host.start(reduce_until_told, 3) for _ in range(3)]
    changes = await_progress(processes[0])
    for _ in range(4):
        assert host.reset_connections()
        changes = await_progress(processes[0], changes + 1)
    # A segment with each of the others, and the common memory.
    wait_until(lambda: [len(segments(process.pid)) for process in processes] == [3] * 3)
    processes[0].tell()
    results(processes)


def lose_the_other_in_a_large_sum():
    with ringlet.join(size=2, elastic=True) as group:
        group.all_reduce(np.ones(MIB))
        report("rank", group.rank)
        if group.rank:
            Communicator.run = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        return np.unique(group.all_reduce(np.full(MIB, 5.0))).tolist()


def test_a_sum_that_starts_again_takes_nothing_from_the_old_common_memory(local):
    processes = [local.start(lose_the_other_in_a_large_sum) for _ in range(2)]
    assert min(processes, key=lambda process: process.expect("rank")).result() == [5]


def talk_in_subgroups():
    with ringlet.join(size=2) as group:
        group.barrier()
        for turn in range(8):
            subgroup = Collectives(dispatcher_of(group).subgroup(f"turn {turn}", [0, 1]))
            subgroup.send(np.ones(1), 1 - group.rank)
            subgroup.recv(np.ones(1), 1 - group.rank)
            dispatcher_of(subgroup).leave(60)
            wait_until(lambda left=subgroup: dispatcher_of(left).runner("").membership.ended)
        # The group's own link, and those of the last subgroup.
        wait_until(lambda: len(segments(os.getpid())) <= 3)
        group.barrier()


def test_the_segments_of_a_closed_subgroup_are_given_back(local):
    results([local.start(talk_in_subgroups) for _ in range(2)])


def test_two_machines_of_two_send_what_two_of_one_would(lab):
    hosts = lab.hosts(2)
    job = Job(hosts * 2)
    job.do("describe")
    before = np.array([host.interface.sent for host in hosts])
    job.do("sums", 1, 4 * MIB)
    sent = [host.interface.sent for host in hosts] - before
    assert (sent > 16 * MIB).all() and (sent < 18 * MIB).all()


def hand_over(meddle=lambda session: None):
    ends = connection_pair()

    async def both():
        taking = asyncio.create_task(shared_memory.take(ends[1]))
        await asyncio.sleep(0)
        meddle(ends[1])
        return await shared_memory.offer(ends[0]), await taking

    with ends[0].sock, ends[1].sock:
        return asyncio.run(both())


@pytest.fixture(params=["linux", "darwin"] if platform.SYSTEM == "linux" else ["darwin"])
def either_system(request, monkeypatch):
    """On Linux, macOS is faked: its calls exist there too."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        monkeypatch.setattr(platform, "SYSTEM", request.param)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield
        assert not os.listdir(folder) and not list(Path("/dev/shm").glob("ringlet-*"))


def test_a_segment_from_a_stranger_is_not_taken(either_system):
    def send_another(session):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, tempfile.TemporaryFile() as file:
            file.truncate(shared_memory.SEGMENT_BYTES)
            sock.connect(shared_memory._meeting_point(shared_memory._secret_of(session))[0])
            sock.send(b"no descriptor")
            socket.send_fds(sock, [bytes(32)], [file.fileno()])

    offered, taken = hand_over(send_another)
    offered.memory[-5:] = b"hello"
    assert taken.memory[-5:] == b"hello" and {offered.side, taken.side} == {0, 1}


def test_a_python_built_without_memfd_create_shares_memory_too(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    offered, taken = hand_over()
    offered.memory[:5] = b"hello"
    assert taken.memory[:5] == b"hello"


def refuse(*_):
    raise PermissionError("a sandbox forbids it")


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [("nameless_memory", refuse), ("unix_address", refuse), ("unix_address", lambda name: "/absent/x")],
)
def test_both_ends_do_without_if_one_cannot(either_system, monkeypatch, name, stand_in):
    monkeypatch.setattr(platform, name, stand_in)
    assert hand_over() == (None, None)
