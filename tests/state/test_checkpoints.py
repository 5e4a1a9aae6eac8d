import math
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lab import needs_module
from ringlet import RingletError
from ringlet._checkpoints.checkpoints import Checkpoints
from ringlet._checkpoints.file import Label
from ringlet._state.state import State


def save(checkpoints, step, group="g", epoch=1, run="r", loss=0.0):
    state = {"flag": np.ones(3, bool), "w": np.full(4, step), "note": "x", "loss": 0.0}
    wrapped, state["loss"] = State(state), loss
    checkpoints.save(wrapped, Label(step, group=group, epoch=epoch, run=run))


def resume(directory):
    if (newest := Checkpoints(directory).newest()) is None:
        return None
    state = {"flag": np.zeros(3, bool), "w": np.full(4, -1), "note": "", "loss": 0.0}
    newest.load(State(state))
    assert state["w"].tolist() == [newest.step] * 4 and state["flag"].all() and state["note"] == "x"
    return newest.step


def path_of(directory, step):
    return directory / f"ringlet-step{step:09d}-groupg-epoch1.safetensors"


def steps_in(directory):
    return sorted(int(path.name[12:21]) for path in directory.iterdir())


def test_the_last_two_are_kept_and_other_files_left_alone(directory):
    checkpoints = Checkpoints(directory)
    assert checkpoints.newest() is None
    others = {directory / name for name in ("model.safetensors", path_of(directory, 1).name + ".keep")}
    crashed, in_progress = (directory / f".ringlet-{digit * 16}.partial" for digit in "01")
    for path in (*others, crashed, in_progress):
        path.touch()
    for path in (*others, crashed):
        os.utime(path, (0, 0))
    for step in (8, 9, 10, 11):
        save(checkpoints, step)
        assert resume(directory) == step
    assert set(directory.iterdir()) == {path_of(directory, 10), path_of(directory, 11), in_progress, *others}


def test_later_steps_neither_displace_a_new_file_nor_are_removed(directory):
    checkpoints = Checkpoints(directory)
    for step in (100, 200, 1, 2, 3):
        save(checkpoints, step)
    assert set(directory.iterdir()) == {path_of(directory, step) for step in (2, 3, 100, 200)}


def test_the_last_finite_one_is_kept_and_preferred(directory, caplog):
    save(Checkpoints(directory), 1, loss=math.nan)
    assert not Checkpoints(directory).newest().finite
    for restarts in (False, True):
        checkpoints = Checkpoints(directory)
        for step in range(2 + 6 * restarts, 8 + 6 * restarts):
            save(checkpoints, step, loss=math.nan if step > 3 else 0.0)
    assert steps_in(directory) == [3, 12, 13] and "step 4 has NaN or infinite values" in caplog.text
    assert resume(directory) == 3
    assert re.search(r"Passing over .*step0+13-.*-nonfinite.*state\['loss'\]", caplog.text)
    save(checkpoints, 3, loss=math.nan)  # Another member, on a shared disk.
    assert resume(directory) == 3 and Checkpoints(directory).newest().finite


def test_another_runs_files_are_neither_replaced_nor_removed(directory, caplog):
    for step in (2, 400):
        save(Checkpoints(directory), step, run="old")
    old = {path: path.read_bytes() for path in directory.iterdir()}
    checkpoints = Checkpoints(directory)
    for step in (1, 2, 3, 400, 401, 402):
        save(checkpoints, step, run="new")
    assert steps_in(directory) == [2, 400, 401, 402] and all(p.read_bytes() == old[p] for p in old)
    (warning,) = caplog.messages
    assert "is of step 400 of another run, and this run is at step 1" in warning


def test_a_group_name_stays_inside_the_file_name(directory):
    save(Checkpoints(directory), 1, group="../é" + "x" * 300, epoch=7)
    (path,) = directory.iterdir()
    assert path.name.endswith("xxx-epoch7.safetensors") and resume(directory) == 1


def test_any_cut_or_changed_byte_is_harmless_or_falls_back(directory, caplog):
    checkpoints = Checkpoints(directory)
    save(checkpoints, 1)
    save(checkpoints, 2)
    path = path_of(directory, 2)
    good = path.read_bytes()
    for at in [*range(0, len(good), 3), *range(len(good) - 40, len(good))]:
        path.write_bytes(good[:at])
        caplog.clear()
        assert resume(directory) == 1 and path.name in caplog.text
        path.write_bytes(good[:at] + bytes([good[at] ^ 0x10]) + good[at + 1 :])
        # Some of the header is only for other programs. `resume` checks what was loaded.
        assert resume(directory) in ((1,) if at >= len(good) - 35 else (1, 2))
    path.write_bytes(path_of(directory, 1).read_bytes())
    assert resume(directory) == 1 and "not the one in its name" in caplog.text


