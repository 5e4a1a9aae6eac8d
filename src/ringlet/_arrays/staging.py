"""Host copies of tensors whose own memory the host cannot use: on a GPU, or lazily conjugated."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

from ringlet._arrays.torch_adapter import as_array

_ALIGNMENT = 64


class Pool:
    """Idle host buffers, up to `max_bytes` and `max_buffers`. The one idle for longest is dropped first."""

    def __init__(self, *, pinned: bool, max_bytes: int = 1 << 30, max_buffers: int = 64) -> None:
        self._pinned = pinned
        self._max_bytes = max_bytes
        self._max_buffers = max_buffers
        self._idle: list[torch.Tensor] = []
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> torch.Tensor:
        # Powers of two let trees of similar sizes share buffers. torch rounds pinned memory up so anyway,
        # and the unused pages of other memory are never touched.
        size = 1 << max(nbytes - 1, 4095).bit_length()
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index].nbytes == size:
                    return self._idle.pop(index)
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)

    def give_back(self, buffer: torch.Tensor) -> None:
        if buffer.nbytes > self._max_bytes:
            return
        with self._lock:
            self._idle.append(buffer)
            while len(self._idle) > self._max_buffers or sum(b.nbytes for b in self._idle) > self._max_bytes:
                del self._idle[0]


_PINNED = Pool(pinned=True)
_PAGEABLE = Pool(pinned=False)


class Staging:
    """Copies `tensors` into one pooled buffer, as `arrays`, and back.

    CUDA copies run on the streams that were current at construction, whichever thread asks later. So they
    follow the caller's earlier work, and do not wait for other streams.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._streams = [torch.cuda.current_stream(device) for device in devices]
        self._pool = _PINNED if devices else _PAGEABLE
        offsets = [0]
        for tensor in tensors:
            offsets.append(offsets[-1] + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT)
        with self.on_streams(), torch.inference_mode():
            self._buffer = self._pool.take(offsets[-1])
            self._hosts = [
                self._buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for offset, tensor in zip(offsets, tensors, strict=False)
            ]
            for host, tensor in zip(self._hosts, self._tensors, strict=True):
                # A non-blocking copy would apply the sign on the host before the data has arrived.
                source = tensor.resolve_conj().resolve_neg()
                host.copy_(source, non_blocking=tensor.is_cuda)
        self.arrays = [as_array(host) for host in self._hosts]

    @contextlib.contextmanager
    def on_streams(self) -> Iterator[None]:
        """Queue the body's CUDA work on the caller's streams, then wait for it."""
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(torch.cuda.stream(stream))
                stack.callback(stream.synchronize)
            yield

    def copy_back(self) -> None:
        with self.on_streams(), torch.inference_mode():
            for host, tensor in zip(self._hosts, self._tensors, strict=True):
                tensor.copy_(host, non_blocking=tensor.is_cuda)

    def release(self) -> None:
        """Call once. `arrays` must not be used afterwards."""
        self._pool.give_back(self._buffer)
