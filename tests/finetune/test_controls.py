"""The command's controls: a file of options, an earlier adapter, DPO, the best weights and outside logs."""

import json
import math

import pytest

from tests.finetune import tiny  # isort: skip

import peft
import torch
import transformers
from click.testing import CliRunner

from lab import needs_module, results
from ringlet._cli import main
from ringlet._finetune.reporter import Reporter
from tests.finetune.plain import events, losses, plain_losses, validation_loss
from tests.finetune.test_command import here

SMALL = ["--batch-size", 4, "--lr", 0.01, "--json"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return [str(tiny.save_model(folder / "model")), str(tiny.save_chats(folder / "chats.jsonl"))]


def run(*arguments):
    result = here(*arguments)
    assert result.exit_code == 0, result.output
    return result


def validations(output):
    return {event["after"]: event["validation_loss"] for event in events(output, "validation")}


def record(folder):
    return json.loads((folder / "run.json").read_text())


def test_options_come_from_a_file_unless_they_are_typed(inputs, tmp_path):
    (file := tmp_path / "job.toml").write_text(
        f"model = '{inputs[0]}'\ndata = '{inputs[1]}'\noutput = '{tmp_path}'\njson = true\nfull = false\n"
        "steps = 9\nbatch-size = 4\nlr = 1e-2\nschedule = 'cosine'\nwarmup = 1\nweight_decay = 0.5\n"
        "lora_rank = 2\nlora_alpha = 3\nlora_targets = ['q_proj', 'lm_head']\n",
        encoding="utf-8-sig",
    )
    result = run("--config", file, "--steps", 4)
    chosen = {"schedule": "cosine", "warmup": 1, "weight_decay": 0.5, "lora_targets": "q_proj,lm_head"}
    assert record(tmp_path)["recipe"].items() >= (chosen | {"steps": 4, "lora_alpha": 3}).items()
    assert losses(result.stdout) == pytest.approx(plain_losses(*inputs, tmp_path, 4), abs=1e-4)
    assert validation_loss(tmp_path) == pytest.approx(validations(result.stdout)[4], abs=1e-4)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("learning_rate = 1", "there is no option 'learning_rate'"),
        ("steps = 2.5", "not a valid integer"),
        ("steps 2", "line 1"),
        ("lora_targets = 'query'", "no 'query' for LoRA"),
        ("objective = 'dpo'", "lacking a chosen or a rejected answer"),
    ],
)
def test_options_that_cannot_be_followed_are_refused(inputs, tmp_path, text, complaint):
    (file := tmp_path / "job.toml").write_text(text)
    result = here(*inputs, "--config", file)
    assert result.exit_code and complaint in result.stderr and "Measuring" not in result.output


def test_more_steps_extend_a_run_whose_rate_has_fallen(inputs, tmp_path):
    options = [*inputs, *SMALL, "--schedule", "linear", "--warmup", 0, "--output", tmp_path]
    run(*options, "--steps", 2)
    later = losses(run(*options, "--steps", 5).stdout)
    expected = plain_losses(*inputs, tmp_path, 5, shares=[1, 0.5, 0.6, 0.4, 0.2])
    assert later == pytest.approx({step: expected[step] for step in (3, 4, 5)}, abs=1e-4)


