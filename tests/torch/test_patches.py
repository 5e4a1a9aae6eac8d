"""What ringlet changes in other libraries, and what it says when one of them has changed."""

import os
import pkgutil
import re
import sys

import pytest

import _ringlet_torch_patches as patches
from lab import needs_module


def members_of_torch():
    """By name: the functions and classes of torch.distributed, and the contents of its tables."""
    import torch.distributed as dist

    def state(value):
        return (id(value), repr(value)) if isinstance(value, dict | list) else id(value)

    owners = [module for name, module in sys.modules.items() if name.startswith("torch.distributed")]
    found = {
        f"{owner.__name__}.{name}": state(value)
        for owner in [*owners, dist.Backend]
        for name, value in vars(owner).items()
        if name != "__builtins__"
    }
    return found | {"sys.meta_path": state(sys.meta_path), "os.environ": repr(os.environ)}


def register_then_lose_members():
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    import torch
    import torch.distributed as dist

    import _ringlet_torch_entry

    before, modules = members_of_torch(), set(sys.modules)
    _ringlet_torch_entry.register()
    changed = {name.rpartition(".")[2] for name, _ in members_of_torch().items() ^ before.items()}
    assert changed == {"RINGLET", "backend_list", "backend_capability", "_rendezvous_handlers"}
    assert set(sys.modules) == modules

    def start(backend):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()

    lacks = f"which torch {re.escape(torch.__version__)} lacks"
    with pytest.MonkeyPatch.context() as later_release:
        later_release.delattr(dist.Backend, "_plugins")
        with pytest.raises(ImportError, match=f"_plugins, {lacks}"):
            start("ringlet")
    with pytest.MonkeyPatch.context() as later_release:
        later_release.delattr(dist.distributed_c10d, "_set_pg_timeout")
        start("gloo")
        with pytest.raises(ImportError, match=f"_set_pg_timeout, {lacks}"):
            start("ringlet")
    start("ringlet")

    # Under a launcher, where nothing private is left to lead the program to ringlet.
    del dist.distributed_c10d._new_process_group_helper
    patches.apply(patches.NO_GLOO)
    with pytest.raises(ImportError, match=f"_new_process_group_helper, {lacks}"):
        start("gloo")


def test_registering_only_adds_a_name_and_a_lost_member_stops_only_those_who_use_ringlet(local):
    needs_module("torch")
    local.start(register_then_lose_members).result(120)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A package that has not been imported, and patches that have not been asked for."""
    (tmp_path / "trainers" / "inner").mkdir(parents=True)
    (tmp_path / "trainers" / "__init__.py").write_text("__version__ = '7.1'")
    (tmp_path / "trainers" / "inner" / "loop.py").write_text("class Loop:\n    def _step(self): ...")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    monkeypatch.setattr(patches, "_waiting", {})
    monkeypatch.setattr(patches, "_applied", set())
    yield
    for name in "trainers", "trainers.inner", "trainers.inner.loop":
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("target", "imported"),
    [
        ("trainers.inner.loop:Loop._renamed", "trainers.inner.loop"),
        ("trainers.inner.loop:Renamed._step", "trainers.inner.loop"),
        ("trainers.inner.moved:Loop._step", "trainers"),
        ("trainers.moved.loop:Loop._step", "trainers"),
    ],
)
def test_a_lost_target_is_an_error_once_its_library_is_in_use(library, target, imported):
    patches.apply({target: "c10d.unchanged"})
    patches.check()
    __import__(imported)
    with pytest.raises(ImportError, match=f"{target}, which trainers 7.1 lacks"):
        patches.check()


def test_a_target_may_be_imported_late(library):
    patches.apply({"trainers.inner.loop:Loop._step": "c10d.unchanged"})
    __import__("trainers")
    patches.check()
    assert "trainers.inner.loop" not in sys.modules
    from trainers.inner.loop import Loop

    patches.check()
    assert hasattr(Loop._step, "__wrapped__")


@pytest.mark.parametrize("target", sorted(patches.TAKEOVER.keys() - {patches._RPC}))
def test_the_installed_libraries_have_every_target(target):
    needs_module("torch", target.split(".")[0])
    assert callable(pkgutil.resolve_name(target))


@pytest.mark.parametrize("method", ["_inner_training_loop", "_run_epoch", "_load_best_model"])
def test_an_elastic_trainer_names_the_release_that_lacks_a_method(monkeypatch, method):
    needs_module("transformers", "accelerate")
    import transformers

    import ringlet.transformers

    monkeypatch.delattr(transformers.Trainer, method)
    with pytest.raises(ImportError, match=f"{method}, which transformers {transformers.__version__} lacks"):
        ringlet.transformers.elastic(object.__new__(transformers.Trainer))