def test_a_damaged_file_does_not_count_as_one_to_keep(directory):
    for step in (1, 2):
        save(Checkpoints(directory), step)
    path = path_of(directory, 2)
    path.write_bytes(path.read_bytes()[:-1] + b"\7")
    checkpoints = Checkpoints(directory)
    save(checkpoints, 3)
    assert path_of(directory, 1).exists()
    save(checkpoints, 4)
    assert set(directory.iterdir()) == {path_of(directory, 3), path_of(directory, 4)}


def test_a_newer_format_is_neither_skipped_nor_removed(directory):
    checkpoints = Checkpoints(directory)
    save(checkpoints, 1)
    save(checkpoints, 2)
    path = path_of(directory, 2)
    path.write_bytes(path.read_bytes().replace(b'"ringlet.format":"2"', b'"ringlet.format":"3"'))
    with pytest.raises(RingletError, match=rf"{path.name}.*format 3.*Upgrade ringlet"):
        checkpoints.newest()
    for step in (3, 4, 5):
        save(checkpoints, step)
    assert set(directory.iterdir()) == {path_of(directory, step) for step in (2, 4, 5)}


def test_members_share_a_directory(directory, caplog):
    def member(checkpoints):
        for step in range(15):
            save(checkpoints, step)
            assert resume(directory) >= step

    # As in a group, all have opened it before any makes a step. A later one would warn of the others' files.
    members = [Checkpoints(directory) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(member, members))
    assert {path_of(directory, 13), path_of(directory, 14)} == set(directory.iterdir())
    assert not caplog.text


def test_a_write_that_the_kernel_refuses_keeps_the_previous_file(directory):
    save(Checkpoints(directory), 1)
    program = """
import resource, sys, numpy
from ringlet._checkpoints.checkpoints import Checkpoints
from ringlet._checkpoints.file import Label
from ringlet._state.state import State
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
Checkpoints(sys.argv[1]).save(State({"w": numpy.ones(10_000)}), Label(2, group="g", epoch=1))
"""
    done = subprocess.run(
        [sys.executable, "-c", program, directory], capture_output=True, text=True, check=True
    )
    assert "Could not save the checkpoint of step 2" in done.stderr and "File too large" in done.stderr
    assert list(directory.iterdir()) == [path_of(directory, 1)] and resume(directory) == 1


def test_an_unusable_directory_is_refused_at_the_start_and_survived_later(directory, tmp_path, caplog):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file" / "below", ""):
        with pytest.raises(ValueError, match="checkpoint"):
            Checkpoints(path)
    checkpoints = Checkpoints(directory)
    directory.rmdir()
    save(checkpoints, 1)
    assert resume(directory) == 1
    shutil.rmtree(directory)
    directory.touch()
    save(checkpoints, 2)
    assert "Could not save the checkpoint of step 2" in caplog.text


def test_the_safetensors_library_opens_a_checkpoint(directory):
    needs_module("torch")
    needs_module("safetensors")
    import torch
    from safetensors.torch import load_file

    model = torch.nn.Linear(3, 1).bfloat16()
    tensors = {
        "bytes": torch.arange(3, dtype=torch.uint8),
        "count": torch.tensor(5),
        "empty": torch.ones(0, 2),
        "eight": torch.ones(3).to(torch.float8_e4m3fn),
        "turned": torch.arange(6.0).reshape(2, 3).T,
    }
    awkward = {"__metadata__": np.ones(1), "model.bias": np.ones(2), "complex": np.ones(1, complex)}
    state = State({"model": model, **tensors, **awkward})
    Checkpoints(directory).save(state, Label(1, group="g", epoch=1))
    loaded = load_file(path_of(directory, 1))
    assert len(loaded) == 10
    for name, tensor in (tensors | {"model.weight": model.weight, "model.bias": model.bias}).items():
        assert loaded[name].dtype == tensor.dtype and loaded[name].tolist() == tensor.tolist()
    assert Checkpoints(directory).newest().entries == state.snapshot().entries
