"""Bringing a unit's frozen weights in: from where and how they are kept, to their working form.

A streamed tensor is a memory map of the model's file. So the system's cache of files is the host memory that
it comes from while there is room, and the process holds its pages only as long as the map.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringlet._network.tasks import in_thread
from ringlet.torch._stage import devices
from ringlet.torch._stage.units import Slot, Unit

FORWARD, BACKWARD = 1, -1


class Frozen:
    """Holds the streamed tensors of the unit that runs, and fetches those of the next. For one thread."""

    def __init__(self, units: Sequence[Unit], device: torch.device) -> None:
        self._units, self._device = units, device
        self._fetches: dict[int, Future[dict[str, Tensor]]] = {}

    @contextlib.contextmanager
    def brought(self, unit: int, direction: int = FORWARD, *, again: bool) -> Iterator[list[Tensor]]:
        """The model has the working form inside, and its code does not know of the other.

        With `again`, autograd keeps no working form, and the backward pass brings each in as it needs it.
        """
        kept = [(name, slot, slot.value) for name, slot in self._units[unit].slots.items() if slot.brought]
        sources: dict[int, Callable[[int], Tensor]] = {}

        def bring(name: str, slot: Slot, value: Tensor, direction: int) -> Tensor:
            stored = self._streamed(unit, direction)[name].to(self._device) if slot.source else value
            return slot.decode(stored, slot.working)

        def pack(tensor: Tensor) -> Any:
            if source := sources.get(tensor.untyped_storage().data_ptr()):
                return source, (tensor.shape, tensor.stride(), tensor.storage_offset())
            return tensor.detach()

        def unpack(packed: Any) -> Any:
            return packed if isinstance(packed, Tensor) else packed[0](BACKWARD).as_strided(*packed[1])

        hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
        try:
            for name, slot, value in kept:
                source = partial(bring, name, slot, value)
                sources[slot.fill(source(direction)).untyped_storage().data_ptr()] = source
            with hooks if kept and again else contextlib.nullcontext():
                yield [slot.value for _, slot, _ in kept]
        finally:
            for _, slot, value in kept:
                slot.fill(value)

    def forget(self) -> None:
        self._fetches = {}

    def _streamed(self, unit: int, direction: int) -> dict[str, Tensor]:
        wanted = [each for each in (unit, unit + direction) if 0 <= each < len(self._units)]
        self._fetches = {each: self._fetches[each] for each in wanted if each in self._fetches}
        for each in (each for each in wanted if each not in self._fetches):
            slots = self._units[each].slots.items()
            sources = {name: slot.source for name, slot in slots if slot.source and slot.working}
            fetch = partial(devices.fetcher(self._device), sources)
            self._fetches[each] = in_thread(fetch, "ringlet-stream", daemon=False)
        return self._fetches[unit].result()
