"""Bringing a unit's frozen weights in: from the form that they are kept in, to their working form."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringlet.torch._stage.units import Slot


@contextlib.contextmanager
def brought(slots: Iterable[Slot], *, again: bool) -> Iterator[list[Tensor]]:
    """The model has the working form inside, and its code does not know of the other.

    With `again`, autograd keeps no working form, and the backward pass brings each in as it needs it.
    """
    kept = [(slot, slot.value) for slot in slots if slot.working and slot.value.dtype != slot.working]
    sources: dict[int, Callable[[], Tensor]] = {}

    def pack(tensor: Tensor) -> Any:
        if source := sources.get(tensor.untyped_storage().data_ptr()):
            return source, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.detach()

    def unpack(packed: Any) -> Any:
        return packed if isinstance(packed, Tensor) else packed[0]().as_strided(*packed[1])

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
    try:
        for slot, value in kept:
            source = partial(value.to, slot.working)
            sources[slot.fill(source()).untyped_storage().data_ptr()] = source
        with hooks if kept and again else contextlib.nullcontext():
            yield [slot.value for slot, _ in kept]
    finally:
        for slot, value in kept:
            slot.fill(value)
