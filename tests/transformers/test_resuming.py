"""`resume_from_checkpoint`, when the machines' disks hold different things."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.transformers.outcomes import (
    assert_close,
    assert_same_result,
    comparable,
    epochs,
    global_batches,
    logged,
)

SAVING = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3}


def keep_up_to(machine, step):
    for folder in machine.folder.glob("out/checkpoint-*"):
        if int(folder.name.partition("-")[2]) > step:
            shutil.rmtree(folder)


def test_the_newest_whole_checkpoint_on_any_machine_is_resumed(start):
    machines = [start(name, **SAVING) for name in "ab"]
    whole, _ = (machine.result() for machine in machines)
    keep_up_to(machines[0], 2)
    keep_up_to(machines[1], 10)
    (machines[1].folder / "out/checkpoint-10/trainer_state.json").unlink()
    machines = [
        start(name, resume=True, join={"size": 3}, **SAVING | {"per_device_train_batch_size": size})
        for name, size in (("a", 1), ("b", 1), ("new", 2))
    ]
    runs = [machine.result() for machine in machines]

    assert_same_result(*runs)
    assert list(runs[0]["steps"]) == [9, 10, 11, 12]
    assert_close(runs[0]["weights"], whole["weights"])
    assert_close(logged(runs[2], "loss"), logged(whole, "loss"))
    for run in runs:
        assert "resuming at step 8, from out/checkpoint-8 on " in str(run["warnings"])


@pytest.mark.parametrize("options", [{}, {"kind": "sft"}, {"kind": "stream", "max_steps": 9}], ids=str)
def test_a_plain_trainers_checkpoint_on_one_machine(start, options):
    options = comparable(options)
    machine = start("a", plain=True, gradient_accumulation_steps=2, **SAVING, **options)
    whole = machine.result()
    resume = {
        "resume": "out/checkpoint-4",
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
    }
    runs = [machine.result() for machine in [start(name, **resume, **SAVING, **options) for name in "ab"]]

    assert_same_result(*runs)
    assert min(runs[1]["steps"]) == 5
    assert_close(runs[1]["weights"], whole["weights"])


def test_resuming_fails_if_no_machine_has_a_checkpoint(start):
    for machine in [start(name, resume=True) for name in "ab"]:
        assert "no machine in the group has the checkpoint" in machine.error()


def test_a_running_group_goes_forward_to_a_latecomers_checkpoint_of_the_same_run(start):
    options = SAVING | {"join": {"size": 1}}
    machine = start("b", **options)
    whole = machine.result()
    keep_up_to(machine, 14)
    founder = start("a", plan={("step_begin", 1): "wait for a newcomer"}, **options)
    founder.expect("waiting")
    latecomer, run = start("b", resume=True, **options).result(), founder.result()

    assert_same_result(run, latecomer)
    assert list(run["steps"]) == [1, 2, 15, 16, 17, 18]
    assert "going forward from step 2 to step 14, from out/checkpoint-14 on " in str(run["warnings"])
    assert logged(run, "loss")[:14] == logged(whole, "loss")[:14]
    earlier = {step: batch for step, batch in whole["steps"].items() if step <= 14}
    batches = global_batches(earlier, {s: b for s, b in run["steps"].items() if s > 14}, latecomer["steps"])
    assert epochs(batches, 21) == [list(range(21))] * 2
    rates = logged(run, "learning_rate")
    replayed = start("replay", "replay", batches=batches, rates=rates, adam=True).result()
    assert_close(run["weights"], replayed)


def test_a_later_checkpoint_of_another_run_is_not_overwritten_in_silence(start):
    start("b", join={"size": 1}, model_seed=1, **SAVING).result()
    plan = {("step_begin", step): "wait for a newcomer" for step in (1, 3)}
    founder = start("a", plan=plan, join={"size": 1}, **SAVING)
    founder.expect("waiting")
    assert "checkpoint-22 is of another run than the group's" in start("b", resume=True, **SAVING).error()
    founder.expect("waiting")

    assert "may overwrite or delete out/checkpoint-22" in str(start("b", **SAVING).result()["warnings"])
    assert founder.result()["state"]["epoch"] == 2


def test_an_adapter_is_refused_on_another_base_and_a_finished_run_says_so(start):
    options = SAVING | {"kind": "sft", "max_steps": 2, "join": {"size": 1}}
    start("a", **options).result()

    error = start("a", resume=True, model_seed=1, **options).error()
    assert "checkpoint-2 was trained on another base model" in error and "lm_head.weight" in error
    assert "no step is left after step 2" in str(start("a", resume=True, **options).result()["warnings"])


@pytest.mark.parametrize("action", ["interrupt", "interrupt the update"])
def test_ctrl_c_saves_a_whole_step(start, action):
    options = SAVING | {"save_steps": 500, "max_steps": 5, "join": {"size": 1}}
    machine = start("a", plan={("step_begin", 3): action}, **options)
    assert machine.error().startswith("KeyboardInterrupt")
    (folder,) = (machine.folder / "out").iterdir()
    # A copy of the state is not made before every step.
    assert folder.name == "checkpoint-3" or action == "interrupt the update"

    run, whole = start("a", resume=True, **options).result(), start("b", plain=True, **options).result()
    assert_close(run["weights"], whole["weights"])
    assert_close(logged(run, "loss"), logged(whole, "loss"))


def test_a_nan_is_traced_to_its_machine_and_does_not_push_out_the_last_sound_checkpoint(start):
    options = SAVING | {"save_total_limit": 1}
    machines = [start("a", **options), start("b", plan={("step_begin", 4): "poison"}, **options)]
    for machine in machines:
        warnings = str(machine.result()["warnings"])
        assert "the loss of step 5 is not finite on " in warnings and "step 6 is not saved" in warnings
        assert [path.name for path in (machine.folder / "out").iterdir()] == ["checkpoint-4"]


def test_the_last_whole_step_is_saved_when_the_group_cannot_go_on(start):
    options = SAVING | {"save_steps": 500}
    join = {"silence_timeout": 1, "stall_timeout": 2}
    desk, laptop = (
        start("a", join=join, **options),
        start("b", join=join, plan={("step_begin", 3): "wait"}, **options),
    )
    laptop.expect("waiting")
    laptop.stop()
    assert desk.error().startswith("QuorumLost")
    laptop.kill()
    run = start(
        "a", resume=True, join={"size": 1}, per_device_train_batch_size=4, **options | {"learning_rate": 0.5}
    ).result()

    assert "['initial_lr'] is 0.001, not 0.5" in str(run["warnings"])
    assert min(run["steps"]) == 4
    assert_close(
        run["weights"],
        start("alone", plain=True, per_device_train_batch_size=4, **options).result()["weights"],
    )


def test_members_that_share_a_folder_write_each_checkpoint_once(start):
    machines = [start("shared", save_total_limit=1, **SAVING) for _ in range(2)]
    first, second = (machine.result() for machine in machines)

    assert np.array_equal(first["weights"], second["weights"])
    assert sorted([first["written"], second["written"]]) == [0, 6]
    assert [path.name for path in (machines[0].folder / "out").iterdir()] == ["checkpoint-12"]


def test_a_position_saved_in_format_1_is_resumed(start):
    options = SAVING | {"train_sampling_strategy": "sequential", "num_train_epochs": 1}
    machine = start("a", plain=True, max_steps=4, **options)
    machine.result()
    saved = Path(__file__).parents[1] / "fixtures" / "trainer-progress-v1.json"
    shutil.copy(saved, machine.folder / "out/checkpoint-4/ringlet_progress.json")

    run = start("a", resume=True, join={"size": 1}, **options).result()
    assert run["steps"] == {5: [14, 15], 6: [18, 19], 7: [20]}
