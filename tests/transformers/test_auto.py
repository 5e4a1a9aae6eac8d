"""compression="auto", with each step's method dictated."""

import json

import numpy as np
import pytest

from tests.training.dictated import INT8, ROUNDS, SPARSE, WHOLE
from tests.transformers.outcomes import (
    a_death_and_a_return,
    assert_same_result,
    epochs,
    global_batches,
    logged,
)

AUTO = {"join": {"compression": "auto"}, "optim": "adamw_torch", "learning_rate": 0.01}


def test_members_evaluate_save_and_end_with_equal_weights(start):
    from safetensors.numpy import load_file

    options = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 6, **AUTO}
    places = [WHOLE, *[ROUNDS] * 6, INT8, INT8, *[SPARSE] * 4]
    machines = [start(name, places=places, max_steps=13, **options) for name in "ab"]
    first, second = (machine.result() for machine in machines)

    assert_same_result(first, second)
    sums = [run["sums"] for run in (first, second)]
    equal = [key for key in sums[0] if sums[0][key] == sums[1][key]]
    # Step 2 still has averaged gradients, and so has step 10.
    assert [key for key in equal if key.startswith("step_end")] == [f"step_end {n}" for n in (1, 2, 8, 9, 10)]
    assert {"evaluate 4", "evaluate 12", "save 6"} <= set(equal)
    saved = [load_file(machine.folder / "out/checkpoint-6/model.safetensors") for machine in machines]
    assert all(np.array_equal(saved[0][name], saved[1][name]) for name in saved[0])
    assert logged(first, "eval_loss")[-1] < logged(first, "eval_loss")[0] + 0.1
    assert all(text.startswith("As a step takes") for text in first["warnings"])
    assert "cost about" in first["warnings"][0]

    # Release 0.1.0 did not record the outer step, and its runs go on with the plain mean.
    stored = machines[0].folder / "out/checkpoint-13/ringlet_progress.json"
    record = json.loads(stored.read_text())
    assert record.pop("for_adam")
    stored.write_text(json.dumps(record))
    resumed = [start(name, places=[ROUNDS] * 16, max_steps=16, resume=True, **options) for name in "ac"]
    first, second = (machine.result() for machine in resumed)
    assert_same_result(first, second)
    assert list(second["steps"]) == [14, 15, 16]
    assert not json.loads((resumed[1].folder / "out/checkpoint-16" / stored.name).read_text())["for_adam"]


def test_a_death_and_a_return_in_streamed_rounds(start):
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, **AUTO}
    options["places"] = [ROUNDS] * 9 + [SPARSE] * 9
    run, first_life, returned = a_death_and_a_return(start, **options)
    assert epochs(global_batches(run["steps"], first_life, returned["steps"]), 21) == [list(range(21))] * 2
    assert np.mean(logged(run, "loss")[-3:]) < np.mean(logged(run, "loss")[:3])


def test_an_overflow_on_one_member_keeps_the_schedules_together(start):
    options = {"places": [ROUNDS] * 4 + [WHOLE] * 4, "max_steps": 8, **AUTO}
    machines = [start("a", scale=2.0**127, **options), start("b", **options)]
    first, second = (machine.result() for machine in machines)
    assert_same_result(first, second)
    # After the overflow their scales differ, so they stay with rounds.
    assert first["sums"]["step_end 7"] != second["sums"]["step_end 7"]
    assert np.isfinite(first["weights"]).all()
    assert logged(first, "learning_rate") == pytest.approx([0.01 * (1 - step / 8) for step in range(8)])
