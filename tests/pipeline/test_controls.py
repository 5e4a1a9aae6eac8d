"""Schedules, LoRA's settings, earlier adapters and DPO, against transformers, peft and TRL."""

import contextlib
import json
import math

import pytest

from lab import needs_module

needs_module("torch", "transformers", "peft", "trl")

import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

import ringlet  # noqa: E402
from ringlet._recipe import Recipe  # noqa: E402
from tests.pipeline import jobs, preferences  # noqa: E402
from tests.pipeline.test_architectures import OTHERS  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@contextlib.contextmanager
def alone(folder, **settings):
    with ringlet.join(size=1) as group, jobs.pipeline(group, folder, **settings) as pipe:
        yield pipe


def train(folder, count, **settings):
    """The adapter that the run began with, as peft's settings and tensors, and the losses."""
    with alone(folder, **settings) as pipe:
        return (pipe.adapter_config, jobs.gathered(pipe)), [report.loss for report in pipe.train(count)]


def save_adapter(model, folder, **settings):
    """By peft, with neither factor zero."""
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)
    torch.manual_seed(1)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(folder)
    tensors = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    return {"r": 3, "lora_alpha": 5, **settings}, tensors


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return jobs.save_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [3, 0.15])
def test_after_the_warm_up_a_schedule_is_that_of_transformers(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (share,) = transformers.get_scheduler(schedule, optimizer, 3, 20).lr_lambdas
    recipe = Recipe(schedule=schedule, warmup=warmup, steps=20)
    expected = [0.25, 0.5, 0.75, *map(share, range(3, 20))]
    assert [*map(recipe.lr_share, range(20))] == pytest.approx(expected)


def test_a_schedule_scales_the_rate_and_is_not_run_past_its_end(llama):
    rates = [0.005, 0.01, 0.005]
    _, expected = train(llama, 3, lora_rank=2, lr=rates.__getitem__)
    with alone(llama, lora_rank=2, lr=0.01, schedule="linear", warmup=1, steps=3) as pipe:
        assert [report.loss for report in pipe.train(3)] == pytest.approx(expected, abs=1e-6)
        with pytest.raises(ValueError, match="Give the Pipeline steps=4"):
            pipe.train(4)


@pytest.mark.parametrize(
    ("kind", "targets", "modules"),
    [
        ("llama", ["q_proj", "mlp.up_proj", "embedding", "head"], "embed_tokens lm_head q_proj up_proj"),
        ("gemma3_text", "embed_tokens, lm_head", "embed_tokens lm_head"),
        ("gpt2", "all-linear,embedding,head", "c_attn c_fc c_proj lm_head wte"),
    ],
)
def test_alpha_and_targets_train_as_in_peft(tmp_path, kind, targets, modules):
    folder = jobs.save_model(tmp_path, kind)
    start, losses = train(folder, 4, lora_rank=2, lora_alpha=7, lora_targets=targets)
    assert (start[0]["lora_alpha"], start[0]["target_modules"]) == (7, modules.split())
    assert losses == pytest.approx(jobs.plain_loop(folder, 4, start)[0], abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["k_proj", "embed_tokens"]}, {"target_modules": ["v_proj"], "use_rslora": True}],
)
def test_a_run_goes_on_from_an_adapter_of_pefts(llama, tmp_path, settings):
    start = save_adapter(llama, tmp_path, **settings)
    assert train(llama, 3, adapter=tmp_path)[1] == pytest.approx(
        jobs.plain_loop(llama, 3, start)[0], abs=1e-4
    )


