import json
import sys

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from lab import alive, results, wait_until
from ringlet._cli import main, workload


def test_local_reports_bandwidths_and_no_wrong_element(local):
    command = [sys.executable, "-m", "ringlet", "bench", "--local", "3", "--json"]
    report = json.loads(local.start([*command, "--sizes", "6, 300K,", "--dtype", "bfloat16"]).result())
    assert len(report["members"]) == 3
    assert report["kernels"] in {"avx2", "neon", "scalar", "numpy"} and report["executor"]
    assert [(row["bytes"], row["wrong"]) for row in report["results"]] == [(6, 0), (307_200, 0)]
    for row in report["results"]:
        assert row["algorithm_bytes_per_second"] == pytest.approx(row["bytes"] / row["seconds"])
        assert row["bus_bytes_per_second"] == pytest.approx(row["algorithm_bytes_per_second"] * 4 / 3)
    assert not local.home.exists()


def test_two_hosts_print_one_table_that_the_wire_can_bear(lab):
    hosts = lab.hosts(2, rate="100mbit")
    tables = results(host.start(["ringlet", "bench", "--size", "2", "--sizes", "1M"]) for host in hosts)
    assert tables[0] == tables[1]
    assert "host0" in tables[0] and "host1" in tables[0]
    *size, _, _, bus, wrong = tables[0].splitlines()[-1].split()
    assert (size, wrong) == (["1", "MiB"], "0")
    assert 0 < float(bus) < 12.5


def test_local_sends_nothing_to_the_network(lab):
    [host] = lab.hosts(1, lab.switch("10.1.0.0/24"))
    host.sysctl("net.ipv6.conf.eth0.disable_ipv6", 1)  # or the kernel would speak for itself
    host.ip("route add default via 10.1.0.254")
    before = host.interface.sent
    assert "Members (2)" in host.start(["ringlet", "bench", "--local", "2", "--sizes", "4"]).result()
    assert host.interface.sent == before


def test_being_alone_is_one_clear_error(local):
    process = local.start(["ringlet", "bench", "--size", "2", "--timeout", "0.3"])
    assert process.wait() == 1
    assert "Error: " in process.stderr and "Traceback" not in process.stderr
    assert process.stdout == ""


@pytest.mark.parametrize("ending", ["interrupt", "kill", "lose a node"])
def test_no_node_is_left_behind(local, ending):
    command = ["ringlet", "bench", "--local", "2", "--sizes", "1K," * 500]
    process = local.start(command, env={"TMPDIR": local.directory})
    process.expect_output("busbw")
    nodes = psutil.Process(process.pid).children()
    assert len(nodes) == 2
    {"interrupt": process.interrupt, "kill": process.kill, "lose a node": nodes[1].kill}[ending]()
    assert process.wait() == {"interrupt": 130, "kill": -9, "lose a node": 1}[ending]
    wait_until(lambda: not any(map(alive, nodes)), 10, "the nodes to end")
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("dtype", workload.DTYPES.values())
def test_the_check_counts_wrong_elements(dtype):
    def decode(array):
        if dtype.names:
            return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return array

    inputs = np.empty((3, 70_000), dtype)
    for rank, array in enumerate(inputs):
        workload.fill(array, rank)
    total = decode(inputs).sum(axis=0)
    total = (
        (total.view(np.uint32) >> 16).astype(np.uint16).view(dtype) if dtype.names else total.astype(dtype)
    )
    assert workload.count_wrong(total, 3) == 0
    assert workload.count_wrong(total, 4) == 70_000
    assert workload.count_wrong(np.roll(total, 4096), 3) > 50_000
    total[-1] = inputs[0, -1]
    assert workload.count_wrong(total, 3) == 1


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--sizes lots", "'lots' is not a size"),
        ("--sizes 2", "at least one float32"),
        ("--sizes 999999G", "more than this machine has"),
        ("--local 65", "--local"),
        ("--local 2 --size 3", "leave out --size"),
        ("--local 2 --open", "--open does not apply"),
    ],
)
def test_bad_options_are_named(arguments, complaint):
    result = CliRunner().invoke(main, ["bench", *arguments.split()])
    assert result.exit_code == 2
    assert complaint in result.output
