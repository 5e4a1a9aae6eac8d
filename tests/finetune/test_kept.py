"""The checkpoints of a machine without --output."""

import contextlib
import os
from types import SimpleNamespace

from tests.finetune import tiny  # noqa: F401  It skips these tests where a framework is missing.

# isort: split
from ringlet._finetune import kept
from ringlet._recipe import Recipe


@contextlib.contextmanager
def keeping(run, **settings):
    with contextlib.ExitStack() as stack:
        yield kept.kept_checkpoints(SimpleNamespace(run=run, recipe=Recipe(**settings)), stack)


def folder_of(run, **settings):
    with keeping(run, **settings) as folder:
        return folder


def test_a_run_finds_its_folder_under_another_rate_and_no_other_run_does():
    assert folder_of("a") == folder_of("a", lr=0.1, steps=9)
    others = folder_of("b"), folder_of("a", seed=1), folder_of(""), folder_of("", lr=0.1)
    with keeping("a") as first:
        assert len({first, folder_of("a"), *others}) == 6


def test_the_oldest_runs_are_removed_to_stay_within_the_size_but_none_in_use(monkeypatch):
    monkeypatch.setattr(kept, "MOST_BYTES", 250)
    with keeping("running") as running:
        folders = [running, *map(folder_of, "abc")]
        for age, folder in enumerate(folders):
            (folder / "step").mkdir()
            (folder / "step" / "unit").write_bytes(bytes(100))
            os.utime(folder, (age, age))
        folder_of("new")
    assert [folder.exists() for folder in folders] == [True, False, True, True]
