"""`torchrun --rdzv-backend=ringlet`."""

import signal
import subprocess
import sys

import pytest

from lab import needs_module, results, wait_until

TORCHRUN = ["torchrun", "--rdzv-backend=ringlet"]
SUM = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
value = torch.tensor(int(sys.argv[1]))
dist.all_reduce(value)
print(dist.get_rank(), value.item())
dist.destroy_process_group()
"""
# Workers are shells, since importing torch takes seconds. Each says its round, and obeys a file.
OBEY = """
echo "size $WORLD_SIZE."
cd "$1"
while [ ! -e finish ]; do rm "fail-$0" 2>/dev/null && exit 1; sleep 0.1; done
"""


@pytest.fixture(autouse=True)
def _torch():
    needs_module("torch")


def test_gloo_forms_with_no_endpoint(lab):
    script = lab.directory / "sum.py"
    script.write_text(SUM)
    hosts = lab.hosts(2)
    for host in hosts:
        host.add_bridge("docker0", "172.17.0.1/16")
    processes = [host.start([*TORCHRUN, "--nnodes=2", script, 3 + i]) for i, host in enumerate(hosts)]
    assert sorted(results(processes, 150)) == ["0 7\n", "1 7\n"]
    assert not any(word in process.stderr for process in processes for word in ("Traceback", "retrying"))


def test_an_elastic_job_grows_restarts_keeps_a_spare_and_replaces_a_lost_agent(lab):
    def start(host):
        options = ["--nnodes=1:2", "--max-restarts=1", "--no-python"]
        return host.start([*TORCHRUN, *options, "sh", "-c", OBEY, host.name, lab.directory])

    def expect_rounds(process, *sizes):
        wanted = "".join(f"size {size}.\n" for size in sizes)
        wait_until(lambda: process.stdout == wanted, what=f"rounds of {sizes}")

    hosts = lab.hosts(3)
    first = start(hosts[0])
    expect_rounds(first, 1)
    second = start(hosts[1])
    expect_rounds(first, 1, 2)
    expect_rounds(second, 2)

    (lab.directory / "fail-host1").touch()
    expect_rounds(first, 1, 2, 2)
    expect_rounds(second, 2, 2)

    spare = start(hosts[2])
    spare.expect_output("to end the launch")
    second.send_signal(signal.SIGTERM)
    expect_rounds(first, 1, 2, 2, 2)
    expect_rounds(spare, 2)

    (lab.directory / "finish").touch()
    results([first, spare])


def test_the_entry_point_imports_nothing():
    code = """
import sys
from importlib.metadata import entry_points
assert callable(entry_points(group="torchrun.handlers")["ringlet"].load()())
assert not {"ringlet", "numpy", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
