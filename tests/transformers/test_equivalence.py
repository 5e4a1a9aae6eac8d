"""Two members make the steps of one plain Trainer that has both their batches."""

import numpy as np
import pytest

from lab import needs_module, results
from tests.transformers.outcomes import assert_close, assert_same_result, comparable, global_batches, logged


def on_a_host(output_dir):
    from tests.transformers import jobs

    options = {"optim": "adamw_torch", "learning_rate": 1e-3, "warmup_steps": 2, "max_grad_norm": 0.5}
    options |= {"length": 29, "output_dir": output_dir}
    together = jobs.train(join={"size": 2}, gradient_accumulation_steps=2, **options)
    alone = jobs.train(plain=True, per_device_train_batch_size=8, **options)
    return together, alone, jobs.weights_of(jobs.language_model())


def test_two_hosts_match_one_trainer_with_accumulation_clipping_and_unequal_lengths(lab):
    needs_module("transformers")
    workers = [host.start(on_a_host, lab.directory / host.name) for host in lab.hosts(2)]
    (first, alone, untrained), (second, *_) = results(workers, 150)

    assert_same_result(first, second)
    assert_close(first["weights"], alone["weights"])
    assert np.abs(np.subtract(first["weights"], untrained)).max() > 1e-3
    assert min(logged(alone, "grad_norm")) > 0.5
    for key in ("loss", "grad_norm", "learning_rate"):
        assert_close(logged(first, key), logged(alone, key))
    assert list(map(sorted, global_batches(first["steps"], second["steps"]))) == list(
        map(sorted, alone["steps"].values())
    )


CASES = {
    "a last step with one example": {"include_num_input_tokens_seen": "non_padding", "max_grad_norm": 0},
    "a fraction of an epoch": {"num_train_epochs": 1.4, "lr_scheduler_type": "cosine", "warmup_steps": 0.3},
    "max_steps": {"max_steps": 8, "eval_strategy": "epoch", "save_steps": 0.5, "save_strategy": "steps"},
    "workers, dropping the last": {
        "dataloader_drop_last": True,
        "dataloader_num_workers": 1,
        "dataloader_multiprocessing_context": "fork",
    },
    "a classifier": {"kind": "classifier", "length": 22},
    "shares without labels": {"kind": "unlabelled", "length": 20, "train_sampling_strategy": "sequential"},
    "two backward passes": {"kind": "two passes"},
    "a stream": {"kind": "stream", "max_steps": 8},
    "SFT with LoRA": {"kind": "sft"},
    "DPO with a reference model": {"kind": "dpo", "length": 20},
    "a second call of train": {"calls": 2, "optim": "adagrad", "learning_rate": 0.003},
    "a plateau scheduler": {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0},
        "eval_strategy": "steps",
        "metric_for_best_model": "loss",
    },
}


@pytest.mark.parametrize("case", CASES)
def test_two_members_match_one_trainer(start, case):
    options = comparable(CASES[case])
    machines = [start(name, **options) for name in "ab"]
    alone = start("alone", plain=True, gradient_accumulation_steps=2, **options).result()
    first, second = (machine.result() for machine in machines)

    assert_same_result(first, second)
    assert_close(first["weights"], alone["weights"])
    assert (
        first["events"] == second["events"] == [each for each in alone["events"] if each[0] != "substep_end"]
    )
    for key in (
        "loss",
        "grad_norm",
        "learning_rate",
        "eval_loss",
        "num_tokens",
        "rewards/margins",
        "train_loss",
    ):
        assert_close(logged(first, key), logged(alone, key))
    for key in ("global_step", "max_steps", "num_input_tokens_seen", "total_flos", "save_steps"):
        assert first["state"][key] == second["state"][key] == alone["state"][key], key


def test_members_with_other_batch_sizes_and_other_initial_weights(start):
    machines = [
        start("a", per_device_train_batch_size=1, gradient_accumulation_steps=4),
        start("b", model_seed=1),
    ]
    alone = [start(f"alone{n}", plain=True, per_device_train_batch_size=6, model_seed=n) for n in range(2)]
    first, second = (machine.result() for machine in machines)

    assert_same_result(first, second)
    assert (len(first["steps"][1]), len(second["steps"][1])) == (4, 2)
    assert min(np.abs(first["weights"] - each.result()["weights"]).max() for each in alone) < 1e-5


def test_a_member_with_a_loss_scaler_shares_a_job_with_one_without(start):
    # The first scales overflow float16, so the first steps must be skipped on both.
    machines = [start("a", scale=2.0**20, max_grad_norm=0), start("b", max_grad_norm=0)]
    first, second = (machine.result() for machine in machines)

    assert_same_result(first, second)
    norms = logged(first, "grad_norm")
    made = np.flatnonzero(np.isfinite(norms))
    assert 0 < made[0] < 6
    assert logged(first, "learning_rate")[made[0]] == 0.3
    plain = start(
        "alone", plain=True, per_device_train_batch_size=4, learning_rate=0, max_grad_norm=0
    ).result()
    assert norms[made[0]] == pytest.approx(logged(plain, "grad_norm")[made[0]], rel=0.01)


def test_bf16_on_one_member_and_compressed_gradients(start):
    machines = [start(name, bf16=name == "a", join={"compression": "int8"}) for name in "ab"]
    alone = start("alone", plain=True, per_device_train_batch_size=4).result()
    first, second = (machine.result() for machine in machines)

    assert_same_result(first, second)
    assert 1e-5 < np.abs(first["weights"] - alone["weights"]).max() < 5e-3
