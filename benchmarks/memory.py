"""The memory that ringlet adds to a process: peak resident size, less what it was just before `join`."""

import re
from pathlib import Path

import click
import numpy as np

import ringlet
from benchmarks import harness
from lab import Lab, results
from ringlet._cli import workload


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def member(hosts, size):
    join = ringlet.join
    array = np.ones(size // 4, np.float32)
    before = _resident("VmRSS")
    with join(size=hosts) as group:
        for _ in range(3):
            workload.fill(array, group.rank)
            group.all_reduce(array)
    extra = _resident("VmHWM") - before
    if wrong := workload.count_wrong(array, hosts):
        raise AssertionError(f"{wrong} elements are wrong")
    return extra


@click.command(help=__doc__)
@harness.list_option("--hosts", "2,4", click.IntRange(2, 64), "Numbers of hosts.")
@harness.list_option("--sizes", "25M,256M,1G", workload.parse_bytes, "Bytes in the array.")
def main(hosts, sizes):
    harness.enter_private_network()
    rows = []
    for count in hosts:
        for size in sizes:
            with Lab() as lab:
                extra = max(results([host.start(member, count, size) for host in lab.hosts(count)], 600))
            mebibytes = (f"{amount / 2**20:.0f}" for amount in (extra, extra - size))
            rows.append([count, workload.format_bytes(size), *mebibytes])
    header = ["hosts", "array", "extra, MiB", "beyond one result buffer, MiB"]
    harness.print_table("Extra memory of the hungriest member, float32", header, rows)


if __name__ == "__main__":
    main()
