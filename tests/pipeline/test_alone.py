"""A sequence of modules in a group of one: checkpoints, bad input, and what the program keeps."""

import contextlib
import json
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from lab import needs_module, wait_until

needs_module("torch", "safetensors")

import torch  # noqa: E402
from torch import nn  # noqa: E402

import ringlet  # noqa: E402
from ringlet._pipeline.progress import Version  # noqa: E402
from tests.pipeline import jobs, modules  # noqa: E402

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pipeline-v1"


@contextlib.contextmanager
def alone(model=None, **settings):
    with ringlet.join(size=1) as group, modules.pipeline(group, model or modules.mixed(), **settings) as pipe:
        yield pipe


def resumed(folder, steps, **settings):
    """The step that a run starts from, once its losses have been checked."""
    with alone(checkpoint=folder, **settings) as pipe:
        numbers = [report.step for report in pipe.train(steps)]
        losses, validation = modules.plain_loop(settings.get("model") or modules.mixed(), steps)
        assert [*pipe.losses.values(), pipe.evaluate()] == pytest.approx([*losses, validation], abs=1e-5)
    return numbers[0] - 1


def exact():
    """Its weights are the same on every processor, as a checkpoint names its initial weights."""
    model = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 8))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()).view_as(weight) % 7 - 3) / 8
    return model


def fixed_batches(index):
    inputs = ((torch.arange(48).view(6, 8) * (index + 3)) % 11 - 5) / 4
    return [(inputs, torch.arange(6))]


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    runs = []
    for settings in {}, {"checkpoint": folder}:
        with alone(exact(), batches=fixed_batches, **settings) as pipe:
            runs.append([report.loss for report in pipe.train(5)])
    assert runs[1] == pytest.approx(runs[0][2:], abs=1e-5)


def test_a_run_that_is_left_early_resumes_at_its_last_step(tmp_path):
    with pytest.raises(KeyboardInterrupt), alone(checkpoint=tmp_path, checkpoint_every=100) as pipe:
        for report in pipe.train(10):
            if report.step == 3:
                raise KeyboardInterrupt
    assert resumed(tmp_path, 5) == 3


@pytest.mark.parametrize("damage", ["flipped", "short", "missing", "run.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    resumed(tmp_path, 4, checkpoint_every=2)
    (newest,) = tmp_path.glob("step-00000004-*")
    file = newest / "run.json" if damage == "run.json" else max(newest.glob("unit-*"))
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if damage == "flipped" else data[:-9])
    if damage == "missing":
        file.unlink()
    assert resumed(tmp_path, 6) == 2


def test_other_data_is_refused_and_another_rate_is_announced(tmp_path, caplog):
    resumed(tmp_path, 2)
    other = alone(checkpoint=tmp_path, batches=lambda index: modules.batches(index + 1))
    with pytest.raises(ringlet.MismatchError, match="differs in batches"), other:
        pass
    with alone(checkpoint=tmp_path, lr=0.5) as pipe:
        assert [report.step for report in pipe.train(3)] == [3]
    assert (
        f"resuming at step 2, from {tmp_path}" in caplog.text and "lr (0.0015 there, 0.5 here)" in caplog.text
    )


def test_a_diverged_run_goes_on_with_the_lower_rate_that_its_error_advises(tmp_path):
    settings = {"checkpoint": tmp_path, "batches": fixed_batches}
    with pytest.raises(ringlet.RingletError, match="Lower the"), alone(exact(), lr=1e38, **settings) as pipe:
        list(pipe.train(20))
    assert pipe.step
    with alone(exact(), lr=1e-3, **settings) as pipe, alone(exact(), lr=1e-3, batches=fixed_batches) as fresh:
        assert [each.loss for each in pipe.train(4)][-1] == [each.loss for each in fresh.train(4)][-1]


def test_a_second_ctrl_c_leaves_at_once_and_says_what_it_costs(tmp_path, caplog):
    def batches(index):
        for _ in range(2 * (index == 3)):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_until(lambda: "A second Ctrl-C leaves at once" in caplog.text)
        wait_until(lambda: index != 3 or pipe._run._host.peers.runner().stopped)
        return modules.batches(index)

    with (
        pytest.raises(KeyboardInterrupt),
        alone(checkpoint=tmp_path, batches=batches, checkpoint_every=9) as pipe,
    ):
        list(pipe.train(9))
    assert "left without handing over: the steps since the last copy (3)" in caplog.text
    assert resumed(tmp_path, 5) == 3


def test_a_folder_of_another_model_or_a_later_format_is_refused_and_left_alone(tmp_path):
    resumed(tmp_path, 1)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ringlet.MismatchError, match="is of another job"), alone(exact(), checkpoint=tmp_path):
        pass
    (record,) = tmp_path.glob("*/run.json")
    record.write_text(json.dumps({"format": 2}))
    with pytest.raises(ringlet.RingletError, match="has format 2"), alone(checkpoint=tmp_path):
        pass
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("step", [0, 1])
def test_a_peer_cannot_name_a_version_whose_folder_is_elsewhere(step):
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(msgspec.msgpack.encode([step, "", "/../../elsewhere"]), type=Version)


