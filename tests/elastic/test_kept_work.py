"""Whatever ends or joins a run, its work is kept, and resuming is announced."""

import contextlib
import logging
import sys
import time

import numpy as np
import pytest

import ringlet
from lab import listen, report, results
from ringlet._checkpoints.checkpoints import Checkpoints
from ringlet._membership.driver import Driver


def count(directory, steps, stop_at=None, start=0.0, pause=0.0, guarded=True, **settings):
    """Both halves of the state are the number of steps made, unless a step is half done."""
    logging.basicConfig()
    state, made = {"early": np.full(4, start), "late": np.full(4, start)}, []

    def body(index):
        assert state["early"][0] == state["late"][0], "half a step was loaded"
        report("step", index)
        state["early"] += 1
        time.sleep(pause)
        if index == stop_at:
            report("midway")
            listen()
        group.barrier()
        state["late"] += 1
        made.append(index)

    with ringlet.join(**settings) as group:
        for step in group.steps(steps, state, checkpoint=directory, checkpoint_every=1000):
            if guarded:
                with step:
                    body(step.index)
            else:
                body(step.index)
    return made, state["late"][0]


def resume(host, directory, steps):
    process = host.start(count, directory, steps, size=1)
    return process.result(), process.stderr


@pytest.mark.parametrize("guarded", [True, False], ids=["in with step", "without it"])
def test_ctrl_c_saves_the_last_whole_step(local, tmp_path, guarded):
    process = local.start(count, tmp_path, 100, stop_at=7, pause=0.05, guarded=guarded, size=1)
    process.expect("midway")
    process.interrupt()
    assert process.error().kind == "KeyboardInterrupt"
    result, said = resume(local, tmp_path, 9)
    assert result == [[7, 8], 9]
    assert f"resuming at step 7, from {tmp_path}" in said


def leave_early(directory, how):
    state = {"made": 0}
    with ringlet.join(size=1) as group, contextlib.suppress(KeyboardInterrupt):
        kept = group.steps(10, state, checkpoint=directory) if how == "kept iterator" else None
        for step in kept or group.steps(10, state, checkpoint=directory):
            state["made"] += 1
            if step.index < 4:
                continue
            if how == "Ctrl-C":
                raise KeyboardInterrupt
            if how == "exit":
                sys.exit()
            if how == "return":
                return
            break
        if how == "break and fail":
            raise LookupError


@pytest.mark.parametrize("how", ["Ctrl-C", "break", "return", "exit", "kept iterator", "break and fail"])
def test_leaving_the_loop_early_saves_the_last_whole_step(tmp_path, how):
    with contextlib.suppress(SystemExit, LookupError):
        leave_early(tmp_path, how)
    with ringlet.join(size=1) as group:
        step = next(group.steps(10, state := {"made": 0}, checkpoint=tmp_path))
        assert (step.index, state["made"]) == (4, 4)


@pytest.mark.parametrize(("elastic", "error"), [(False, "PeerLost"), (True, "QuorumLost")])
def test_losing_the_group_saves_the_last_whole_step(local, tmp_path, elastic, error):
    settings = {"size": 2, "elastic": elastic, "pause": 0.05} | ({"min_size": 2} if elastic else {})
    victim = local.start(count, tmp_path / "victim", 100, stop_at=5, **settings)
    survivor = local.start(count, tmp_path / "kept", 100, stall_timeout=3, **settings)
    victim.expect("midway")
    victim.kill()
    assert survivor.error().kind == error
    # The elastic one completes the step in flight alone.
    assert resume(local, tmp_path / "kept", 7)[0] == [[6] if elastic else [5, 6], 7]


@pytest.mark.parametrize("start", [0.0, 0.5], ids=["same run", "other run"])
def test_a_late_machine_with_a_later_checkpoint(local, tmp_path, start):
    local.start(count, tmp_path / "late", 400, size=1).result()
    job = {"steps": 10**6 if start else 403, "elastic": True, "pause": 0.2}
    early = local.start(count, tmp_path / "early", start=start, size=1, **job)
    early.expect("step")
    late = local.start(count, tmp_path / "late", **job)
    if start:
        late.expect_output("is of a run that began with another state. It is kept")
        assert late.expect("step") < 400
        late.interrupt()
        late.wait()
        assert Checkpoints(tmp_path / "late").newest().step == 400
    else:
        assert late.result() == [[400, 401, 402], 403]
        assert early.result()[0][-4:][1:] == [400, 401, 402] and len(early.result()[0]) < 400
        assert all("going forward from step" in process.stderr for process in (early, late))


def load_and_wait(directory):
    """Takes the state, and holds back the word that would have it admitted."""
    Driver.state_loaded = lambda node, offer: report("loaded", offer.step)
    return count(directory, 10**6, stop_at=None, elastic=True, timeout=30)


def test_a_newcomers_state_outlives_its_donor(local, tmp_path):
    donor = local.start(count, None, 10**6, size=1, elastic=True, pause=0.02)
    while donor.expect("step") < 3:
        pass
    newcomer = local.start(load_and_wait, None)
    step = newcomer.expect("loaded")
    donor.kill()
    step = max([step, *newcomer.drain("loaded")])
    fresh = local.start(count, None, step + 1, elastic=True)
    assert fresh.result() == [[step], step + 1]
    assert newcomer.expect("step") == step


def test_a_stale_file_that_leaves_no_step_is_named_on_every_machine(local, tmp_path):
    local.start(count, tmp_path / "laptop", 5, size=1).result()
    processes = [local.start(count, tmp_path / name, 5, size=2) for name in ("desk", "laptop")]
    assert results(processes) == [[[], 5]] * 2
    for process in processes:
        assert (
            f"step 5, from {tmp_path / 'laptop'}" in process.stderr and "No step of the 5" in process.stderr
        )
