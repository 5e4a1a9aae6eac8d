"""An output folder of format 1 opens, and its run goes on as it did under the release that wrote it."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from ringlet._cli import main
from tests.finetune import tiny  # noqa: F401  It skips these tests where a framework is missing.
from tests.finetune.plain import events, losses, validation_loss

FIXTURE = Path(__file__).parents[1] / "fixtures" / "finetune-v1"
COMMAND = "finetune model chats.jsonl --output out --size 1 --batch-size 4 --lora-rank 2 --lr 0.01 --json"
# What release 0.1.0 gave when it extended this run.
LATER_LOSSES = {5: 5.974890370522776, 6: 5.971180713537968, 7: 5.7869451310899525, 8: 5.8674372264317105}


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
