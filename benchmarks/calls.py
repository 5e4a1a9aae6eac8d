"""Each call of torch.distributed on ringlet, encrypted, and on Gloo, in clear, between the same two hosts.

A size is that of one rank's input. `send` goes there and back, and counts one way. Results are checked.
"""

import os
import random
import time

import click

from benchmarks import harness
from benchmarks.harness import list_option, one_of
from benchmarks.race import TRIAL_SECONDS, Timing
from lab import Lab
from lab.child import listen, report
from ringlet._cli.workload import format_bytes, parse_bytes

CALLS = ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "send")
BACKENDS = ("ringlet", "gloo")


def prepare(call, count):
    """The call, the tensor that it writes, and what that should hold after the first."""
    import torch
    import torch.distributed as dist

    rank = dist.get_rank()
    inputs = [(torch.arange(count) % 251 + 1000 * each).float() for each in range(2)]
    x, total = inputs[rank].clone(), inputs[0] + inputs[1]
    out = torch.empty({"all_gather": 2 * count, "reduce_scatter": count // 2}.get(call, count))

    def there_and_back():
        for sender in range(2):
            dist.send(x, 1 - rank) if rank == sender else dist.recv(out, sender)

    return {
        "all_reduce": (lambda: dist.all_reduce(x), x, total),
        "reduce": (lambda: dist.reduce(x, 0), x, total if rank == 0 else x),
        "broadcast": (lambda: dist.broadcast(x, 0), x, inputs[0]),
        "all_gather": (lambda: dist.all_gather_single(out, x), out, torch.cat(inputs)),
        "reduce_scatter": (lambda: dist.reduce_scatter_single(out, x), out, total.chunk(2)[rank]),
        "all_to_all": (
            lambda: dist.all_to_all_single(out, x),
            out,
            torch.cat([each.chunk(2)[rank] for each in inputs]),
        ),
        "send": (there_and_back, out, inputs[1 - rank]),
    }[call], x


def member(backend, rank, store):
    import torch
    import torch.distributed as dist

    import ringlet.torch  # noqa: F401 (it registers the backend)

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    method = "ringlet://" if backend == "ringlet" else f"file://{store}"
    dist.init_process_group(backend, init_method=method, rank=rank, world_size=2)
    while order := listen(3600):
        call, size, repeats = order
        (run, result, expected), x = prepare(call, size // 4)
        run()
        assert torch.equal(result, expected), f"{call} is wrong on {backend}"
        x.zero_()  # Repeated sums in place would overflow.
        dist.barrier()
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        dist.barrier()  # A root may be ahead of those that it sends to.
        report("seconds", (time.perf_counter() - started) / repeats / (2 if call == "send" else 1))


def trial(team, call, size, repeats):
    for process in team:
        process.tell([call, size, repeats])
    return max(process.expect("seconds", 180) for process in team)


def compare(teams, call, size, rounds):
    repeats = {name: max(4, int(TRIAL_SECONDS / trial(team, call, size, 4))) for name, team in teams.items()}
    timings = {name: Timing() for name in teams}
    for _ in range(rounds):
        for name in random.sample(BACKENDS, 2):
            timings[name].samples.append(trial(teams[name], call, size, repeats[name]))
    return timings


@click.command(help=__doc__)
@list_option("--calls", ",".join(CALLS), one_of(CALLS), "Which calls.")
@list_option("--sizes", "4K,1M,16M", parse_bytes, "Bytes in a rank's input.")
@click.option("--rounds", type=click.IntRange(min=2), default=7, show_default=True)
@click.option("--one-host", is_flag=True, help="Run both processes on one host.")
def main(calls, sizes, rounds, one_host):
    harness.enter_private_network()
    with Lab() as lab:
        hosts, store = lab.hosts(1) * 2 if one_host else lab.hosts(2), str(lab.directory / "store")
        teams = {
            name: [host.start(member, name, rank, store) for rank, host in enumerate(hosts)]
            for name in BACKENDS
        }
        results = {call: [compare(teams, call, size, rounds) for size in sizes] for call in calls}
    header = ["", *map(format_bytes, sizes)]
    rows = [
        [f"{call}, {name}", *(each[name] for each in results[call])] for call in calls for name in BACKENDS
    ]
    harness.print_table(f"Milliseconds; {harness.machine()}", header, rows)
    rows = [
        [call, *(f"{each['gloo'].median / each['ringlet'].median:.2f}x" for each in results[call])]
        for call in calls
    ]
    harness.print_table("Times faster than Gloo", header, rows)


if __name__ == "__main__":
    main()
