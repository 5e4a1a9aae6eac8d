import json

import numpy as np
import pytest
from click.testing import CliRunner

from lab import needs_module, results
from ringlet._cli import digits, main


@pytest.fixture(scope="module")
def alone():
    """The last loss and the accuracy of one process that trains on the demo's batches, without ringlet."""
    needs_module("sklearn")
    data, state = digits.load(), digits.initial_state()
    for step in range(digits.STEPS):
        gradient = digits.gradients(state, data, digits.batch(data, step))
        digits.update(state, gradient, step)
    return float(gradient["loss"][0]), digits.accuracy(state, data)


def check_matches(report, alone, size):
    loss, accuracy = alone
    assert report["accuracy"] >= 0.95
    assert report["accuracy"] == accuracy
    assert report["loss"] == pytest.approx(loss, rel=0.01)
    assert report["sizes"] == [{"step": 0, "size": size}]
    assert len(report["members"]) == size
    assert len({member["digest"] for member in report["members"]}) == 1


def test_three_local_nodes_match_one_process(local, alone):
    hostile = {"RINGLET_SIZE": "7", "RINGLET_PEERS": "[", "RINGLET_KEY": "junk", "RINGLET_INTERFACE": "none"}
    process = local.start(["ringlet", "demo", "--json"], env=hostile)
    check_matches(json.loads(process.result()), alone, 3)
    assert not local.home.exists()


def test_lan_runs_one_node_on_each_host(lab, alone):
    a, b = lab.hosts(2)
    command = ["ringlet", "demo", "--lan", "--size", "2"]
    as_json, as_text = results([a.start([*command, "--json"]), b.start(command, env={"RINGLET_NAME": "job"})])
    report = json.loads(as_json)
    check_matches(report, alone, 2)
    assert sorted(member["name"] for member in report["members"]) == ["host0", "host1"]
    assert f"Held-out accuracy: {report['accuracy']:.1%}" in as_text
    assert as_text.count(report["members"][0]["digest"]) == 2


def test_chaos_shrinks_and_grows_the_group(local):
    needs_module("sklearn")
    process = local.start(["ringlet", "demo", "--chaos", "--json"])
    report = json.loads(process.result(120))
    assert [change["size"] for change in report["sizes"]] == [3, 2, 3]
    assert "shrank to 2" in process.stderr and "grew to 3" in process.stderr
    assert report["steps"] == digits.STEPS and report["accuracy"] >= 0.95
    assert [member["digest"] for member in report["members"]] == [report["members"][0]["digest"]] * 3


def test_the_gradients_are_those_of_the_loss():
    random = np.random.default_rng(0)
    data = {"images": random.random((8, 64)), "labels": random.integers(10, size=8)}
    state = {name: array.astype(np.float64) for name, array in digits.initial_state().items()}
    gradient = digits.gradients(state, data, np.arange(8))
    for name in ("w1", "b1", "w2", "b2"):
        nudge = random.standard_normal(state[name].shape) * 1e-7
        moved = digits.gradients(state | {name: state[name] + nudge}, data, np.arange(8))
        assert moved["loss"] - gradient["loss"] == pytest.approx(np.sum(gradient[name] * nudge), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--chaos --lan", "cannot be used with --lan"),
        ("--chaos --size 1", "--size 2 or more"),
        ("--peers studio", "--peers does not apply"),
        ("--size 65", "--size"),
    ],
)
def test_bad_options_are_named(arguments, complaint):
    result = CliRunner().invoke(main, ["demo", *arguments.split()])
    assert result.exit_code == 2
    assert complaint in result.output


def without_scikit_learn():
    import sys

    sys.modules["sklearn"] = None
    result = CliRunner().invoke(main, ["demo"])
    return result.exit_code, result.output


def test_the_missing_extra_is_named(local):
    code, output = local.start(without_scikit_learn).result()
    assert code == 1
    assert "ringlet[demo]" in output
