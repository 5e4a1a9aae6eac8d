"""What a transfer sends, and how it goes on after a break."""

import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringlet
from lab import listen, needs_module, report, results, wait_until
from lab.trainer import await_members, finish, train
from ringlet._errors import RingletError
from ringlet._group.collectives import dispatcher_of
from ringlet._transfer import Download, Entry, Spool, download, entry_digest

MIB = 1 << 20


def test_a_transfer_resumes_after_resets_and_outlasts_the_limit_of_a_group_that_is_too_small(lab):
    hosts = lab.hosts(2, rate="40mbit")
    job = {"length": 10, "ballast": 20 * MIB, "min_size": 2, "stall_timeout": 3}
    holder, first = [host.start(train, size=2, **job) for host in hosts]
    await_members(holder, *hosts)
    spare = lab.hosts(1, rate="40mbit")[0]
    holder.stop()  # So that its wait for a second member begins only once the newcomer is there.
    first.kill()
    newcomer = spare.start(train, **job | {"stall_timeout": 60})
    wait_until(lambda: spare.interface.sent > 2000)
    holder.cont()
    for share in (5, 10, 15):
        wait_until(lambda: spare.interface.received > share * MIB, timeout=60)  # noqa: B023
        spare.reset_connections()
    await_members(newcomer, hosts[0], spare)
    finish(holder, newcomer)
    assert spare.interface.received < 1.3 * 20 * MIB


def test_a_newcomer_gets_in_through_dropouts_and_a_change_of_address(lab):
    holder, late = hosts = lab.hosts(2, lab.switch("10.9.0.0/24"), rate="20mbit")
    job = {"length": 10, "ballast": 10 * MIB, "silence_timeout": 6}
    member = holder.start(train, size=1, **job)
    await_members(member, holder)
    newcomer = late.start(train, **job)
    wait_until(lambda: late.interface.received > 2 * MIB, timeout=60)
    late.cut()
    wait_until(lambda: ":52415" not in holder.run("ss", "-Htn", "state", "established"))
    member.drain("step")
    late.heal()
    wait_until(lambda: late.interface.received > 6 * MIB, timeout=60)
    late.interface.set_addresses("10.9.0.50/24")
    assert member.expect("step")["names"] == [host.name for host in hosts], "the pause was given up"
    finish(member, newcomer)
    assert late.interface.received < 1.3 * 10 * MIB and "did not arrive" not in newcomer.stderr


def found_with(ballast):
    logging.basicConfig()
    with ringlet.join(size=2, silence_timeout=1) as group:
        state = {"ballast": np.full(ballast, 7 - group.rank, np.uint8)}
        for _ in group.steps(1, state):
            return bool((state["ballast"] == 7).all())


def test_a_founder_takes_the_state_through_as_many_outages_as_its_group_outlasts(lab):
    hosts = lab.hosts(2, rate="20mbit")
    processes = [host.start(found_with, 6 * MIB) for host in hosts]
    for count in (1, 2):
        wait_until(lambda: sum(host.interface.received for host in hosts) > 2 * count * MIB, timeout=60)  # noqa: B023
        before = [process.stderr.count("has been unreachable") for process in processes]
        hosts[0].cut()
        for process, warnings in zip(processes, before, strict=True):
            wait_until(lambda: process.stderr.count("has been unreachable") > warnings)  # noqa: B023
        hosts[0].heal()
    assert results(processes) == [True, True]


class Files:
    manifest = b"two files"

    def __init__(self):
        self.data = {"good": b"a" * 300_000, "bad": b"b" * 10, "empty": b""}
        self.entries = [Entry(name, entry_digest("", x), len(x), False) for name, x in self.data.items()]
        self.data["bad"] = b"c" * 10

    def read(self, entry):
        return self.data[entry.name]


def trade_files():
    with ringlet.join(size=2, silence_timeout=1) as group, Spool() as spool:
        engine = dispatcher_of(group).engine
        with engine.transfers.serving("files", Files()):
            download = Download(engine.node, group.members[1 - group.rank].id, "files")
            manifest, (good, bad, empty) = download.describe()
            download.fetch([good, empty], spool)
            with pytest.raises(OSError, match="'bad' does not match its digest"):
                download.fetch([bad], spool)
            with pytest.raises(RingletError, match="has not arrived"):
                spool.read_into(bad, memoryview(bytearray(10)))
            spool.read_into(good, memoryview(content := bytearray(good.nbytes)))
            group.barrier()
        group.barrier()
        with pytest.raises(OSError):
            download.describe()
        group.barrier()
    return manifest.decode(), content == b"a" * 300_000


