"""How long a group takes to form, and what a member costs while it idles.

The time runs from the last host's call of `join` until every host has its first sum. Imports are not in it.
"""

import statistics
import time

import click
import numpy as np

import ringlet
from benchmarks import harness
from lab import Lab, listen, report

_PATIENCE = 160


def member(size, idle_seconds):
    join = ringlet.join
    report("imported")
    listen(_PATIENCE)
    called, used = time.monotonic(), time.process_time()
    with join(size=size, timeout=_PATIENCE) as group:
        total = group.all_reduce(np.array([group.rank + 1.0]))[0]
        report("summed", [called, time.monotonic(), time.process_time() - used, total])

        listen(_PATIENCE)
        time.sleep(idle_seconds / 2)  # until the work of forming has died down
        before = time.process_time()
        time.sleep(idle_seconds)
        report("idled", (time.process_time() - before) / idle_seconds)
        group.barrier()


def form(size, idle_seconds):
    """Return the seconds to the first sum, the CPU seconds of all for it, and each one's idle load."""
    with Lab() as lab:
        members = [host.start(member, size, idle_seconds) for host in lab.hosts(size)]

        def gather(event):
            return [process.expect(event, _PATIENCE) for process in members]

        gather("imported")
        for process in members:
            process.tell()
        called, summed, used, totals = zip(*gather("summed"), strict=True)
        if set(totals) != {size * (size + 1) / 2}:
            raise click.ClickException(f"{size} hosts got the wrong sums {totals}")
        for process in members:
            process.tell()
        return max(summed) - max(called), sum(used), gather("idled")


@click.command(help=__doc__)
@harness.list_option("--hosts", "8,32,64", click.IntRange(2, 64), "Numbers of hosts.")
@click.option(
    "--idle", type=click.FloatRange(0.1, 100), default=4, show_default=True, help="Seconds to idle."
)
def main(hosts, idle):
    harness.enter_private_network()
    rows = []
    for size in hosts:
        harness.note(f"Starting {size} hosts...")
        seconds, used, shares = form(size, idle)
        idling = [f"{pick(shares):.2%}" for pick in (statistics.median, max)]
        rows.append([size, f"{seconds:.2f}", f"{used:.2f}", *idling])
    header = ["hosts", "join to first sum, s", "CPU of all, s", "idle share of a core, median", "largest"]
    harness.print_table(f"All hosts share {harness.machine()}", header, rows)


if __name__ == "__main__":
    main()
