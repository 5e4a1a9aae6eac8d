"""The real command gives the losses of a plain transformers and peft loop, however it is split or broken."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from lab import needs_model, results, wait_until
from ringlet._cli import demo_finetune, main
from tests.finetune import tiny, workers
from tests.finetune.plain import events, losses, plain_losses, validation_loss

RECIPE = ["--batch-size", "4", "--lr", "0.002", "--seed", "3"]
LORA = [*RECIPE, "--lora-rank", "4"]
JOIN = ["ringlet", "finetune", "--join", "--json", "--silence-timeout", "4"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return [
        str(tiny.save_model(folder / "model", max_shard_size="100KB")),
        str(tiny.save_chats(folder / "chats.jsonl")),
    ]


def here(*arguments):
    """In this process, which has imported transformers already."""
    return CliRunner().invoke(main, ["finetune", *map(str, arguments), "--size", "1"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_on_real_text_the_validation_loss_falls_and_peft_reproduces_it(tmp_path):
    needs_model(model := "distilbert/distilgpt2")
    text = shutil.copy(Path(__file__).parents[2] / "LICENSE", tmp_path / "licence.txt")
    options = ["--steps", "4", "--batch-size", "2", "--max-length", "24", "--lr", "0.001", "--json"]
    result = here(model, text, *options, "--output", tmp_path)
    assert result.exit_code == 0, result.output
    before, *_, after = (event["validation_loss"] for event in events(result.stdout, "validation"))
    assert after < before - 0.01 and after == pytest.approx(validation_loss(tmp_path), abs=1e-4)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == model
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"held out.*Before:.*step 4/4: loss.*tokens/s, 1 member.*After:", result.stderr, re.S)


def test_auto_says_what_it_chooses(inputs):
    result = here(*inputs, *LORA, "--steps", "2", "--compression", "auto", "--json")
    (event,) = events(result.stdout, "compression")
    assert event["choice"].endswith("sends whole gradients, which costs nothing in loss")
    assert event["choice"] in result.stderr


@pytest.mark.timeout(400)
def test_every_split_gives_the_losses_of_a_plain_loop_and_every_folder_the_result(inputs, tmp_path, local):
    """Each architecture trains an adapter under one split and all weights under the other."""
    steps, data, jobs = 3, inputs[1], []
    for number, kind in enumerate(tiny.SETTINGS):
        model = tiny.save_model(tmp_path / kind, kind)
        splits = ("data", "pipeline") if number % 2 else ("pipeline", "data")
        for method, split in zip((LORA, [*RECIPE, "--full"]), splits, strict=True):
            jobs.append((f"{kind}-{split}", split, [str(model), data, *method, "--steps", str(steps)]))

    def shared(name, machine):
        return ["finetune", "--json", "--name", name, "--output", str(tmp_path / name / machine)]

    starts = [[*shared(name, "a"), *job, "--split", split, "--size", "2"] for name, split, job in jobs]
    joins = [[*shared(name, "b"), "--join"] for name, _, _ in jobs]
    outputs = results([local.start(workers.one_after_another, each) for each in (starts, joins)], 350)

    for (name, split, job), *printed in zip(jobs, *outputs, strict=True):
        folders = [tmp_path / name / machine for machine in "ab"]
        expected = plain_losses(*job[:2], folders[0], steps)
        for output, folder in zip(printed, folders, strict=True):
            assert losses(output) == pytest.approx(expected, abs=1e-4), name
            assert {(event["members"], event["split"]) for event in events(output, "step")} == {(2, split)}
            last = events(output, "validation")[-1]["validation_loss"]
            assert validation_loss(folder) == pytest.approx(last, abs=1e-4), name
        if name.startswith("llama"):
            assert losses(here(*job, "--json").stdout) == pytest.approx(expected, abs=1e-4)


def test_a_worker_for_each_device_gets_the_layers_in_4_bits_and_trains_as_one_does(inputs, lab):
    job = [*inputs, *LORA, "--steps", 2, "--quantize", "nf4", "--split", "data", "--json"]
    command = lab.host().start(["ringlet", "finetune", *job, "--size", 1, "--device", "cpu,cpu"])
    (output,) = results([command], 180)
    assert [stage["holds"] for stage in events(output, "plan")[0]["stages"]] == [
        "embedding, layers 0-3, head"
    ] * 2
    assert losses(output) == pytest.approx(losses(here(*job).stdout), abs=1e-4)
    assert "--join" not in command.stderr
    assert "4-bit layers" in command.stderr and "Traceback" not in command.stderr


@pytest.mark.timeout(400)
def test_a_pipeline_outlives_its_starter_a_latecomer_and_a_cut_cable(inputs, tmp_path, lab):
    """Only the starter has the model and the data, and they go with it."""
    steps, hosts = 60, lab.hosts(4)
    model, data = shutil.copytree(inputs[0], tmp_path / "model"), shutil.copy(inputs[1], tmp_path)
    job = [model, data, *LORA, "--steps", steps, "--split", "pipeline", "--size", 3]
    starter = hosts[0].start(["ringlet", "finetune", *job, "--json", "--output", tmp_path / "starter"])
    first = hosts[1].start(workers.unhurried, [*JOIN[1:], "--output", tmp_path / "first"], changes=4)
    second = hosts[2].start(JOIN)

    def newest():
        return (events(first.stdout, "step") or [{"step": 0}])[-1]

    def await_members(count):
        wait_until(lambda: newest().get("members") == count, 120, f"a step by {count} members")

    wait_until(lambda: newest()["step"] >= 3, 120)
    starter.kill()
    shutil.rmtree(model)
    await_members(2)
    late = hosts[3].start([*JOIN, "--output", tmp_path / "late"])
    earliest, (status,) = newest()["step"], results([hosts[0].start(["ringlet", "status"])])
    assert re.search(r"stages +host\d .* on cpu\n +host\d .* on cpu", status), status
    assert re.search(r"step \d+ of 60, loss \d\.\d{4}", status), status
    assert earliest - 1 <= int(re.search(r"step (\d+)", status)[1]) <= newest()["step"] + 1
    await_members(3)
    hosts[2].cut()
    await_members(2)
    causes = [event["cause"] for event in events(first.stdout, "holdup")]
    assert any(cause.startswith("waiting for host2") for cause in causes), causes
    hosts[2].heal()
    await_members(3)
    results([first, second, late], 120)

    expected = plain_losses(*inputs, tmp_path / "first", steps)
    assert losses(first.stdout) == pytest.approx(expected, abs=1e-4)
    assert {event["split"] for event in events(first.stdout, "step")} == {"pipeline"}
    for seen in losses(second.stdout), losses(late.stdout):
        assert steps in seen and seen == pytest.approx({step: expected[step] for step in seen}, abs=1e-4)

    shutil.copytree(inputs[0], model)
    last = events(first.stdout, "validation")[-1]["validation_loss"]
    for name in "first", "late":
        assert validation_loss(tmp_path / name) == pytest.approx(last, abs=1e-4)
        assert len(json.loads((tmp_path / name / "run.json").read_text())["losses"]) == steps


def test_the_same_command_resumes_after_ctrl_c_and_no_other_touches_the_folder(inputs, tmp_path, local):
    output, steps = tmp_path / "out", 40
    output.mkdir()
    (output / "notes.txt").write_text("mine")
    options = [*LORA, "--steps", steps, "--output", output, "--json"]
    process = local.start(["ringlet", "finetune", *inputs, *options, "--size", 1])
    wait_until(lambda: len(events(process.stdout, "step")) >= 3, 120)
    process.interrupt()
    assert process.wait() == 130 and "Traceback" not in process.stderr
    assert "The same command resumes" in process.stderr

    saved = contents(output)
    others = {
        "the model": [tiny.save_model(tmp_path / "other", seed=1), inputs[1], *options],
        "the data": [inputs[0], tiny.save_chats(tmp_path / "other.jsonl", seed=1), *options],
        "--seed (3 there, 4 here)": [*inputs, *options, "--seed", "4"],
    }
    for difference, arguments in others.items():
        result = here(*arguments)
        assert result.exit_code == 1 and f"differs in {difference}." in result.stderr
    assert contents(output) == saved

    earlier, later = losses(process.stdout), losses(here(*inputs, *options).stdout)
    assert min(later) == max(earlier) + 1
    expected = plain_losses(*inputs, output, steps)
    assert later == pytest.approx({step: expected[step] for step in range(min(later), steps + 1)}, abs=1e-4)
    assert json.loads((output / "run.json").read_text())["answer_before"] is not None
    assert (output / "notes.txt").read_text() == "mine"
    assert "holds the result of 40 steps" in here(*inputs, *options, "--steps", 5).stderr


def test_the_demo_goes_on_without_the_process_that_started_it(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(demo_finetune, "MODEL", inputs[0])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = CliRunner().invoke(main, ["demo", "--finetune", "--chaos", "--json"])
    assert result.exit_code == 0 and "killing the process" in result.stderr, result.output
    assert events(result.stdout, "step")[0]["members"] == 2 and max(losses(result.stdout)) == 12
    before, *_, after = (event["validation_loss"] for event in events(result.stdout, "validation"))
    (done,) = events(result.stdout, "done")
    assert after < before and after == pytest.approx(validation_loss(done["output"]), abs=1e-4)


def test_a_model_that_cannot_fit_is_refused_and_leaves_the_folder_free(inputs, tmp_path):
    result = here(*inputs, "--memory", "10M", "--output", tmp_path, "--json")
    assert result.exit_code == 1 and "memory" in result.stderr and not losses(result.stdout)
    assert here(*inputs, "--steps", 1, "--lora-rank", 2, "--output", tmp_path).exit_code == 0


def test_a_result_is_kept_when_no_machine_has_a_folder(inputs, ringlet_home):
    (done,) = events(here(*inputs, "--steps", 1, "--json").stdout, "done")
    assert [str(path.parent) for path in ringlet_home.glob("results/*/adapter_config.json")] == [
        done["output"]
    ]


def edit(name, **changes):
    return lambda model: (model / name).write_text(
        json.dumps(json.loads((model / name).read_text()) | changes)
    )


def remove(pattern):
    return lambda model: [path.unlink() for path in model.glob(pattern)]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (edit("config.json", model_type="mine", auto_map={"AutoConfig": "mine.Config"}), "is never run"),
        (edit("config.json", quantization_config={}), "it is quantised"),
        (edit("config.json", vocab_size=100), "only 100 embeddings"),
        (
            edit("model.safetensors.index.json", weight_map={"a": "../b.safetensors"}),
            "it lacks '../b.safetensors'",
        ),
        (remove("model*"), "it has no safetensors weights"),
        (remove("tokenizer*"), "tokenizer"),
        (remove("config.json"), "it has no config.json"),
        (
            lambda model: next(model.glob("*.safetensors")).write_bytes(b"version https://git-lfs"),
            "is damaged",
        ),
        (shutil.rmtree, "there is no such folder"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(inputs, tmp_path, damage, complaint):
    damage(model := shutil.copytree(inputs[0], tmp_path / "model"))
    result = here(model, inputs[1])
    assert result.exit_code == 1 and complaint in result.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "Give MODEL and DATA"),
        ("--join --lr 1", "leave out --lr"),
        ("--join", "there is no job to join"),
        ("{model} {data} --steps 1 --epochs 1", "not both"),
        ("{model} {data} --lr nan", "--lr"),
        ("{model} {data} --device gpu", "must be cpu, cuda or mps"),
        ("{model} {data} --memory 16", "as in 16G"),
        ("{model} {data} --max-length 129", "at most 128 tokens"),
        ("{model} {data} --output {data}", "it is a file"),
        ("{model} {data} --output {model}", "not a run to resume"),
        ("{model} {data}.csv", "there is no such file"),
    ],
)
def test_bad_options_are_named(inputs, arguments, complaint):
    result = here(*arguments.format(model=inputs[0], data=inputs[1]).split())
    assert result.exit_code in (1, 2) and complaint in result.stderr
