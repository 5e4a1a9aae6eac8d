"""A step of stock DDP on ringlet, which encrypts, and on Gloo, which does not.

    python -m benchmarks.ddp_step

Two hosts, with one core each, train the GPT of the examples on 8 x 128 random bytes a step. The same two
processes hold a model on each backend and alternate between them, step by step. A step's time is that of the
slower host. A figure is the median, with half the distance between the quartiles.
"""

import os
import statistics
import time

import click

from benchmarks import harness
from benchmarks.harness import list_option, parse_rate, print_table
from lab import Lab, listen, report, results

BACKENDS = ("ringlet", "gloo")
BATCH = 8
# DDP rebuilds its buckets in the second step.
WARM_UP = 2


def trainer():
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    from examples.gpt import CONTEXT, GPT

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("ringlet", init_method="ringlet://", world_size=2)
    models, optimizers = {}, {}
    for name, group in zip(BACKENDS, (dist.group.WORLD, dist.new_group(backend="gloo")), strict=True):
        torch.manual_seed(0)
        models[name] = DistributedDataParallel(GPT(), process_group=group)
        optimizers[name] = torch.optim.AdamW(models[name].parameters(), lr=1e-3)
    torch.manual_seed(dist.get_rank())

    def step(name, windows):
        dist.barrier()
        started = time.perf_counter()
        optimizers[name].zero_grad()
        models[name](windows).backward()
        optimizers[name].step()
        return time.perf_counter() - started

    def race(steps):
        times = {name: [] for name in BACKENDS}
        for index in range(steps):
            windows = torch.randint(256, (BATCH, CONTEXT + 1))
            for name in BACKENDS[:: -1 if index % 2 else 1]:
                times[name].append(step(name, windows))
        return times

    race(WARM_UP)
    report("ready", [sum(weights.numel() for weights in models["gloo"].parameters()), torch.__version__])
    while steps := listen():
        report("times", race(steps))
    torch.testing.assert_close(*(list(models[name].parameters()) for name in BACKENDS))
    dist.destroy_process_group()


def _summary(samples: list[float], digits: int) -> str:
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return f"{middle:.{digits}f} ± {(high - low) / 2:.{digits}f}"


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@list_option("--rates", "1gbit,unshaped", parse_rate, "Link speeds: unshaped, 1gbit, 100mbit...")
@click.option("--steps", type=click.IntRange(min=2), default=40, show_default=True, help="For each figure.")
def main(rates, steps):
    harness.enter_private_network()
    cores, rows = harness.cores(), []
    if len(cores) < 2:
        raise click.ClickException("This benchmark needs two cores.")
    with Lab() as lab:
        hosts = lab.hosts(2)
        for host, core in zip(hosts, cores, strict=False):
            host.core = core
        trainers = [host.start(trainer) for host in hosts]
        (parameters, version), _ = (process.expect("ready", 300) for process in trainers)
        for rate in rates:
            for host in hosts:
                host.interface.shape(rate)
            for process in trainers:
                process.tell(steps)
            first, second = (process.expect("times", 60 * steps) for process in trainers)
            ours, gloo = ([1e3 * t for t in map(max, first[name], second[name])] for name in BACKENDS)
            ratios = [a / b for a, b in zip(ours, gloo, strict=True)]
            rows.append([rate or "unshaped", _summary(ours, 0), _summary(gloo, 0), _summary(ratios, 3)])
        for process in trainers:
            process.tell(0)
        results(trainers)
    title = f"A DDP step of {parameters / 1e6:.1f}M parameters; torch {version}, {harness.machine()}"
    print_table(title, ["Link", "ringlet (ms)", "Gloo (ms)", "ringlet / Gloo"], rows)


if __name__ == "__main__":
    main()
