"""With only the README's commands, each way of stopping ends with the unbroken run's adapter on the desk."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from lab import Lab, needs_namespaces, results
from tests.finetune import tiny
from tests.finetune.household import Household, distance
from tests.finetune.plain import plain_losses, validation_loss

STEPS = 30


@pytest.fixture(scope="module")
def household():
    needs_namespaces()
    with Lab() as lab:
        yield Household(lab)


@pytest.fixture
def home(household):
    yield household
    print(household.clear())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    inputs = [str(tiny.save_model(folder / "model")), str(tiny.save_chats(folder / "chats.jsonl"))]
    recipe = ["--batch-size", 4, "--lr", 0.002, "--lora-rank", 4, "--split", "pipeline", "--steps", STEPS]
    return inputs + recipe


@pytest.fixture(scope="module")
def unbroken(household, job, tmp_path_factory):
    """Checks a folder against a run on one machine, whose losses are those of a plain peft loop."""
    folder = tmp_path_factory.mktemp("unbroken")
    assert household.finetune(household.desk, *job, "--size", 1, "--output", folder).wait() == 0
    losses = plain_losses(*job[:2], folder, STEPS)

    def check(output):
        record = json.loads((output / "run.json").read_text())
        assert record["steps"] == STEPS
        assert list(record["losses"].values()) == pytest.approx(list(losses.values()), abs=1e-3)
        assert distance(output, folder) <= 2e-4

    return check


def start(home, job, output, helpers=1, **own):
    starter = home.finetune(home.desk, *job, "--output", output, "--size", 1 + helpers, **own)
    return starter, *(home.finetune(host, "--join") for host in (home.laptop, home.mini)[:helpers])


def test_ctrl_c_in_any_order_repeats_no_step(home, job, unbroken, tmp_path):
    desk, laptop, mini = first = start(home, job, tmp_path, helpers=2)
    assert laptop.reach(3).signal().wait() == 130
    desk.reach(max(laptop.steps) + 2).signal()
    assert (desk.wait(), mini.wait()) == (130, 0)
    assert "saves its layers every 60 s" in desk.said and "The job was stopped" in mini.said
    assert desk.events("stopped") == [{"event": "stopped", "steps": desk.steps[-1], "output": str(tmp_path)}]
    assert validation_loss(tmp_path) < desk.events("validation")[0]["validation_loss"]

    second = start(home, job, tmp_path)
    second[0].reach(desk.steps[-1] + 2)
    assert [command.wait() for command in [each.signal() for each in second]] == [130, 130]

    third = start(home, job, tmp_path)
    assert [command.wait() for command in third] == [0, 0]
    assert f"Done. The adapter is in {tmp_path} on desk" in third[1].said
    assert desk.steps + second[0].steps + third[0].steps == list(range(1, STEPS + 1))
    assert not any("going back" in command.said for command in (*first, *second, *third))
    unbroken(tmp_path)


def test_the_desk_goes_on_past_a_closed_lid(home, job, unbroken, tmp_path):
    desk, laptop = start(home, job, tmp_path)
    with home.closed_lid(home.laptop, laptop.reach(3)):
        assert desk.wait() == 0
    assert desk.events("step")[-1]["members"] == 1
    unbroken(tmp_path)


def test_a_helper_outlives_the_desks_crash_and_the_desk_fetches_the_result_later(
    home, job, unbroken, tmp_path
):
    desk, laptop = start(home, job, tmp_path)
    desk.reach(3).signal(signal.SIGKILL)
    assert laptop.wait() == 0 and laptop.steps[-1] == STEPS
    assert laptop.events("done")[0]["output"].startswith(str(home.laptop.home / "results"))

    desk, laptop = start(home, job, tmp_path)
    assert (desk.wait(), laptop.wait(), desk.steps) == (0, 0, [])
    assert f"resuming at step {STEPS}, from {home.laptop.home / 'jobs'}" in desk.said
    unbroken(tmp_path)


def test_a_helper_that_stays_takes_three_jobs_and_drops_one_that_was_given_up(home, job, unbroken, tmp_path):
    laptop = home.finetune(home.laptop, "--join", "--stay")
    mistaken = home.finetune(home.desk, *job, "--seed", 5, "--size", 3)
    laptop.say("Got the job")
    assert mistaken.signal().wait() == 130

    stopped = home.finetune(home.desk, *job, "--seed", 1, "--steps", 300, "--output", tmp_path / "stopped")
    stopped.reach(2)
    assert "Stopped 'finetune'" in results([home.mini.start(["ringlet", "stop"])])[0]
    assert stopped.wait() == 130 and stopped.events("stopped")[0]["steps"] == stopped.steps[-1]

    for name, changes in ("short", ["--steps", 2, "--lora-rank", 2]), ("whole", []):
        desk = home.finetune(home.desk, *job, *changes, "--output", tmp_path / name)
        assert desk.wait() == 0 and {event["members"] for event in desk.events("step")} == {2}
    unbroken(tmp_path / "whole")
    assert len(laptop.until(lambda: len(laptop.events("done")) == 2, "two results").events("done")) == 2


def test_a_helper_is_sent_the_layers_in_4_bits(home, job, tmp_path):
    received = Path(home.laptop.home, "models")
    shutil.rmtree(received, ignore_errors=True)
    desk, laptop = start(home, [*job, "--steps", 2, "--quantize", "nf4", "--split", "data"], tmp_path)
    assert (desk.wait(), laptop.wait()) == (0, 0)
    assert "4-bit layers" in laptop.said and "Quantising" not in laptop.said
    sizes = {file.stat().st_size for file in received.glob("*/*")}
    assert 32 * 64 // 2 in sizes and 32 * 64 * 4 not in sizes  # The largest matrices of a layer.