def test_entries_are_checked_and_a_withdrawn_source_is_an_error(local):
    assert results([local.start(trade_files) for _ in range(2)]) == [["two files", True]] * 2


def test_a_full_temporary_folder_is_named(monkeypatch, tmp_path):
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no device that is always full")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: SIM115
    files = Files()
    with Spool() as spool, pytest.raises(RingletError, match=f"folder {tmp_path}: No space left.*TMPDIR"):
        spool.append(files.entries[0], memoryview(files.read(files.entries[0])))


def fetch_from_a_stuck_disk():
    """Rank 0's disk answers once rank 1 has said what it is waiting for."""
    download.REPORT_AFTER, files, said = 0.1, Files(), threading.Event()
    logging.getLogger("ringlet").addFilter(lambda record: "has sent nothing" in record.msg and said.set())
    files.read = lambda entry: said.wait() and files.data[entry.name]
    with ringlet.join(size=2) as group, Spool() as spool, ThreadPoolExecutor() as pool:
        engine = dispatcher_of(group).engine
        engine.transfers.offer("files", files)
        if group.rank:
            source = Download(engine.node, group.members[0].id, "files")
            fetching = pool.submit(source.fetch, files.entries[:1], spool)
            warned = said.wait(10)
        group.barrier()
        said.set()
        assert not group.rank or (warned, fetching.result()) == (True, None)
        group.barrier()


def test_a_donor_that_is_slow_to_read_is_named_and_waited_for(local):
    results([local.start(fetch_from_a_stuck_disk) for _ in range(2)])


def tune(base, lr=0.1, directory=None, steps=10**6, **settings):
    import torch

    logging.basicConfig()
    model = torch.nn.ModuleDict(
        {name: torch.nn.Linear(1024, 1024 if name == "base" else 1) for name in ("base", "head")}
    )
    torch.manual_seed(base)
    model["base"].reset_parameters()
    model["base"].requires_grad_(False)
    optimizer = torch.optim.SGD(model["head"].parameters(), lr=lr)
    report("built")
    listen()
    with ringlet.join(elastic=True, **settings) as group:
        for step in group.steps(steps, {"model": model, "optimizer": optimizer}, checkpoint=directory):
            with step:
                group.barrier()
                report("step", [step.index, group.size])
                if group.size == 3:
                    break
                time.sleep(0.02)
    return [float(parameter.sum()) for parameter in model.parameters()]


def test_frozen_weights_go_only_to_who_lacks_them_while_the_group_trains(lab):
    needs_module("torch")
    hosts = lab.hosts(3, rate="20mbit")
    first = hosts[0].start(tune, base=1, size=1)
    second, third = hosts[1].start(tune, base=1, lr=0.2), hosts[2].start(tune, base=2)
    first.tell()
    first.expect("step")
    second.tell()
    second.expect("step")
    assert hosts[1].interface.received < 0.05 * 4 * MIB
    second.expect_output("do not run the same job")
    third.expect("built")
    third.tell()
    wait_until(lambda: hosts[2].interface.received > MIB, timeout=60)
    first.drain("step")
    first.expect("step")
    assert hosts[2].interface.received < 4 * MIB, "the group made no step during the transfer"
    sums = results([first, second, third])
    assert sums == [sums[0]] * 3
    assert first.stderr.count("do not run the same job") == 1 and "0.2 there, 0.1 here" in first.stderr


def test_resuming_names_the_settings_that_it_overrides(local, tmp_path):
    needs_module("torch")
    processes = [local.start(tune, 1, lr, tmp_path, steps, size=1) for lr, steps in [(0.1, 2), (0.5, 3)]]
    for process in processes:
        process.tell()
        process.result()
    assert "resuming at step 2" in processes[1].stderr and "is 0.1, not 0.5" in processes[1].stderr
