"""In data parallelism: summing each gradient over the members as soon as the backward pass has made it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringlet._group.future import Future

# Tensors are summed at most this many values at a time, as a sum needs room for its result.
BUCKET = 2 << 20
# A step's gradients make this many buckets, unless that would give each fewer values than this.
BUCKETS, LEAST_BUCKET = 16, 64 << 10

# Starts the sum of a bucket, given its number and its pieces.
Start = Callable[[int, list[Tensor]], Future[Any]]


class GradientSum:
    """One step's. Every member starts the same sums in the same order, whatever has befallen its pass."""

    def __init__(self, early: Sequence[Tensor], late: Sequence[Tensor], start: Start) -> None:
        """A backward pass adds once to the gradients of the `early` weights, in about this order.

        A member that holds nothing has weights on the meta device.
        """
        gradients = [weight if weight.grad is None else weight.grad for weight in (*early, *late)]
        size = min(max(sum(each.numel() for each in gradients) // BUCKETS, LEAST_BUCKET), BUCKET)
        self._early, self._start, self._buckets = early, start, [*buckets(gradients, size)]
        self._made, self._whole = [False] * (len(early) + 1), 0
        self._hooks: list[Any] = []
        self._sums: list[Future[Any]] = []

    def watch(self) -> None:
        """Before the step's last backward pass."""
        for place, weight in enumerate(self._early):
            self._hooks.append(weight.register_post_accumulate_grad_hook(partial(self._note, place)))  # type: ignore[no-untyped-call]

    def finish(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for started in self._sums:
            started.result()
        for number in range(len(self._sums), len(self._buckets)):
            self._start(number, with_zeros(self._buckets[number][1])).result()

    def _note(self, place: int, weight: Tensor) -> None:
        self._made[place] = True
        self._whole = self._made.index(False, self._whole)
        for last, bucket in self._buckets[len(self._sums) :]:
            if last >= self._whole:
                break
            self._sums.append(self._start(len(self._sums), bucket))


def buckets(tensors: Sequence[Tensor], size: int = BUCKET) -> Iterator[tuple[int, list[Tensor]]]:
    """Pieces of the tensors, each bucket with the place of the last tensor that is in it."""
    bucket: list[Tensor] = []
    filled = last = 0
    for place, tensor in enumerate(tensors):
        for piece in torch.split(tensor.detach().view(-1), size):
            if filled + len(piece) > size:
                yield last, bucket
                bucket, filled = [], 0
            bucket.append(piece.data)  # Writing one piece must not count as a change to another.
            filled, last = filled + len(piece), place
    if bucket:
        yield last, bucket


def with_zeros(bucket: list[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(piece, device="cpu") if piece.is_meta else piece for piece in bucket]
