"""Tensors on their way between two stages, as they are or in 16 or 8 bits.

A message's text is a JSON head. Its content is the tensor's bytes, or the values in the small form of
`_kernels.packing`. Each micro-batch is new, so there is no error feedback.

A language model has a few activations that are a thousand times the rest, and would round those to zero. So
with int8 each row starts a new block, and each block's largest values are left out of it. They come first:
all of them as bfloat16, and then their places in their blocks as bytes.
"""

import math

import msgspec
import numpy as np
import torch
from torch import Tensor

from ringlet import _kernels
from ringlet._dtypes import Array
from ringlet._errors import MismatchError
from ringlet._kernels.packing import BLOCK, packed_bytes
from ringlet._wire import Count
from ringlet.torch._stage.units import bytes_of

_FLOAT32 = np.dtype(np.float32)
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_WIDTHS = {"bf16": 2, "int8": 1}
OUTLIERS = 2

# The form, or "" for the tensor's own bytes; its type and shape; and whether its sender wants a gradient.
_Head = tuple[str, str, list[Count], bool]


def encode(tensor: Tensor, form: str | None, wants_gradient: bool) -> tuple[str, Array]:
    """What the form would not make smaller stays exact, and is not copied."""
    if not (form and tensor.is_floating_point() and tensor.numel() and tensor.itemsize > _WIDTHS[form]):
        form = ""
    text = msgspec.json.encode((form, str(tensor.dtype), tuple(tensor.shape), wants_gradient)).decode()
    return text, _pack(tensor.detach(), form) if form else np.frombuffer(bytes_of(tensor), np.uint8)


def decode(text: str, content: Array, sender: str) -> tuple[Tensor, bool]:
    try:
        form, dtype, shape, wants_gradient = msgspec.json.decode(text, type=_Head)
        data = torch.from_numpy(content).as_strided([len(content)], [1])  # An empty array's stride is 0.
        values = _unpack(data, form, shape).to(_DTYPES[dtype]) if form else data.view(_DTYPES[dtype])
        return values.contiguous().view(shape), wants_gradient
    except (ValueError, TypeError, KeyError, RuntimeError):
        raise MismatchError(f"{sender} sent a tensor that cannot be read here.") from None


def _pack(values: Tensor, form: str) -> Array:
    rows, width, padded = _rows(form, list(values.shape))
    wide, parts = torch.zeros(rows, padded, dtype=torch.float32), []
    wide[:, :width] = values.reshape(rows, width)
    if form == "int8":
        blocks = wide.view(-1, BLOCK)
        places = blocks.abs().topk(OUTLIERS).indices
        parts = [bytes_of(blocks.gather(1, places).bfloat16()), bytes_of(places.to(torch.uint8))]
        blocks.scatter_(1, places, 0.0)
    packed, rest = np.empty((rows, packed_bytes(form, padded)), np.uint8), wide.numpy()
    _kernels.run(_kernels.code(f"pack_{form}", _FLOAT32), packed, rest, None, rest, rest.size)
    return np.concatenate([*parts, packed[:, : packed_bytes(form, width)].reshape(-1)])


def _unpack(content: Tensor, form: str, shape: list[int]) -> Tensor:
    rows, width, padded = _rows(form, shape)
    outliers = rows * padded // BLOCK * OUTLIERS if form == "int8" else 0
    body = content[3 * outliers :].numpy().reshape(rows, packed_bytes(form, width))
    packed = np.pad(body, ((0, 0), (0, packed_bytes(form, padded) - body.shape[1])))
    wide = torch.empty(rows, padded, dtype=torch.float32)
    unpack = _kernels.code(f"unpack_{form}", _FLOAT32)
    _kernels.run(unpack, wide.numpy(), packed, None, bytearray(1), wide.numel())
    if outliers:
        values = content[: 2 * outliers].clone().view(torch.bfloat16).view(-1, OUTLIERS)
        places = content[2 * outliers : 3 * outliers].view(-1, OUTLIERS)
        wide.view(-1, BLOCK).scatter_(1, places.long(), values.float())
    return wide[:, :width]


def _rows(form: str, shape: list[int]) -> tuple[int, int, int]:
    """Their number, their values, and those with padding. Scales for narrow rows would cost too much."""
    count = math.prod(shape)
    if form != "int8":
        return 1, count, count
    width = shape[-1] if shape and shape[-1] >= BLOCK // 4 else max(count, 1)
    return count // width, width, width + -width % BLOCK
