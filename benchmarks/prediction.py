"""`ringlet bench`'s predicted averaging times, beside real all-reduces of a whole model on a shaped link.

python -m benchmarks.prediction --rate 100mbit
"""

import statistics
import time

import click
import numpy as np

import ringlet
from benchmarks.harness import enter_private_network, machine, print_table
from lab import Lab, results
from ringlet._cli import prediction


def member() -> list[list[float]]:
    # A transformer of width 256, with four layers and a vocabulary of bytes: 3.3M parameters.
    layer = [(768, 256), (256, 256), (1024, 256), (256, 1024), (768,), (1024,), *[(256,)] * 6]
    shapes = [(256, 256), (128, 256), (256, 256), *layer * 4]
    rows = []
    with ringlet.join(size=2) as group:
        random = np.random.default_rng(group.rank)
        for method in prediction.METHODS:
            compression = None if method == "plain" else ringlet.Compression(method)
            times = []
            for _ in range(4):
                model = [random.standard_normal(shape, np.float32) for shape in shapes]
                group.barrier()
                start = time.perf_counter()
                group.all_reduce(model, op="mean", compression=compression)
                times.append(time.perf_counter() - start)
            predicted = prediction.averaging_seconds(group, method, sum(array.size for array in model))
            rows.append([predicted, statistics.median(times[1:])])
    return rows


@click.command()
@click.option("--rate", default="100mbit", show_default=True)
def main(rate: str) -> None:
    enter_private_network()
    with Lab() as lab:
        rows = results([host.start(member) for host in lab.hosts(2, rate=rate)], timeout=600)[0]
    print_table(
        f"Two hosts at {rate}, sharing {machine()}",
        ["method", "predicted (ms)", "real (ms)", "ratio"],
        [
            [method, f"{predicted * 1e3:.0f}", f"{real * 1e3:.0f}", f"{predicted / real:.2f}"]
            for method, (predicted, real) in zip(prediction.METHODS, rows, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
