"""Weights are hashed once, beside other work, and again only if their file has changed."""

import hashlib
import os

import pytest

from lab import needs_module, wait_until

needs_module("safetensors")

import numpy as np  # noqa: E402
import safetensors.numpy  # noqa: E402

from ringlet._models import digests  # noqa: E402
from ringlet._models.folder import Folder  # noqa: E402
from ringlet._models.store import Store  # noqa: E402

ARRAYS = {"a": np.arange(600, dtype=np.float32), "b": np.ones(3, np.int64)}
DIGESTS = [hashlib.sha256(array).digest() for array in ARRAYS.values()]


@pytest.fixture
def file(tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def hashes(monkeypatch):
    """Has an item for each part of a file that is hashed."""
    made, real = [], digests._hash
    monkeypatch.setattr(digests, "_hash", lambda *part: made.append(part) or real(*part))
    return made


def tensors_of(file):
    with Folder(file.parent).hashing() as hashed:
        return hashed()


def test_hashing_begins_at_once_and_is_not_repeated(file, hashes):
    with Folder(file.parent).hashing() as hashed:
        wait_until(lambda: len(hashes) == 2)
        first = hashed()
    assert [tensor.digest for tensor in first] == DIGESTS
    assert tensors_of(file) == first and len(hashes) == 2


def test_a_change_that_keeps_the_size_and_the_time_is_noticed(file):
    first, status = tensors_of(file), file.stat()
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), b"\xff", first[0].offset + 2000)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [t.digest == digest for t, digest in zip(tensors_of(file), DIGESTS, strict=True)] == [False, True]


def test_what_was_received_is_not_hashed_again_by_the_next_run(file, hashes, tmp_path):
    tensor, folder = tensors_of(file)[0], tmp_path / "received"
    store = Store([tensor], {}, digests.Digests(folder), folder)
    store.append(tensor.entry, ARRAYS["a"].data.cast("B"))
    store.close()
    assert Store([tensor], {}, digests.Digests(folder), folder).holds(tensor) and len(hashes) == 2


def test_digests_that_are_damaged_or_cannot_be_kept_only_cost_time(file, ringlet_home, monkeypatch):
    first = tensors_of(file)
    (kept,) = ringlet_home.glob("digests/*")
    kept.write_bytes(kept.read_bytes()[:-9])
    assert tensors_of(file) == first
    monkeypatch.setenv("RINGLET_HOME", str(file))
    assert tensors_of(file) == first
