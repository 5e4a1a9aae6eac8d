"""Replacements for parts of DistributedDataParallel: its opening broadcast, and its default comm hook."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._distributed_c10d import BuiltinCommHookType, GradBucket, _register_comm_hook
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from ringlet._collectives.compression import Compression
from ringlet._launch import takeover
from ringlet._log import log
from ringlet._training.averaging.opening_broadcast import broadcast_differences
from ringlet.torch._backend.hosted import alias
from ringlet.torch._backend.process_group import ProcessGroupRinglet
from ringlet.torch._backend.untraced import untraced
from ringlet.torch._hook import Buckets, compressing_hook

Original = Callable[..., Any]


def sync_module(original: Original, group: Any, tensors: list[torch.Tensor], bucket: int, src: int) -> None:
    """torch sends every weight to every rank, a frozen base included. Send only those that differ."""
    if isinstance(group, ProcessGroupRinglet):
        numbered = {f"tensor {n}": alias(tensor) for n, tensor in enumerate(tensors) if _is_ordinary(tensor)}
        tensors = [tensor for tensor in tensors if not _is_ordinary(tensor)]
        if numbered:
            group.call("broadcast", lambda own: broadcast_differences(own, "DDP", numbered, src))
    original(group, tensors, bucket, src)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized


@dataclass
class _Slot:
    """A model's comm hook. torch takes one for good, and the program may yet register its own."""

    state: object
    hook: Callable[[Any, GradBucket], torch.futures.Future[torch.Tensor]]

    @untraced
    def run(self, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        return self.hook(self.state, bucket)


# Kept apart from the models, which are copied and pickled with all their attributes.
_slots: weakref.WeakKeyDictionary[torch.nn.Module, _Slot] = weakref.WeakKeyDictionary()


def compress_by_default(original: Original, model: Any, *arguments: Any, **keywords: Any) -> None:
    original(model, *arguments, **keywords)
    request, group = takeover.current(), model.process_group
    # The reducer in Python, which compiled autograd uses, does not form buckets.
    if (
        request
        and request.compression
        and isinstance(group, ProcessGroupRinglet)
        and not model._use_python_reducer
    ):
        _slots[model] = slot = _Slot(Buckets(group, Compression(request.compression)), compressing_hook)
        _register_comm_hook(model.reducer, slot, _Slot.run)
        takeover.record("compressed")


def register_hook(original: Original, model: Any, state: object, hook: Any) -> None:
    if model not in _slots:
        original(model, state, hook)
        return
    model._check_comm_hook(hook)
    model._comm_hooks.append((hook, state))
    slot = _slots.pop(model)
    slot.state, slot.hook = state, hook
    log.warning(
        "--compression is left out for a model that has a comm hook of its own, %s", hook.__qualname__
    )


def register_builtin_hook(original: Original, model: Any, comm_hook_type: Any) -> None:
    if model not in _slots:
        original(model, comm_hook_type)
    elif comm_hook_type == BuiltinCommHookType.FP16_COMPRESS:
        model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
    else:
        model.register_comm_hook(model.process_group, default_hooks.allreduce_hook)
