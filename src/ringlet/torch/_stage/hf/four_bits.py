"""Weights in 4 bits, as bitsandbytes' checkpoints hold them, and by its functions.

Its `Linear4bit` is not used: that repacks weights in place on some CPUs, and autograd would keep them.
"""

import json
import logging
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from ringlet._errors import RingletError
from ringlet._extras import require
from ringlet._text import printable
from ringlet.torch._stage.units import bytes_of

BLOCK, NESTED_BLOCK = 64, 256
STATE = ".quant_state.bitsandbytes__"
# Kernels read several bytes at a time.
_ALIGNMENT = 16
# The values that are quantised at a time. That takes 20 bytes for each, and is fastest within the caches.
_TURN = 1 << 18


@cache
def library() -> Any:
    """bitsandbytes' functions. It would download kernels if it found the package for that, or else warn."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        functional = require("bitsandbytes.functional", "finetune")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
    if mps := sys.modules.get("bitsandbytes.backends.mps.ops"):
        vars(mps)["_kernel_load_failed"] = True
    return functional


@dataclass(frozen=True)
class Packing:
    """Of one matrix. The files hold it as several tensors, which in memory are one row of bytes."""

    #: The first of them. The names of the others begin so.
    name: str
    #: The outputs and the inputs, and whether the model has the inputs first.
    shape: tuple[int, ...]
    transposed: bool
    kind: str = "nf4"
    #: Whether the blocks' scales are quantised too.
    nested: bool = True

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of each, by its name. Of the state, which is JSON, only the scales' offset is kept."""
        blocks = math.ceil((count := math.prod(self.shape)) / BLOCK)
        sizes = {"": math.ceil(count / 2), ".absmax": blocks * (1 if self.nested else 4)}
        if self.nested:
            sizes |= {".nested_absmax": 4 * math.ceil(blocks / NESTED_BLOCK), ".nested_quant_map": 1024}
        return {self.name + end: size for end, size in (sizes | {STATE + self.kind: 4}).items()}

    @property
    def nbytes(self) -> int:
        return sum(size + -size % _ALIGNMENT for size in self.sizes.values())

    def join(self, read: Callable[[str], Tensor]) -> Tensor:
        *parts, last = map(read, self.sizes)
        state, row = json.loads(bytes(bytes_of(last))), torch.empty(self.nbytes, dtype=torch.uint8)
        parts.append(torch.tensor(state.get("nested_offset", 0.0), dtype=torch.float32))
        found = state.get("shape"), state.get("blocksize"), [part.nbytes for part in parts]
        if found != (list(self.shape), BLOCK, list(self.sizes.values())):
            raise RingletError(f"{printable(self.name)} is not {list(self.shape)} in blocks of {BLOCK}.")
        for place, part in zip(self._parts(row), parts, strict=True):
            place.numpy()[:] = bytes_of(part)
        return row

    def decode(self, row: Tensor, dtype: torch.dtype) -> Tensor:
        (codes, scales, *nested), functional = self._parts(row), library()
        if self.nested:
            outer, levels, offset = (part.view(torch.float32) for part in nested)
            scales = functional.dequantize_blockwise(scales, None, outer, levels, None, NESTED_BLOCK) + offset
        state = functional.QuantState(scales.view(torch.float32), self.shape, None, BLOCK, self.kind, dtype)
        weight: Tensor = functional.dequantize_4bit(codes[:, None], state)
        return weight.T if self.transposed else weight

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """On the CPU, so that every machine makes the same bytes."""
        functional, values = library(), (weight.T if self.transposed else weight).flatten()
        turns = [functional.quantize_nf4(each, blocksize=BLOCK) for each in torch.split(values, _TURN)]
        scales = torch.cat([state.absmax for _, state in turns])
        offset = scales.double().mean().float()  # In float32 it would depend on the number of threads.
        scales, nested = functional.quantize_blockwise(scales - offset, blocksize=NESTED_BLOCK)
        state = {"shape": self.shape, "blocksize": BLOCK, "nested_offset": offset.item()}
        text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        parts = torch.cat([codes for codes, _ in turns]), scales, nested.absmax, nested.code, text
        return dict(zip(self.sizes, parts, strict=True))

    def _parts(self, row: Tensor) -> Iterator[Tensor]:
        for size in self.sizes.values():
            yield row[:size]
            row = row[size + -size % _ALIGNMENT :]
