"""What each way of averaging would gain a model, for `ringlet bench --model-size N --step-time T`.

Each method is timed on a sample of float32 values, over the real links, and what it took beyond its fixed
cost is scaled to the model. With n members that each compute for T and then average for S, the speed-up over
one machine is n T / (T + S).
"""

import math
import re
import time

import click
import numpy as np

import ringlet
from ringlet._cli.local_nodes import Event
from ringlet._training.averaging.loss_costs import COSTS

METHODS = ("plain", "bf16", "fp16", "int8", "int4", "sparse", "topk", "powersgd")
# A streamed round has these steps. Each fragment has one of them to travel in.
STREAMED_STEPS, FRAGMENTS = 3, 2
# Those that cost little in loss, the mildest first, and how to ask for each.
ADVISED = {
    "plain": "no compression",
    "int8": 'compression=Compression("int8")',
    "streamed+int8": "ringlet.DiLoCo with no settings",
    "streamed+sparse": "ringlet.torch.DiLoCo with no settings, around AdamW",
}
# The advice is the mildest of them that has this share of the speed of the fastest.
FAST_ENOUGH = 0.9
SMALLEST_SAMPLE = 1 << 16
LARGEST_SAMPLE = 1 << 22
# A sample grows until it takes this long.
SAMPLE_SECONDS = 0.1

_ROW = "{:>15}  {:>20}  {:>9}  {:>13}"
_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?([a-z]*)"
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_TIMES = {"": 1, "s": 1, "sec": 1, "ms": 1e-3, "us": 1e-6, "min": 60}


def parse_count(text: str) -> int:
    """Read a number of parameters, such as `3M`, `7B`, `1.5e9` or `124_000_000`."""
    if not 1 <= (count := _parse(text, _COUNTS)) <= 1e14:
        raise click.BadParameter(f"{text[:40]!r} is not a number of parameters such as 3M, 7B or 1.5e9")
    return round(count)


def parse_seconds(text: str) -> float:
    if not 0 < (seconds := _parse(text, _TIMES)) < 1e6:
        raise click.BadParameter(f"{text[:40]!r} is not a time such as 250ms, 1.5s or 2")
    return seconds


def _parse(text: str, units: dict[str, float]) -> float:
    match = len(text) <= 40 and re.fullmatch(_NUMBER, text.strip().lower().replace("_", ""))
    return float(match[1]) * units[match[2]] if match and match[2] in units else math.nan


def predict(group: ringlet.Group, parameters: int, step_seconds: float) -> Event:
    """Every member must call this with the same `parameters`."""
    seconds = {method: averaging_seconds(group, method, parameters) for method in METHODS}
    return outlook(seconds, group.size, step_seconds) | {"parameters": parameters}


def outlook(averaging: dict[str, float], members: int, step_seconds: float) -> Event:
    """From the seconds that each of `METHODS` takes for the whole model."""
    seconds = dict(averaging)
    for method in ("int8", "sparse"):
        seconds[f"streamed+{method}"] = (
            max(averaging[method] - FRAGMENTS * step_seconds, 0.0) / STREAMED_STEPS
        )
    speedups = {method: members * step_seconds / (step_seconds + cost) for method, cost in seconds.items()}
    enough = FAST_ENOUGH * max(speedups[method] for method in ADVISED)
    advice = next(method for method in ADVISED if speedups[method] >= enough)
    methods = [
        {"method": method, "seconds": cost, "speedup": speedups[method], "loss_percent": COSTS.get(method)}
        for method, cost in seconds.items()
    ]
    return {"step_seconds": step_seconds, "methods": methods, "advice": advice}


def table(prediction: Event) -> str:
    size, step, advice = prediction["parameters"], prediction["step_seconds"], prediction["advice"]
    lines = [
        f"\nPredicted for {size:,} parameters and {step:g} s a step, against one machine alone:\n",
        _ROW.format("method", "averaging (ms/step)", "speed-up", "cost in loss"),
    ]
    for row in prediction["methods"]:
        loss = "not measured" if row["loss_percent"] is None else f"{row['loss_percent']}%"
        lines.append(
            _ROW.format(row["method"], f"{row['seconds'] * 1e3:,.1f}", f"{row['speedup']:.2f}x", loss)
        )
    lines.append(
        f"\nDiLoCo's streamed rounds average once in {STREAMED_STEPS} steps, while training goes on.\n"
        "The costs in loss are those of ringlet's benchmark on two machines: check your own.\n"
    )
    if any(row["method"] == advice and row["speedup"] <= 1 for row in prediction["methods"]):
        lines.append("One machine alone is faster than any method that keeps the loss. Take larger batches.")
    else:
        lines.append(f'Use compression="auto", or set {advice} yourself:\n  {ADVISED[advice]}')
    return "\n".join(lines)


def averaging_seconds(group: ringlet.Group, method: str, parameters: int) -> float:
    fixed = _times(group, method, (1, 16, 16))[0]
    # Only PowerSGD cares about shapes. This is the width of a transformer that is 64 times as wide as deep.
    width = min(round((parameters * 64 / 12) ** (1 / 3)), math.isqrt(LARGEST_SAMPLE))
    side = width if method == "powersgd" else math.isqrt(SMALLEST_SAMPLE)
    most, count = max(1, min(parameters, LARGEST_SAMPLE) // side**2), 1
    while (took := _times(group, method, (count, side, side))[1]) < SAMPLE_SECONDS and count < most:
        count = min(count * 4, most)
    return fixed + max(took - fixed, 0.0) * parameters / (count * side**2)


def _times(group: ringlet.Group, method: str, shape: tuple[int, int, int]) -> list[float]:
    """Three times, sorted, of the slowest member for `shape[0]` matrices. All get the same figures."""
    compression = None if method == "plain" else ringlet.Compression(method)
    values = np.random.default_rng(group.rank).standard_normal(shape, np.float32)
    times = np.zeros(4)
    for index in range(len(times)):
        matrices = list(values.copy())
        group.barrier()
        start = time.perf_counter()
        group.all_reduce(matrices, op="mean", compression=compression)
        times[index] = time.perf_counter() - start
    # The first call plans, and allocates.
    return sorted(map(float, group.all_reduce(times, op="max")[1:]))
