"""Reads what `jobs.train` returns."""

from importlib.metadata import version

import numpy as np
from packaging.version import Version


def logged(run, key):
    return [line[key] for line in run["log"] if key in line]


def global_batches(*records):
    """The examples of each step, from each member's record of its own."""
    steps = sorted({step for record in records for step in record})
    return [[number for record in records for number in record.get(step, [])] for step in steps]


def epochs(batches, length):
    """Cuts the steps into epochs, which must end where a step does."""
    found = [[]]
    for batch in batches:
        if len(found[-1]) >= length:
            found.append([])
        found[-1] += batch
    return [sorted(epoch) for epoch in found]


def assert_same_result(*runs, same_job=True):
    for run in runs[1:]:
        assert np.array_equal(run["weights"], runs[0]["weights"])
        for key in ("loss", "grad_norm", "learning_rate", "eval_loss"):
            assert np.array_equal(logged(run, key), logged(runs[0], key), equal_nan=True), key
        assert run["loss"] == runs[0]["loss"]
    warnings = str([run["warnings"] for run in runs])
    assert "drift" not in warnings
    assert ("do not run the same job" not in warnings) == same_job, warnings


def assert_close(weights, expected):
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-5)


def a_death_and_a_return(start, **options):
    """The survivor's run, the victim's steps and its second run, which must end as the survivor's does."""
    survivor = start("a", plan={("step_begin", 5): "wait for a newcomer"}, **options)
    victim = start("b", plan={("substep_end", 2): "wait"}, **options)
    first_life = victim.expect("waiting")
    victim.kill()
    survivor.expect("waiting")
    returned, run = start("b", model_seed=1, **options).result(), survivor.result()

    assert_same_result(run, returned)
    assert returned["state"] == run["state"]
    return run, first_life, returned


def comparable(options):
    """Before 5.27.1, a plain Trainer carries a stream's last, short step over into the next epoch."""
    if options.get("kind") == "stream" and Version(version("transformers")) < Version("5.27.1"):
        return options | {"length": 20}
    return options
