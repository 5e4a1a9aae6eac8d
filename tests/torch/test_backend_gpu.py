"""The backend on CUDA tensors. Three processes share one GPU."""

import warnings

import pytest

from lab import needs_module, results
from tests.torch.test_backend_calls import Calls, cases
from tests.torch.test_backend_training import distances


def member(directory):
    import torch
    import torch.distributed as dist

    warnings.simplefilter("ignore", FutureWarning)
    torch.cuda.set_device(0)
    dist.init_process_group(
        "ringlet", init_method="ringlet://", world_size=3, device_id=torch.device("cuda:0")
    )
    for name, dtype, op, form, shape in cases(whole=True):
        arguments = [getattr(dist.ReduceOp, op)] if op else []
        on_gpu, on_cpu = (
            getattr(Calls(dist.group.WORLD, dtype, form, shape, device), name)(*arguments)
            for device in ("cuda", "cpu")
        )
        assert all(tensor.is_cuda for tensor in on_gpu)
        torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=0, check_device=False)
    found = distances(dist.get_rank(), directory, "cuda")
    dist.destroy_process_group()
    return found


def test_cuda_gives_what_the_cpu_gives_and_trains_as_one_process(local, tmp_path):
    needs_module("torch")
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    for found in results([local.start(member, str(tmp_path)) for _ in range(3)], timeout=150):
        assert found.pop("untrained") > 0.01
        assert found.pop("fp16 hook") < 1e-3
        assert max(found.values()) <= 1e-5, found
