"""What checkpoints cost: the stall of a save, the memory of a load, and savepoints in each step."""

import ctypes
import gc
import re
import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks import harness
from ringlet._checkpoints.checkpoints import Checkpoints
from ringlet._checkpoints.file import Label
from ringlet._state.state import State

_RUN = {"group": "g", "epoch": 1, "run": "benchmark"}


def _timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def _peak_growth(function):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Memory that malloc has kept would hide growth.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident("VmRSS")
    function()
    return _resident("VmHWM") - before


def _training(width, layers, batch):
    """A model with Adam, and a function that does one step."""
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer, x = torch.optim.Adam(model.parameters(), 1e-4, fused=True), torch.randn(batch, width)

    def step():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return State({"model": model, "optimizer": optimizer}), step


def _spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def _saves(state, directory, rounds):
    snapshot = state.snapshot()
    arrays = [group[0].read() for group in snapshot.groups.values()]
    copies, checkpoints = [], Checkpoints(directory)
    # The first save has to fault its memory in, and so does the first copy. Later ones use theirs again.
    first_copy = _timed(lambda: copies.extend(array.copy() for array in arrays))
    first = _timed(lambda: checkpoints.save(state, Label(1, **_RUN)))
    written = _timed(checkpoints.wait)
    stalls, ratios = [], []
    for step in range(2, 2 + rounds):
        copy = _timed(lambda: list(map(np.copyto, copies, arrays)))
        stalls.append(_timed(lambda step=step: checkpoints.save(state, Label(step, **_RUN))))
        ratios.append(stalls[-1] / copy)
        checkpoints.wait()
    checkpoints.close()
    return [
        ["first save, against a copy into new memory", f"{first:.2f}", f"{first / first_copy:.2f}"],
        ["later saves, against a copy into used memory", _spread(stalls), _spread(ratios)],
        ["the write behind the first", f"{written:.2f}", ""],
    ]


def _nbytes(state):
    return sum(leaf.nbytes for leaf in state.capture().shared.leaves)


def _loads(state, train, directory):
    train()  # Now every entry differs from the file's.
    size, rows = _nbytes(state), []
    for label in ("every entry differs", "nothing differs"):
        growth = _peak_growth(lambda: Checkpoints(directory).newest().load(state))
        rows.append([label, f"{growth / 2**20:.1f}", f"{1 + growth / size:.3f}"])
    if Checkpoints(directory).newest().entries != state.snapshot().entries:
        raise AssertionError("the state that was loaded is not the one in the file")
    return rows


def _marks(label, state, train, directory, seconds):
    checkpoints, steps, marking = Checkpoints(directory), 0, 0.0
    start = time.perf_counter()
    while (now := time.perf_counter()) < start + seconds:
        checkpoints.mark(state, Label(steps, group="g", epoch=1))
        marking += time.perf_counter() - now
        train()
        steps += 1
    checkpoints.close()
    training = now - start - marking
    return [label, f"{training / steps * 1e3:.3g}", f"{marking / training:.1%}"]


@click.command(help=__doc__)
@click.option("--mib", type=click.IntRange(min=48), default=2048, show_default=True, help="The large state.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--seconds", default=20.0, show_default=True, help="Of each loop with savepoints.")
def main(mib, rounds, seconds):
    torch.set_num_threads(1)
    large, train = _training(1024, round(mib / 12), batch=8)
    title = f"{_nbytes(large) / 2**30:.2f} GiB of weights and Adam state; {harness.machine()}"
    with tempfile.TemporaryDirectory() as directory:
        harness.print_table(title, ["", "seconds", "copies"], _saves(large, directory, rounds))
        header = ["load", "peak growth, MiB", "memory against the state"]
        harness.print_table(title, header, _loads(large, train, directory))
        weights, samples = np.zeros(100), np.ones((4096, 100))
        loops = {
            "100 NumPy weights": (State({"weights": weights}), lambda: samples @ weights),
            "two torch layers of 32": _training(32, 2, batch=8),
            "the large state": (large, train),
        }
        rows = [_marks(label, *loop, directory, seconds) for label, loop in loops.items()]
        harness.print_table(f"Savepoints in {seconds:g} s of steps", ["", "step, ms", "time added"], rows)


if __name__ == "__main__":
    main()