def test_a_step_that_is_not_finite_is_not_applied(tmp_path):
    def batches(index):
        return [(x * float("inf") if index == 2 else x, y) for x, y in modules.batches(index)]

    with (
        pytest.raises(ringlet.RingletError, match="Step 3 has a loss of nan"),
        alone(checkpoint=tmp_path, batches=batches) as pipe,
    ):
        list(pipe.train(4))
    assert resumed(tmp_path, 4) == 2


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_pass_can_be_ended_between_two_layers(direction):
    from ringlet.torch._stage.sequence import ModuleSequence
    from ringlet.torch._stage.units import Pass

    layers = [nn.Linear(8, 8) for _ in range(4)]
    model = ModuleSequence(layers, None, torch.float32, torch.device("cpu"))
    loaded = [model.load(number, unit.slots, model.initial) for number, unit in enumerate(model.units)]
    batch, allowed = model.prepare(modules.VALIDATION[0]), iter(range(2 if direction == "forward" else 3))

    def check():
        if next(allowed, None) is None:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        model.forward(range(3), batch.inputs, batch, Pass(check=check)).sum().backward()
    assert loaded[1]["1.weight"].grad is None


def test_the_program_keeps_its_modules_and_its_random_state():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8))
    weights, state = model[0].weight.clone(), torch.get_rng_state()
    with alone(model) as pipe:
        list(pipe.train(2))
        assert not torch.equal(jobs.gathered(pipe)["0.weight"], weights)
    assert torch.equal(model[0].weight, weights) and torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ValueError, match="closed"):
        pipe.evaluate()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batches": modules.VALIDATION}, "batches must be a function"),
        ({"batches": lambda index: []}, "has no label"),
        ({"batches": lambda index: [torch.ones(2, 8)]}, "pair of tensors"),
        ({"model": nn.Linear(8, 8)}, "or a sequence of modules"),
        ({"model": [nn.Tanh()]}, "no parameter to train"),
        ({"model": [nn.Linear(8, 8, device="meta")]}, "Give weights="),
        ({"model": [nn.GRU(8, 8), nn.Linear(8, 8)]}, "Module 0 returns a tuple"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"lora_rank": 4}, "for a language model"),
        ({"lr": float("nan")}, "lr must be a finite number"),
        ({"split": "both"}, "split must be"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"memory": "8GB"}, "memory, in bytes"),
        ({"device": "meta"}, "device must be"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message), alone(**settings):
        pass


def test_validation_is_prepared_once():
    with ringlet.join(size=1) as group, modules.pipeline(group, modules.mixed()) as pipe:
        first = pipe.evaluate()
        with mock.patch.object(pipe._model, "prepare", side_effect=AssertionError):
            assert pipe.evaluate() == first
