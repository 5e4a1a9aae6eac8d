"""How the backend is found and started."""

import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from lab import needs_module

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _needs_torch():
    needs_module("torch")


def import_torch_then_start():
    import torch
    import torch.distributed as dist

    assert dist.is_backend_available("ringlet")
    assert not {"ringlet", "zeroconf", "cryptography", "msgspec"} & sys.modules.keys()
    assert "ringlet" not in dist.Backend.default_device_backend_map.values()
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD.name() == "gloo"
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="ringlet"))
    assert dist.Backend.RINGLET == "ringlet" and dist.new_group(backend="cpu:gloo").name() == "gloo"
    assert "ringlet" not in dist.Backend.default_device_backend_map.values()
    dist.destroy_process_group()

    import ringlet.torch

    with pytest.raises(ringlet.JoinTimeout, match=r"0\.3 s waiting for 2 members of 'nobody'"):
        dist.init_process_group("ringlet", "ringlet://nobody", timedelta(seconds=0.3), world_size=2)
    with pytest.raises(ValueError, match="rank 2 needs a world_size"):
        dist.init_process_group("ringlet", "ringlet://", rank=2, world_size=2)
    with pytest.raises(NotImplementedError, match="'size' in its URL"):
        dist.init_process_group("ringlet", "ringlet://?size=2")
    dist.init_process_group("cpu:ringlet,cuda:nccl", "ringlet://", world_size=1)
    with pytest.raises(NotImplementedError, match="cuda:nccl"):
        dist.barrier()
    dist.destroy_process_group()
    for _ in range(2):
        dist.init_process_group("ringlet", "ringlet://", world_size=1)
        dist.all_gather_into_tensor(out := torch.zeros(2), torch.ones(2))
        assert out.tolist() == [1, 1]
        dist.destroy_process_group()


def test_importing_torch_registers_the_backend_beside_the_others(local):
    local.start(import_torch_then_start).result(120)


def test_a_failed_registration_does_not_raise(monkeypatch, caplog):
    import _ringlet_torch_entry

    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "torch.distributed", None)
    _ringlet_torch_entry.register()
    assert "backend is unavailable" in caplog.text


def test_jobs_with_separate_stores_stay_apart_and_a_store_serves_twice(monkeypatch):
    import torch
    import torch.distributed as dist

    from ringlet.torch._backend.startup import create_group

    monkeypatch.setenv("RINGLET_INTERFACE", "127.0.0.1")
    stores = [dist.HashStore(), dist.HashStore()]

    def member(job, rank):
        options = SimpleNamespace(
            store=stores[job], group_rank=rank, group_size=2, timeout=timedelta(seconds=60)
        )
        group = create_group(options, None)
        try:
            group.all_gather_single(out := torch.zeros(2), torch.tensor([10.0 * job + rank])).wait()
            return out.tolist(), group._group._dispatcher.engine.node.settings.name
        finally:
            group.shutdown()

    with ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            gathered, names = zip(*pool.map(member, (0, 1, 0, 1), (0, 1, 1, 0)), strict=True)
            assert gathered == ([0, 1], [10, 11]) * 2
            assert len(set(names)) == 2


def test_torchrun_then_the_ddp_example(lab):
    """One pair of workers does both, since starting torch takes seconds."""
    script = lab.directory / "script.py"
    script.write_text(
        textwrap.dedent(f"""
        import ringlet.torch  # before torch
        import os, runpy, sys, torch.distributed as dist

        sys.stdout = open(f"{lab.directory}/rank{{os.environ['RANK']}}", "w", buffering=1)
        for _ in range(2):
            dist.init_process_group("ringlet")
            dist.all_gather_object(ranks := [None, None], os.environ["RANK"])
            print(*ranks)
            dist.destroy_process_group()
        sys.path.insert(0, "{ROOT}/examples")
        runpy.run_path("{ROOT}/examples/ddp.py", run_name="__main__")
        """)
    )
    (host,) = lab.hosts(1)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    arguments = [f"--text={__file__}", "--steps=4", "--batch=2"]
    host.start([*torchrun, "--master-addr=127.0.0.1", str(script), *arguments]).result(150)

    outputs = [(lab.directory / f"rank{rank}").read_text() for rank in range(2)]
    for rank, output in enumerate(outputs):
        assert output.splitlines()[:3] == ["0 1", "0 1", f"rank {rank} of 2"]
    losses = [[float(loss) for loss in re.findall(r"loss (\S+)", output)] for output in outputs]
    assert losses[0] != losses[1]
    assert all(last < first for first, last in losses)
    assert len({re.search(r"sum of weights: (\S+)", output)[1] for output in outputs}) == 1
