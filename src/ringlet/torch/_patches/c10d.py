"""Replacements for functions of torch.distributed, and for the profiler that records its calls."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.rendezvous import rendezvous

from ringlet._launch import obstacles, takeover
from ringlet._text import printable
from ringlet.torch._backend import spans, startup
from ringlet.torch._backend.process_group import ProcessGroupRinglet
from ringlet.torch._backend.work import BackendError

Original = Callable[..., Any]

# torch's stand-ins for tracing and for tests, which have no traffic.
_PRETENDERS = ("fake", "threaded")


def unchanged(original: Original, *arguments: Any, **keywords: Any) -> Any:
    return original(*arguments, **keywords)


def meet_on_ringlet(
    original: Original, url: str, rank: int = -1, world_size: int = -1, **options: Any
) -> Any:
    """Whatever the init method, the store is ringlet's. Only a rank and a size are taken from the URL."""
    query = [part for part in url.partition("?")[2].split("&") if part.startswith(("rank=", "world_size="))]
    return original(f"ringlet://?{'&'.join(query)}", rank, world_size, **options)


def create_on_ringlet(
    original: Original,
    size: int,
    rank: int,
    ranks: list[int],
    backend: str,
    store: Store,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Every group is made here, whether by `init_process_group`, `new_group` or a device mesh."""
    if backend in _PRETENDERS:
        return original(size, rank, ranks, backend, store, *arguments, **options)
    if not dist.is_initialized() and not startup.is_fresh(store):
        # The program has passed a store of its own, or has named MPI, which needs none.
        store, rank, size = next(rendezvous("ringlet://", rank, size, timeout=options["timeout"]))
    options["backend_options"] = None  # They are meant for the backend that the program named.
    return original(size, rank, ranks, "ringlet", store, *arguments, **options)


def refuse_rpc(original: Original, *arguments: Any, **keywords: Any) -> None:
    raise BackendError(
        "--backend ringlet does not carry torch.distributed.rpc, whose traffic is not encrypted and lets "
        "whoever reaches its ports run code. To use it all the same, leave out --backend."
    )


def refuse_torchrun(original: Original, *arguments: Any, **keywords: Any) -> Any:
    """It would number its workers afresh, so that each machine's formed a job of their own."""
    if (request := takeover.current()) and request.size > 1:
        raise BackendError(
            "ringlet run takes the place of torchrun. Start the script itself: "
            "ringlet run --backend ringlet --nproc-per-node N -- python train.py"
        )
    return original(*arguments, **keywords)


def refuse_store(original: Original, url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
    if url.startswith("env:") and world_size != 1:
        raise BackendError(printable(os.environ[obstacles.NO_STORE], 1000))
    return original(url, rank, world_size, **options)


def refuse_gloo(
    original: Original, size: int, rank: int, ranks: list[int], backend: str, *arguments: Any, **options: Any
) -> Any:
    spans_machines = size > int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if spans_machines and "gloo" in str(dist.BackendConfig(dist.Backend(backend))):
        raise BackendError(printable(os.environ[obstacles.NO_GLOO], 1000))
    return original(size, rank, ranks, backend, *arguments, **options)


def monitored_barrier(
    original: Original, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    """torch refuses it to every backend but Gloo, by name."""
    if not isinstance(ours := group or dist.group.WORLD, ProcessGroupRinglet):
        return original(group, timeout, wait_all_ranks)
    if not isinstance(timeout, timedelta | float | None):
        raise TypeError(f"Expected timeout argument to be of type datetime.timedelta, got {timeout}")
    limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
    return ours.monitored_barrier(limit, wait_all_ranks)


def set_timeout(original: Original, timeout: timedelta, group: Any = None) -> Any:
    if isinstance(ours := group or dist.group.WORLD, ProcessGroupRinglet):
        return ours.set_timeout(timeout)
    return original(timeout, group)


def stop_profiler(original: Original) -> Any:
    spans.end_all()
    return original()
