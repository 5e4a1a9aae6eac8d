"""Diverts functions of torch and its frameworks to ringlet, where they offer no extension point.

A table maps "module:function" to a replacement, as "module.function" in `ringlet.torch._patches`. The
replacement gets the original as its first argument. Neither side is imported for the sake of a patch, so a
DataLoader's worker or another process that merely inherits a launcher's variables pays nothing.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from typing import Any

from wrapt import register_post_import_hook

_C10D = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_RPC = "torch.distributed.rpc:init_rpc"
_RESTORE = "trainer.connectors.checkpoint_connector:_CheckpointConnector.restore_training_state"
# Each diverted call runs `check`. This one is public, so it does even if all other targets have gone.
_START = {"torch.distributed:init_process_group": "c10d.unchanged"}

# Once a program has a group on the ringlet backend. Other backends' groups pass through.
BACKEND = {
    "torch.distributed:monitored_barrier": "c10d.monitored_barrier",
    f"{_C10D}:monitored_barrier": "c10d.monitored_barrier",
    f"{_C10D}:_set_pg_timeout": "c10d.set_timeout",
    "torch.distributed.utils:_sync_params_and_buffers": "ddp.sync_module",
    "torch.autograd.profiler:_disable_profiler": "c10d.stop_profiler",
}
# Under `ringlet run --backend ringlet`.
TAKEOVER = {
    **_START,
    **BACKEND,
    f"{_C10D}:rendezvous": "c10d.meet_on_ringlet",
    f"{_C10D}:_new_process_group_helper": "c10d.create_on_ringlet",
    _RPC: "c10d.refuse_rpc",
    "torch.distributed.launcher.api:launch_agent": "c10d.refuse_torchrun",
    f"{_DDP}._ddp_init_helper": "ddp.compress_by_default",
    f"{_DDP}.register_comm_hook": "ddp.register_hook",
    f"{_DDP}._register_builtin_comm_hook": "ddp.register_builtin_hook",
    "torch.optim.optimizer:Optimizer.__init__": "frameworks.watch_optimizer",
    "accelerate.state:PartialState._prepare_backend": "frameworks.accept_any_backend",
    f"lightning.pytorch.{_RESTORE}": "frameworks.restore_alike",
    f"pytorch_lightning.{_RESTORE}": "frameworks.restore_alike",
    "transformers.trainer:Trainer.train": "trainer.train",
    "transformers.trainer:Trainer._save": "trainer.save",
}
# Under a launcher that has found that torch's own networking cannot join the machines.
NO_STORE = _START | {f"{_C10D}:rendezvous": "c10d.refuse_store"}
NO_GLOO = _START | {f"{_C10D}:_new_process_group_helper": "c10d.refuse_gloo"}

# The patches whose modules have yet to be imported, and those that are in place.
_waiting: dict[str, str] = {}
_applied: set[str] = set()


def apply(table: Mapping[str, str]) -> None:
    """Patch what is imported now, and the rest when it is. Call it again for a module that was under way."""
    for target in table.keys() - _applied - _waiting.keys():
        _waiting[target] = table[target]
        register_post_import_hook(lambda module: apply({}), target.partition(":")[0])
    for target in list(_waiting):
        module, _, path = target.partition(":")
        *owners, name = path.split(".")
        owner: Any = sys.modules.get(module)
        for part in owners:
            owner = getattr(owner, part, None)
        if original := getattr(owner, name, None):
            setattr(owner, name, _diverted(original, _waiting.pop(target)))
            _applied.add(target)


def check() -> None:
    """Raises ImportError if a library that the program has imported lacks a target."""
    apply({})
    for target in sorted(_waiting.keys() - {_RPC}):  # torch can be built without that one.
        if not _may_come(target.partition(":")[0]):
            raise importlib.import_module("ringlet._extras").lacking(target.split(".")[0], target)


def _may_come(module: str) -> bool:
    """Whether the module has yet to be run to its end, and is still where its library had it."""
    if module in sys.modules:
        return getattr(sys.modules[module].__spec__, "_initializing", False)
    library, *parts = module.split(".")
    path = getattr(sys.modules.get(library), "__path__", None)
    for part in parts if path else ():
        if not (spec := PathFinder.find_spec(part, path)):
            return False
        path = spec.submodule_search_locations or []
    return True


def _diverted(original: Callable[..., Any], replacement: str) -> Callable[..., Any]:
    module, name = f"ringlet.torch._patches.{replacement}".rsplit(".", 1)

    @functools.wraps(original)
    def diverted(*arguments: Any, **keywords: Any) -> Any:
        check()
        return getattr(importlib.import_module(module), name)(original, *arguments, **keywords)

    return diverted
