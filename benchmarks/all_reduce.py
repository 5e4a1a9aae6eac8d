"""All-reduce in ringlet, Gloo, Open MPI and MLX, and the same bytes over a bare socket, on the same hosts.

    python -m benchmarks.all_reduce
    python -m benchmarks.all_reduce --hosts 2,4 --rates 1gbit --sizes 25M --json out.json --plot out.png

Only `ringlet` encrypts. Every round checks each contender's result. A figure is the median over the rounds
of the slowest host's time per call, with half the distance between the quartiles.
"""

import importlib.metadata
import itertools
import json
from pathlib import Path

import click
import psutil

from benchmarks import harness
from benchmarks.contenders import CONTENDERS
from benchmarks.harness import list_option, note, one_of, parse_rate, print_table
from benchmarks.race import Race, Timing
from ringlet import _collectives, _kernels
from ringlet._cli.workload import DTYPES, format_bytes, parse_bytes
from ringlet._extras import require

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@list_option("--contenders", "ringlet,ringlet-clear,gloo,mpi,mlx,floor", one_of(CONTENDERS), "Who runs.")
@list_option("--sizes", "1K,64K,1M,25M", parse_bytes, "Bytes in the array.")
@list_option("--dtypes", "float32", one_of(DTYPES), "Element types.")
@list_option("--hosts", "2", click.IntRange(1, 64), "Numbers of hosts.")
@list_option("--processes", "1", click.IntRange(1, 32), "Numbers of processes on each host.")
@list_option("--rates", "unshaped", parse_rate, "Link speeds: unshaped, 1gbit, 100mbit...")
@click.option("--rounds", type=click.IntRange(min=2), default=7, show_default=True)
@click.option(
    "--pin/--no-pin", default=None, help="One core for each process. Default: as suits each contender."
)
@click.option("--json", "json_file", type=_FILE, help="Write every sample here.")
@click.option("--plot", "plot_file", type=_FILE, help="Draw bus bandwidth against size here.")
def main(contenders, sizes, dtypes, hosts, processes, rates, rounds, pin, json_file, plot_file):
    harness.enter_private_network()
    if plot_file:
        require("matplotlib", "plot")
    left_out = {name: lacks for name in contenders if (lacks := CONTENDERS[name].lacks())}
    for name, lacks in left_out.items():
        note(f"Leaving out {name}: {', '.join(lacks)} not installed.")
    contenders = [name for name in contenders if name not in left_out]

    report = {"machine": harness.machine(), "versions": _versions(), "pinned": pin, "left_out": left_out}
    report |= {"kernels": _kernels.implementation, "executor": _collectives.executor_name(), "results": []}
    print(f"{report['machine']}; {report['kernels']} kernels, {report['executor']} executor.")
    for count, each in itertools.product(hosts, processes):
        # The others have one port for each address.
        able = [name for name in contenders if each == 1 or name not in ("mlx", "floor")]
        with Race(able, count, processes=each, pin=pin) as race:
            for rate in rates:
                race.shape(rate)
                entries = list(itertools.product(able, dtypes))
                timings = {
                    size: race.run(size, entries, rounds) for size in sizes if _fits(size, count * each)
                }
                for dtype in dtypes:
                    case = {"hosts": count, "processes": each, "rate": rate or "unshaped", "dtype": dtype}
                    _print_case(case, contenders, timings)
                    report["results"] += _records(case, timings)
                if json_file:
                    json_file.write_text(json.dumps(report, indent=2) + "\n")
    if plot_file and report["results"]:
        _plot(report["results"], plot_file)


def _fits(size: int, hosts: int) -> bool:
    # On each host: one array in use, and the buffers that the contenders keep between calls.
    if 7 * size * hosts < psutil.virtual_memory().available:
        return True
    note(f"Leaving out {format_bytes(size)} in {hosts} processes: it may not fit in memory.")
    return False


def _versions() -> dict[str, str]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {name: installed[name] for name in ("ringlet", "torch", "mlx", "mpi4py") if name in installed}


def _title(case: dict) -> str:
    each = f" of {case['processes']} processes" if case["processes"] > 1 else ""
    return f"{case['hosts']} host{'s' * (case['hosts'] > 1)}{each}, {case['rate']}, {case['dtype']}"


def _print_case(case: dict, contenders: list[str], timings: dict[int, dict[tuple[str, str], Timing]]) -> None:
    header = ["", *map(format_bytes, timings)]
    rows = {
        name: [by_entry.get((name, case["dtype"])) for by_entry in timings.values()] for name in contenders
    }
    rows = {name: row for name, row in rows.items() if all(row)}
    print_table(f"{_title(case)}: milliseconds", header, [[name, *row] for name, row in rows.items()])
    for peer, label in ("mpi", "Open MPI"), ("gloo", "Gloo"):
        ratios = [
            [
                name,
                *(
                    f"{theirs.median / ours.median:.2f}x"
                    for ours, theirs in zip(row, rows[peer], strict=True)
                ),
            ]
            for name, row in rows.items()
            if peer in rows and name != peer
        ]
        if ratios:
            print_table(f"{_title(case)}: times faster than {label}", header, ratios)


def _records(case: dict, timings: dict[int, dict[tuple[str, str], Timing]]) -> list[dict]:
    return [
        case | {"contender": name, "bytes": size, "median_seconds": timing.median, "samples": timing.samples}
        for size, by_entry in timings.items()
        for (name, dtype), timing in by_entry.items()
        if dtype == case["dtype"]
    ]


def _plot(results: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    titles = list(dict.fromkeys(map(_title, results)))
    columns = min(3, len(titles))
    lines = -(-len(titles) // columns)
    figure = Figure(figsize=(6 * columns, 4.2 * lines), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(lines, columns, number, title=title, xscale="log", yscale="log")
        case = [record for record in results if _title(record) == title]
        for colour, name in enumerate(dict.fromkeys(record["contender"] for record in results)):
            if not (records := sorted((r for r in case if r["contender"] == name), key=lambda r: r["bytes"])):
                continue
            sizes = [record["bytes"] for record in records]
            line = {"color": f"C{colour}", "label": name, "linestyle": ":" if name == "floor" else "-"}
            axes.plot(sizes, [_bus(r, r["median_seconds"]) for r in records], marker="o", **line)
            slowest, fastest = ([_bus(r, pick(r["samples"])) for r in records] for pick in (max, min))
            axes.fill_between(sizes, slowest, fastest, color=f"C{colour}", alpha=0.15, linewidth=0)
        sizes = sorted({record["bytes"] for record in case})
        axes.set_xticks(sizes, map(format_bytes, sizes))
        axes.set_xticks([], minor=True)
        axes.set_ylabel("bus bandwidth (MB/s), median and range")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)


def _bus(record: dict, seconds: float) -> float:
    size = record["hosts"] * record["processes"]
    return record["bytes"] * 2 * (size - 1) / size / seconds / 1e6


if __name__ == "__main__":
    main()
