"""An output folder of format 1 opens, and its run goes on as it did under the release that wrote it."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from rich.console import Console

from ringlet._cli import main
from ringlet._finetune import data
from ringlet._finetune.output import Record
from ringlet._finetune.preparation import prepare
from ringlet._finetune.reporter import Reporter
from ringlet._recipe import Request
from ringlet._settings import Settings
from tests.finetune import tiny  # noqa: F401  It skips these tests where a framework is missing.
from tests.finetune.plain import events, losses, validation_loss

FIXTURE = Path(__file__).parents[1] / "fixtures" / "finetune-v1"
COMMAND = "finetune model chats.jsonl --output out --size 1 --batch-size 4 --lora-rank 2 --lr 0.01 --json"
# What release 0.1.0 gave when it extended this run.
LATER_LOSSES = {5: 5.974890370522776, 6: 5.971180713537968, 7: 5.7869451310899525, 8: 5.8674372264317105}
TWICE = "5278cd59679777aac9b148a435a847f6d7830b23e1bca30d00ad210b64d8f331"


def test_a_stored_run_is_extended_with_the_settings_that_it_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "run"))
    stored = json.loads(Path("out/run.json").read_text())
    assert validation_loss("out") == pytest.approx(stored["validation_losses"]["4"], abs=1e-5)

    result = CliRunner().invoke(main, [*COMMAND.split(), "--steps", "8"])
    assert result.exit_code == 0, result.output
    assert losses(result.stdout) == pytest.approx(LATER_LOSSES, abs=1e-5)
    record = json.loads(Path("out/run.json").read_text())
    for kept in "recipe", "losses":
        assert record[kept].items() >= stored[kept].items()
    # A resume validates its first step again, and the last digits depend on the processor and on torch.
    for step, loss in stored["validation_losses"].items():
        assert record["validation_losses"][step] == pytest.approx(loss, abs=1e-5)
    assert record["answer_before"] == stored["answer_before"]
    last = events(result.stdout, "validation")[-1]["validation_loss"]
    assert validation_loss("out") == pytest.approx(last, abs=1e-5)


def test_a_run_that_trained_on_copies_of_its_held_out_rows_keeps_its_examples(tmp_path):
    """Its digest is the one that release 0.1.0 gives for the fixture's chats, each written twice."""
    (chats := tmp_path / "twice.jsonl").write_text((FIXTURE / "chats.jsonl").read_text() * 2)
    stored = msgspec.json.decode((FIXTURE / "out/run.json").read_bytes(), type=Record)
    stored.recipe = msgspec.structs.replace(stored.recipe, examples=TWICE)
    asked, quiet = Request(str(FIXTURE / "model"), str(chats)), Reporter(Console(quiet=True))
    resumed, new = (
        prepare(asked, data.load(asked.data), Settings().terms(), quiet, s)[0] for s in (stored, None)
    )
    assert resumed.description.recipe.examples == TWICE != new.description.recipe.examples


def test_a_run_on_misread_rows_is_refused_and_resumes_without_the_column(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "run"))
    rows = [
        json.loads(line) | {"system_prompt": "be red"}
        for line in Path("chats.jsonl").read_text().splitlines()
    ]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = [*COMMAND.split(), "--steps", "5"]
    assert "0.1.0, which began that run, misread it" in CliRunner().invoke(main, command).stderr
    result = CliRunner().invoke(main, [*command, "--columns", "ignore=system_prompt"])
    assert losses(result.stdout) == pytest.approx({5: LATER_LOSSES[5]}, abs=1e-5)
