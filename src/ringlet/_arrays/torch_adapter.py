"""torch tensors."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from ringlet._arrays.adapter import PLAIN_DTYPES, SAMPLE, Adapter, Guard, refuse_overlap
from ringlet._dtypes import Array, dtype_name, stand_in

_PLAIN_DTYPES = {getattr(torch, dtype.name): dtype for dtype in PLAIN_DTYPES}
_BITS = {1: torch.uint8, 2: torch.int16}


@functools.cache
def _host_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype in _PLAIN_DTYPES:
        return _PLAIN_DTYPES[dtype]
    name = str(dtype).removeprefix("torch.")
    if not name.startswith(("bfloat16", "float8")):
        raise TypeError(f"has the element type {dtype}, which is not supported")
    return stand_in(name, dtype.itemsize)


def as_array(tensor: torch.Tensor) -> Array:
    """View a plain CPU tensor. torch then refuses to resize its storage, which keeps the view valid."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    dtype = tensor.dtype
    if dtype in _PLAIN_DTYPES:
        return tensor.numpy()
    host = _host_dtype(dtype)
    return tensor.view(_BITS[host.itemsize]).numpy().view(host)


def as_tensor(array: Array) -> torch.Tensor:
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.dtype.names is None:
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, dtype_name(array.dtype)))


def _sample(x: torch.Tensor) -> torch.Tensor:
    """A copy of evenly spread elements. The stride is odd, so as not to follow one column."""
    size = x.numel()
    if not x.is_contiguous() and size:
        size = 1 + sum((count - 1) * stride for count, stride in zip(x.shape, x.stride(), strict=True))
    stride = size // SAMPLE | 1
    return (
        x.detach().as_strided((-(-size // stride),), (stride,)).clone(memory_format=torch.contiguous_format)
    )


class TorchAdapter(Adapter):
    """Writes bypass autograd, as in torch.distributed, but count as in-place changes.

    So parameters can be overwritten, and a backward pass that needs the old values raises.
    """

    framework = "torch"
    mutable = True

    def dtype(self, x: torch.Tensor) -> np.dtype[Any]:
        if x.layout is not torch.strided or x.is_nested:
            raise TypeError("is a sparse or nested tensor. Pass a dense one")
        if x.is_meta:
            raise TypeError("is on the meta device, so it has no values")
        if torch.nn.parameter.is_lazy(x):
            raise TypeError("is not initialised yet. Run one batch through its lazy module first")
        if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"is a {type(x).__name__}, which has no memory of its own. Pass a plain tensor")
        return _host_dtype(x.dtype)

    def view(self, x: torch.Tensor, write: bool) -> Array | None:
        try:
            # Asking first whether this can work would take longer than doing it.
            array = as_array(x) if x.is_cpu else None
        except (TypeError, ValueError, RuntimeError) as error:
            self.dtype(x)
            if not (x.is_conj() or x.is_neg()):
                raise TypeError(f"is a tensor whose memory cannot be read ({error})") from None
            array = None
        if array is None:
            self.dtype(x)
        if write and not x.is_contiguous():
            refuse_overlap(x.shape, x.stride(), 1)
        return array

    def read(self, x: torch.Tensor) -> Array:
        view = self.view(x, False)
        return as_array(x.detach().cpu().resolve_conj().resolve_neg()) if view is None else view

    def assign(self, x: torch.Tensor, array: Array) -> None:
        # Unlike no_grad, this also allows writing to a tensor that was made in inference mode.
        with torch.inference_mode():
            x.copy_(as_tensor(array))

    def wrap(self, array: Array, like: torch.Tensor | None) -> torch.Tensor:
        tensor = as_tensor(array)
        return tensor if like is None or like.is_cpu else tensor.to(like.device)

    def mark_written(self, x: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(x)

    def identity(self, x: torch.Tensor) -> Hashable:
        return x.device, x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()

    def keep(self, x: torch.Tensor) -> torch.Tensor:
        return x.detach().clone()

    def is_tied_to_thread(self, x: torch.Tensor) -> bool:
        return x.is_mps

    def guard(self, x: torch.Tensor) -> Guard | None:
        """Writes through `.data` or NumPy count no version, so a sample is compared too."""
        if x.is_inference():
            return None
        # The sample stays on the device: fetching it would make the host wait for the GPU.
        stamp, sample = (x._version, x.data_ptr(), x.shape, x.dtype), _sample(x)
        return lambda y: (
            not y.is_inference()
            and (y._version, y.data_ptr(), y.shape, y.dtype) == stamp
            and self.read(_sample(y)).tobytes() == self.read(sample).tobytes()
        )
