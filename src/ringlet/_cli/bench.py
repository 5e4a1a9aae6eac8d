"""`ringlet bench`: how fast all-reduce is between these machines."""

import json
import time

import click
import numpy as np
import psutil

import ringlet
from ringlet import _collectives, _kernels
from ringlet._cli import prediction, workload
from ringlet._cli.local_nodes import Emit, Event, LocalNodes
from ringlet._cli.options import Keywords, join_options, json_option, with_own_name
from ringlet._cli.prediction import parse_count, parse_seconds
from ringlet._dtypes import Array
from ringlet._errors import RingletError
from ringlet._membership.view import MAX_MEMBERS
from ringlet._text import printable

_ROW = "{:>10}  {:>10}  {:>12}  {:>12}  {:>6}"
_TRIALS = 5
_TRIAL_SECONDS = 0.05
_PATIENCE_SECONDS = 5.0  # on a slow link a large size gets fewer trials


def _sizes(text: str) -> list[int]:
    return [workload.parse_bytes(part) for part in text.split(",") if part.strip()]


@click.command()
@click.option(
    "--local", type=click.IntRange(1, MAX_MEMBERS), metavar="N", help="Run N processes here, on loopback."
)
@click.option("--sizes", type=_sizes, default="1K,64K,1M,25M", show_default=True, help="Bytes in each array.")
@click.option("--dtype", type=click.Choice(list(workload.DTYPES)), default="float32", show_default=True)
@click.option("--model-size", type=parse_count, metavar="N", help="Predict gains for N parameters, as 3M.")
@click.option("--step-time", type=parse_seconds, metavar="T", help="Its step on one machine, such as 250ms.")
@join_options("name", "size", "primary", "peers", "interface", "open", "encrypt", "timeout")
@json_option
def bench(
    local: int | None,
    sizes: list[int],
    dtype: str,
    model_size: int | None,
    step_time: float | None,
    settings: Keywords,
    as_json: bool,
) -> None:
    """Time all-reduce. Run the same command on each machine, or use --local.

    Algorithm bandwidth is size over time. Bus bandwidth is that times 2(n-1)/n: what each link carries in
    each direction, to compare with its rated speed.
    """
    if local and settings.get("size", local) != local:
        raise click.UsageError("--local N sets the size: leave out --size.")
    _check_sizes(sizes, dtype, local or 1)
    if (model_size is None) != (step_time is None):
        raise click.UsageError("--model-size and --step-time go together.")
    model = {"parameters": model_size, "step_seconds": step_time} if model_size else None
    settings = with_own_name(settings, "bench") | {"elastic": False}
    report: Event = {}

    def on_event(event: Event) -> None:
        if "members" in event:
            report.update(event, results=[])
            text = _heading(event)
        elif "prediction" in event:
            report.update(event)
            text = prediction.table(event["prediction"])
        else:
            report["results"].append(event)
            text = _line(event)
        if not as_json:
            click.echo(text)

    if local is None:
        click.echo("Looking for the other machines...", err=True)
        measure(settings, on_event, sizes, dtype, model)
    else:
        with LocalNodes(settings | {"size": local}) as nodes:
            for _ in range(local):
                nodes.start(measure, sizes=sizes, dtype=dtype, model=model)
            for number, event in nodes.events():
                if number == 0:
                    on_event(event)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    if wrong := sum(row["wrong"] for row in report["results"]):
        raise RingletError(f"{wrong} elements came back wrong. Please report this, with the output above.")


def _check_sizes(sizes: list[int], dtype: str, processes: int) -> None:
    if not sizes or min(sizes) < workload.DTYPES[dtype].itemsize:
        raise click.BadParameter(f"each size must hold at least one {dtype}", param_hint="--sizes")
    # Each process holds the array and one result buffer.
    if (needed := 2 * max(sizes) * processes) > psutil.virtual_memory().total:
        problem = f"this would need {workload.format_bytes(needed)} of memory, more than this machine has"
        raise click.BadParameter(problem, param_hint="--sizes")


def _heading(group: Event) -> str:
    names = ", ".join(map(printable, group["members"]))
    return (
        f"Members ({len(group['members'])}): {names}\n"
        f"Sum of {group['dtype']}. Here: {group['kernels']} kernels, {group['executor']} executor.\n\n"
        + _ROW.format("size", "time (ms)", "algbw (MB/s)", "busbw (MB/s)", "wrong")
    )


def _line(row: Event) -> str:
    return _ROW.format(
        workload.format_bytes(row["bytes"]),
        f"{row['seconds'] * 1e3:.3f}",
        f"{row['algorithm_bytes_per_second'] / 1e6:.1f}",
        f"{row['bus_bytes_per_second'] / 1e6:.1f}",
        row["wrong"],
    )


def measure(settings: Keywords, emit: Emit, sizes: list[int], dtype: str, model: Event | None = None) -> None:
    """Emit a description of the group, a row for each size, and a prediction for `model` if there is one.

    All members emit the same rows.
    """
    with ringlet.join(**settings) as group:
        emit(
            {
                "members": [member.name for member in group.members],
                "dtype": dtype,
                "kernels": _kernels.implementation,
                "executor": _collectives.executor_name(),
            }
        )
        element = workload.DTYPES[dtype]
        for size in sizes:
            emit(_row(group, np.empty(size // element.itemsize, element)))
        if model:
            emit({"prediction": prediction.predict(group, **model)})


def _row(group: ringlet.Group, array: Array) -> Event:
    # The check also warms up. Timing sums zeros, as repeated sums in place would overflow.
    workload.fill(array, group.rank)
    group.all_reduce(array)
    wrong = workload.count_wrong(array, group.size)
    array.view(np.uint8).fill(0)
    once = _time(group, array, 1)
    calls = max(1, int(_TRIAL_SECONDS / once))
    trials = min(_TRIALS - 1, int(_PATIENCE_SECONDS / once))
    times = [once if calls == 1 else _time(group, array, calls)]
    times += [_time(group, array, calls) for _ in range(trials)]
    wrong += int(np.count_nonzero(array.view(f"u{array.itemsize}")))

    seconds = float(np.median(times))
    return {
        "bytes": array.nbytes,
        "seconds": seconds,
        "algorithm_bytes_per_second": array.nbytes / seconds,
        "bus_bytes_per_second": array.nbytes / seconds * 2 * (group.size - 1) / group.size,
        "wrong": int(group.all_reduce(np.array([wrong]))[0]),
    }


def _time(group: ringlet.Group, array: Array, calls: int) -> float:
    """Seconds per call on the slowest member. All get the same figure, and so plan the same calls."""
    group.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        group.all_reduce(array)
    elapsed = np.array([time.perf_counter() - start])
    return float(group.all_reduce(elapsed, op="max")[0]) / calls
