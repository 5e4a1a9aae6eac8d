"""The comparison benchmark runs and checks its sums. No speed is asserted."""

import json
import sys

import numpy as np
import pytest

from benchmarks.contenders import CONTENDERS, Contender, Place
from benchmarks.runner import trial
from lab import needs_namespaces, needs_tool


def test_all_reduce_reports_every_contender_that_is_installed(local, tmp_path):
    needs_namespaces()
    needs_tool("cc")
    names = ["ringlet", "ringlet-clear", "mpi", "floor"]
    options = ["--contenders", ",".join(names), "--sizes", "64K", "--rounds", 2, "--json", tmp_path / "out"]
    table = local.start([sys.executable, "-m", "benchmarks.all_reduce", *options]).result(120)

    report = json.loads((tmp_path / "out").read_text())
    assert set(report["left_out"]) <= {"mpi"}
    assert [row["contender"] for row in report["results"]] == [n for n in names if not CONTENDERS[n].lacks()]
    for row in report["results"]:
        assert len(row["samples"]) == 2
        assert row["median_seconds"] == pytest.approx(np.mean(row["samples"]))
        assert f"| {row['contender']} " in table


def test_a_contender_that_adds_nothing_is_caught(tmp_path):
    class Idle(Contender):
        def reduce(self, calls):
            pass

        def barrier(self):
            pass

    assert trial(Idle(Place(0, ["a", "b"], tmp_path, False)), 4000, "float32", 3)["wrong"] == 1000