def test_an_adapter_that_would_be_misread_is_refused(llama, tmp_path):
    save_adapter(llama, tmp_path / "dora", use_dora=True)
    save_adapter(llama, tmp_path / "ranks", alpha_pattern={"q_proj": 1})
    save_adapter(jobs.save_model(tmp_path / "wide", "llama", hidden_size=64), tmp_path / "other")
    save_adapter(llama, tmp_path / "short")
    (file := tmp_path / "short/adapter_model.safetensors").write_bytes(file.read_bytes()[:-1])
    complaints = {
        "dora": "magnitude",
        "ranks": "one rank and alpha",
        "other": "not plain LoRA for this model",
    }
    for name, complaint in (complaints | {"short": "Cannot start from", "wide": "adapter_config"}).items():
        with pytest.raises(ValueError, match=complaint):
            train(llama, 1, adapter=tmp_path / name)
    with pytest.raises(ValueError, match=r"its own rank \(3\)"):
        train(llama, 1, adapter=tmp_path / "other", lora_rank=8)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"lora_rank": 2, "lora_targets": "proj"}, "no 'proj' for LoRA. It has all-linear, .* q_proj"),
        ({"lora_alpha": 4}, "need an adapter"),
        ({"objective": "dpo"}, "need an adapter"),
        ({"objective": "dpo", "lora_rank": 2, "lora_dropout": 0.1}, "without dropout"),
        ({"beta": 0.5}, "Only the objective dpo"),
        ({"schedule": "cosine"}, "needs steps="),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(llama, settings, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        train(llama, 1, **settings)


def test_a_checkpoint_with_adapters_on_routers_resumes_under_the_same_program(tmp_path):
    """Release 0.1.0 wrote such a checkpoint for `lora_rank` alone, with no more in its identity."""
    mixture = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    folder = jobs.save_model(tmp_path / "model", "gemma4_text", **OTHERS["gemma4_text"] | mixture)
    routers = {"lora_rank": 2, "lora_targets": "all-linear,routers"}
    _, expected = train(folder, 3, **routers)
    train(folder, 2, checkpoint=tmp_path / "old", **routers)
    for file in tmp_path.glob("old/*/run.json"):
        record = json.loads(file.read_text())
        assert record["identity"].keys() == {"the model's weights", "config.json", "lora_rank"}
        file.write_text(json.dumps({key: record[key] for key in ("format", "identity", "losses")}))
    (_, tensors), losses = train(folder, 3, lora_rank=2, checkpoint=tmp_path / "old")
    assert losses == pytest.approx(expected[2:], abs=1e-5) and any("router" in name for name in tensors)
    for count in 1, 2:
        (_, tensors), losses = train(folder, count, lora_rank=2, checkpoint=tmp_path / "new")
        assert len(losses) == 1 and not any("router" in name for name in tensors)


@pytest.mark.parametrize(
    ("kind", "settings"), [("qwen3", {}), ("gpt2", {"resid_pdrop": 0.2}), ("bloom", {})], ids=str
)
def test_dpo_gives_the_losses_of_trl(tmp_path, kind, settings):
    folder = jobs.save_model(tmp_path, kind, **settings)
    start, losses = train(folder, 4, lora_rank=4, objective="dpo", beta=0.5)
    assert losses == pytest.approx(preferences.trl_losses(folder, *start, 4, tmp_path, 0.5), abs=1e-4)
    assert losses[0] == pytest.approx(math.log(2)) and max(losses) - min(losses) > 0.005


def test_dpo_takes_the_adapter_that_it_starts_from_as_its_reference_also_on_a_resume(llama, tmp_path):
    start = save_adapter(llama, tmp_path, target_modules=["q_proj", "down_proj", "embed_tokens"])
    settings = {"adapter": tmp_path, "objective": "dpo", "checkpoint": tmp_path / "run"}
    losses = train(llama, 2, **settings)[1] + train(llama, 4, **settings)[1]
    assert losses == pytest.approx(preferences.trl_losses(llama, *start, 4, tmp_path), abs=1e-4)


def test_dpo_trains_an_adapter_on_the_head_as_a_plain_loop_does(llama, monkeypatch):
    """TRL refuses such an adapter."""

    def margins(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].mT
        sums = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none").sum(1)
        return torch.sub(*sums.chunk(2))

    def mean_loss(model, batches):
        logits = torch.cat([margins(base, batch) - margins(model, batch) for batch in batches])
        return -torch.nn.functional.logsigmoid(0.5 * logits).mean()

    start, losses = train(llama, 4, lora_rank=4, lora_targets="q_proj,head", objective="dpo", beta=0.5)
    base = transformers.AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    monkeypatch.setattr(jobs, "mean_loss", mean_loss)
    monkeypatch.setattr(jobs, "batches", jobs.pairs)
    assert losses == pytest.approx(jobs.plain_loop(llama, 4, start)[0], abs=1e-4)
