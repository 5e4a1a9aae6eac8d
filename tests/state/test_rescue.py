"""An interrupted run saves a whole step, or says why it cannot."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from lab import needs_module
from ringlet import Local
from ringlet._checkpoints import savepoints, spare_memory
from ringlet._checkpoints.checkpoints import Checkpoints
from ringlet._checkpoints.file import Label
from ringlet._state.savepoint import Savepoint
from ringlet._state.state import State
from tests.state.states import contents

RUN = {"group": "g", "epoch": 1, "run": "r", "owner": "machine-1"}


@pytest.fixture(autouse=True)
def time_to_spare(monkeypatch):
    """A busy machine must not decide which savepoints are taken."""
    monkeypatch.setattr(savepoints, "ALLOWANCE", 1e6)


@pytest.fixture
def short_memory(monkeypatch):
    monkeypatch.setattr(spare_memory, "_NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(spare_memory, "available", lambda: 0)
    monkeypatch.setattr(savepoints, "_UNWATCHED_BYTES", 0)


def torch_run(update):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(150, 150), torch.nn.BatchNorm1d(150))
    optimizer = torch.optim.Adam(model.parameters(), fused=update == "fused")
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}

    def gradients():
        optimizer.zero_grad()
        model(torch.linspace(0, 9, 450).reshape(3, 150).sin()).exp().mean().backward()

    def through_data():
        optimizer._opt_called = True
        for parameter in model.parameters():
            parameter.data -= parameter.grad + 0.01

    return state, gradients, through_data if update == "data" else optimizer.step, schedule.step


def jax_run(_):
    import jax

    state = {
        "tree": {"large": jax.device_put(np.ones(20_000, "f")), "small": jax.device_put(np.ones(2, "f"))}
    }
    update = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    return state, lambda: None, lambda: state.update(tree=update(state["tree"]))


def mlx_run(_):
    import mlx.core as mx
    from mlx import nn, optimizers

    mx.random.seed(0)
    model, optimizer = nn.Linear(150, 150), optimizers.Adam(0.1)
    gradients = nn.value_and_grad(model, lambda: model(mx.ones(150)).square().mean())
    return (
        {"model": model, "optimizer": optimizer},
        gradients,
        lambda: optimizer.update(model, gradients()[1]),
    )


def numpy_run(_):
    table = np.zeros(20_000)
    return {"table": table}, lambda: None, lambda: np.add.at(table, 7, 1)


def build(kind):
    """A state, and the parts of a step. The large arrays are first written in the third."""
    framework, _, update = kind.partition("-")
    needs_module(framework)
    state, *parts = {"torch": torch_run, "jax": jax_run, "mlx": mlx_run, "numpy": numpy_run}[framework](
        update
    )
    state |= {"seen": 0, "stream": Local(np.zeros(1))}

    def draw():
        state["seen"] += 1
        state["stream"].value += 1

    return state, [draw, *parts]


def interrupted(kind, directory, parts_done):
    """Stop in step 3, having saved step 1. Returns the step on disk, which must be exactly that step."""
    mapping, parts = build(kind)
    state, checkpoints = State(mapping), Checkpoints(directory)
    for step in range(4):
        if step == 1:
            checkpoints.save(state, Label(1, **RUN), background=False)
        checkpoints.mark(state, Label(step, **RUN))
        for part in parts[: parts_done if step == 3 else None]:
            part()
    checkpoints.rescue()
    step = checkpoints.newest().step
    checkpoints.close()
    (restarted, _), (straight, parts) = build(kind), build(kind)
    for part in parts * step:
        part()
    state, checkpoints = State(restarted), Checkpoints(directory)
    checkpoints.newest().load(state)
    checkpoints.load_local(state, step, "machine-2", run="r")
    assert contents(restarted) == contents(straight) and restarted["stream"].value == step
    return step


KINDS = ["numpy", "torch", "torch-fused", "torch-data", "jax", "mlx"]


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_copy_any_interruption_keeps_the_step(kind, tmp_path):
    assert [interrupted(kind, tmp_path / str(done), done) for done in (1, 3, 4)] == [3] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_without_a_copy_the_step_is_kept_until_its_update(kind, tmp_path, short_memory, caplog):
    # Nothing cheap shows that a NumPy array is unchanged.
    assert interrupted(kind, tmp_path / "before", 2) == (1 if kind == "numpy" else 3)
    caplog.clear()
    assert interrupted(kind, tmp_path / "after", 3) == 1
    assert "Could not save the start of step 3: " in caplog.text and "no memory to spare" in caplog.text
    assert "begins at step 1." in caplog.text


def test_sparse_writes_that_torch_does_not_count_are_not_taken_for_none(torch, directory, short_memory):
    table = torch.zeros(20_000)
    state, checkpoints = State({"table": table}), Checkpoints(directory)
    for step in range(4):
        checkpoints.mark(state, Label(step, **RUN))
        table.data[7] += 1
    checkpoints.rescue()
    assert not list(directory.iterdir())


def test_ctrl_c_in_the_middle_of_a_copy_keeps_the_step(directory, monkeypatch):
    weights = np.zeros(20_000)
    state, checkpoints = State({"w": weights}), Checkpoints(directory)
    checkpoints.mark(state, Label(1, **RUN))
    weights += 1

    def half_a_copy(self, buffer):
        buffer[:1000] = 0xEE
        raise KeyboardInterrupt

    monkeypatch.setattr(Savepoint, "copy", half_a_copy)
    with pytest.raises(KeyboardInterrupt):
        checkpoints.mark(state, Label(2, **RUN))
    checkpoints.rescue()
    checkpoints.rescue()
    assert checkpoints.newest().step == 2
    assert checkpoints.newest().entries == state.snapshot().entries


def test_a_state_that_cannot_be_read_between_checkpoints_only_costs_the_rescue(directory, caplog):
    mapping = {"x": 1}
    state, checkpoints = State(mapping), Checkpoints(directory)
    mapping["x"] = {1}
    checkpoints.mark(state, Label(5, **RUN))
    checkpoints.rescue()
    assert checkpoints.newest() is None and "state['x'] is of type set" in caplog.text


@pytest.mark.parametrize(("size", "cost"), [(1, 1e-3), (20_000, 0.5)])
def test_savepoints_keep_to_their_share_of_the_time(monkeypatch, size, cost):
    """On a clock that only steps and savepoints move."""
    monkeypatch.setattr(savepoints, "ALLOWANCE", 0.1)
    now, taken = 0.0, []
    clock = SimpleNamespace(perf_counter=lambda: now, thread_time=lambda: now)
    monkeypatch.setattr(savepoints, "time", clock)

    class Slow(State):
        def savepoint(self):
            nonlocal now
            now += cost
            taken.append(now)
            return super().savepoint()

    state, kept = Slow({"w": np.zeros(size)}), savepoints.Savepoints()
    for step in range(20_000):
        if now >= kept.due:
            kept.take(state, Label(step), may_copy=True)
        now += cost / 2
    assert len(taken) * cost <= 0.015 * now + 0.2 + 2 * cost
    assert max(b - a for a, b in itertools.pairwise([*taken, now])) <= 202 * cost
