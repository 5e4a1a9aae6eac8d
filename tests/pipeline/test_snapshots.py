"""A version's files change under the thread that saves it, or under a process that shares its folder."""

import os
from pathlib import Path

import pytest

from ringlet import RingletError
from ringlet._checkpoints import disk
from ringlet._pipeline.progress import Version
from ringlet._pipeline.recovery.snapshots import Snapshots

VERSION = Version(1, "a" * 12, "b" * 12)


@pytest.fixture
def snapshots(tmp_path):
    snapshots = Snapshots(tmp_path, {})
    snapshots.begin(VERSION, [1.0])
    for unit in range(3):
        snapshots.write(VERSION, unit, lambda path: path.write_bytes(b"state"))
    return snapshots


@pytest.mark.parametrize(("change", "left"), [("set aside", [0, 2]), ("removed", None)])
def test_a_sync_passes_over_files_that_go_while_it_runs(snapshots, monkeypatch, change, left):
    sync, synced = disk.sync, []

    def change_and_sync(path):
        if path == snapshots.path(VERSION, 1):
            snapshots.set_aside(path, "a flipped bit") if change == "set aside" else snapshots.remove(VERSION)
        sync(path)
        synced.append(path)

    monkeypatch.setattr(disk, "sync", change_and_sync)
    snapshots.sync(VERSION)
    assert snapshots.holdings().get(VERSION) == left
    assert {snapshots.path(VERSION, unit) for unit in left or ()} <= set(synced)


def test_a_sync_that_the_disk_fails_is_an_error(snapshots, monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda path: os.fsync(1 << 20))
    with pytest.raises(RingletError, match="Cannot keep the trained state"):
        snapshots.sync(VERSION)


def test_a_version_that_goes_while_it_is_listed_has_no_units(snapshots, monkeypatch):
    def removing_first(listing):
        def list_folder(path):
            if Path(path) == snapshots.folder(VERSION):
                snapshots.remove(VERSION)
            return listing(path)

        return lambda path: listing(path) if isinstance(path, int) else list_folder(path)

    monkeypatch.setattr(os, "scandir", removing_first(os.scandir))
    monkeypatch.setattr(os, "listdir", removing_first(os.listdir))
    assert snapshots.holdings() == {VERSION: []}