def test_dpo_goes_on_from_an_adapter_that_only_the_starter_has(inputs, tmp_path, local):
    """Its validation loss is that of peft's models, with the first adapter as the reference."""
    first, out, data = tmp_path / "first", tmp_path / "out", tmp_path / "pairs.jsonl"
    chats = [json.loads(line)["messages"] for line in tiny.save_chats(data).read_text().splitlines()]
    rows = [{"prompt": [asked], "chosen": [answer], "rejected": "red"} for asked, answer in chats]
    data.write_text("\n".join(map(json.dumps, [*rows, rows[0] | {"rejected": ""}])))
    assert "--objective dpo" in run(inputs[0], data, *SMALL, "--steps", 2, "--output", first).stderr

    job = [inputs[0], data, *SMALL, "--objective", "dpo", "--beta", 0.3, "--epochs", 0.25]
    local_env = {name: str(value) for name, value in local.env.items()}
    joiner = local.start(["ringlet", "finetune", "--join", "--output", out])
    start = [*job, "--adapter", first, "--split", "pipeline", "--size", 2, "--output", tmp_path / "starter"]
    printed = CliRunner().invoke(main, ["finetune", *map(str, start)], env=local_env).stdout
    results([joiner])
    seen = validations(printed)
    assert max(seen) == 4 and seen[0] == pytest.approx(math.log(2)) and seen[4] < 0.5
    assert "1 row was dropped for lacking" in str(events(printed, "data"))

    held = [json.loads(line) for line in (out / "validation.jsonl").read_text().splitlines()]
    tokenizer = tiny.tokenizer()
    assert all(tokenizer.decode(row["input_ids"]).rstrip().endswith("\nred<|end|>") for row in held[1::2])

    def margins(folder):
        model = peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(inputs[0]), folder
        )
        given = [{name: torch.tensor([values]) for name, values in row.items()} for row in held]
        sums = torch.stack([model(**row).loss * (row["labels"] >= 0).sum() for row in given])
        return sums[1::2] - sums[::2]

    loss = -torch.nn.functional.logsigmoid(0.3 * (margins(out) - margins(first))).mean()
    assert seen[4] == pytest.approx(loss.item(), abs=1e-4)
    assert "differs in --adapter." in here(*job, "--output", out).stderr


@pytest.mark.parametrize("tool", ["tensorboard", "wandb"])
def test_the_losses_are_logged_where_the_user_keeps_them(inputs, tmp_path, monkeypatch, tool):
    needs_module(tool)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    printed = run(*inputs, *SMALL, "--steps", 2, "--output", tmp_path, "--report-to", tool).stdout
    expected = {"loss": losses(printed), "validation_loss": validations(printed)}
    if tool == "tensorboard":
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        log = EventAccumulator(str(tmp_path / tool)).Reload()
        for name, values in expected.items():
            assert {each.step: each.value for each in log.Scalars(name)} == pytest.approx(values)
    else:
        (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        for values in expected.values():
            assert all(repr(value).encode() in log.read_bytes() for value in values.values())


@pytest.mark.parametrize("method", [["--lora-targets", "all-linear,head"], ["--full"]])
def test_an_overfit_run_keeps_its_best_weights_also_when_it_is_extended(inputs, tmp_path, method):
    data, held = tmp_path / "train.csv", tmp_path / "held.csv"
    data.write_text("prompt,completion\n" + "cat,red red red\n" * 4)
    held.write_text("prompt,completion\ncat,blue green dog bird here there sings runs\n")
    options = [inputs[0], data, "--validation", held, *SMALL, *method, "--output", tmp_path]
    first = run(*options, "--steps", 18)
    seen = validations(first.stdout)
    assert list(seen) == [0, 3, 6, 9, 12, 15, 18]
    best = min(list(seen)[1:], key=seen.get)
    assert best < 18 and f"step {best} had {seen[best]:.4f}" in first.stderr
    assert str(tmp_path / "best") in first.stderr
    last = validations(run(*options, "--steps", 20, "--validate-every", 100).stdout)[20]
    assert (record(tmp_path)["steps"], record(tmp_path / "best")["steps"]) == (20, best)
    assert validation_loss(tmp_path) == pytest.approx(last, abs=1e-4)
    assert validation_loss(tmp_path / "best") == pytest.approx(seen[best], abs=1e-4)
    own = {path.name for path in tmp_path.iterdir()} - {"checkpoints", "best", data.name, held.name}
    assert {path.name for path in (tmp_path / "best").iterdir()} == own


def test_a_run_that_breaks_off_leaves_the_result_of_its_last_validation(inputs, tmp_path, monkeypatch):
    def step(reporter, report, steps):
        if report.step == 5:
            raise SystemExit(3)

    monkeypatch.setattr(Reporter, "step", step)
    seen = validations(
        here(*inputs, *SMALL, "--steps", 9, "--validate-every", 2, "--output", tmp_path).stdout
    )
    assert record(tmp_path)["steps"] == 4 and (tmp_path / "loss.png").exists()
    assert seen[4] < seen[2] and record(tmp_path / "best")["steps"] == 4
    assert validation_loss(tmp_path) == pytest.approx(seen[4], abs=1e-4)
