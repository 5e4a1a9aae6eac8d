"""The collective methods of a process group, under the names and signatures that torch calls."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringlet._arrays.torch_adapter import as_array, as_tensor
from ringlet.torch._backend import operations, timeouts
from ringlet.torch._backend.arguments import (
    check_dtypes,
    check_holds,
    one_per_rank,
    only,
    reduction,
    root,
    rows,
    unsupported,
)
from ringlet.torch._backend.hosted import Hosted
from ringlet.torch._backend.jobs import Jobs
from ringlet.torch._backend.untraced import untraced
from ringlet.torch._backend.work import Work

Tensors = list[Tensor]


@untraced
class TorchCollectives:
    def __init__(self, jobs: Jobs, rank: int, size: int) -> None:
        self._jobs, self._rank, self._size = jobs, rank, size

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, *, op: Any = None) -> Work:
        tensor, opts = only("all_reduce", tensors), op if opts is None else opts
        if tensor.is_sparse:
            job = _sparse_sum(self._jobs.run, tensor, reduction(opts))
            return self._submit("all_reduce", job, [tensor], opts)
        return self.allreduce_coalesced([tensor], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._start("all_reduce", tensors, tensors, opts, operations.all_reduce, reduction(opts))

    def reduce(self, tensors: Tensors | Tensor, opts: Any = None, op: Any = None) -> Work:
        inputs, to = [only("reduce", tensors)], root("reduce", opts, self._size)
        outputs, how = inputs if to == self._rank else [], reduction(op if isinstance(opts, int) else opts)
        return self._start("reduce", inputs, outputs, opts, operations.reduce, how, to, self._size)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        both, source = [only("broadcast", tensors)], root("broadcast", opts, self._size)
        return self._start("broadcast", both, both, opts, operations.broadcast, source)

    def barrier(self, opts: Any = None) -> Work:
        return self._start("barrier", [], [], opts, operations.barrier)

    def allgather(self, outputs: list[Any], inputs: Tensors | Tensor, opts: Any = None) -> Work:
        kind, ranks = "all_gather", range(self._size)
        tensor = only(kind, inputs)
        places: Tensors = one_per_rank(kind, outputs if tensor is inputs else only(kind, outputs), self._size)
        check_dtypes(kind, tensor, *places)
        check_holds(kind, places[self._rank], 1, tensor)
        if all(place.numel() == tensor.numel() for place in places):
            return self._start(kind, [tensor], places, opts, operations.all_gather)
        return self._trade(kind, [tensor] * self._size, ranks, places, ranks, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        kind = "all_gather_coalesced"
        for places in one_per_rank(kind, outputs, self._size):
            _check_pairs(kind, places, 1, inputs)
        flat = [place for places in outputs for place in places]
        return self._start(kind, inputs, flat, opts, operations.all_gather)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        _check_pairs("all_gather", outputs, self._size, inputs)
        exchange = operations.all_gather if len(inputs) == 1 else operations.all_gather_each
        return self._start("all_gather", inputs, outputs, opts, exchange)

    def reduce_scatter(self, outputs: Tensors | Tensor, inputs: list[Any], opts: Any = None) -> Work:
        kind, op = "reduce_scatter", reduction(opts)
        output = only(kind, outputs)
        parts: Tensors = one_per_rank(kind, inputs if output is outputs else only(kind, inputs), self._size)
        check_dtypes(kind, output, *parts)
        check_holds(kind, parts[self._rank], 1, output)
        if all(part.numel() == output.numel() for part in parts):
            return self._start(kind, parts, [output], opts, operations.reduce_scatter_list, op)
        return self._start(kind, parts, [output], opts, operations.reduce_scatter_uneven, op, self._rank)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        kind = "reduce_scatter"
        _check_pairs(kind, inputs, self._size, outputs)
        return self._start(
            kind, inputs, outputs, opts, operations.reduce_scatter, reduction(opts), self._size
        )

    def gather(self, outputs: list[Any], inputs: Tensors | Tensor, opts: Any = None) -> Work:
        kind = "gather"
        tensor, to = only(kind, inputs), root(kind, opts, self._size)
        places = self._list_at_root(kind, outputs, tensor, to, nested=tensor is not inputs)
        return self._trade(kind, [tensor], [to], places, range(len(places)), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if root("gather", opts, self._size) != self._rank:
            return self.gather([], [input], opts)
        check_holds("gather", output, self._size, input)
        return self.gather([list(output.view(self._size, *input.shape))], [input], opts)

    def scatter(self, outputs: Tensors | Tensor, inputs: list[Any], opts: Any = None) -> Work:
        kind = "scatter"
        tensor, origin = only(kind, outputs), root(kind, opts, self._size)
        parts = self._list_at_root(kind, inputs, tensor, origin, nested=tensor is not outputs)
        return self._trade(kind, parts, range(len(parts)), [tensor], [origin], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        kind, ranks = "all_to_all", range(self._size)
        check_dtypes(kind, *one_per_rank(kind, outputs, self._size), *one_per_rank(kind, inputs, self._size))
        return self._trade(kind, inputs, ranks, outputs, ranks, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Work:
        check_dtypes("all_to_all", output, input)
        sent, received = rows(input, input_splits, self._size), rows(output, output_splits, self._size)
        return self._start("all_to_all", [input], [output], opts, operations.trade_rows, sent, received)

    # Their names in earlier releases of torch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _list_at_root(self, kind: str, lists: Any, tensor: Tensor, rank: int, *, nested: bool) -> Tensors:
        if rank != self._rank:
            return []
        tensors: Tensors = one_per_rank(kind, only(kind, lists) if nested else lists, self._size)
        check_dtypes(kind, tensor, *tensors)
        return tensors

    def _trade(
        self,
        kind: str,
        inputs: Tensors,
        to: Sequence[int],
        outputs: Tensors,
        origins: Sequence[int],
        opts: Any,
    ) -> Work:
        return self._start(kind, inputs, outputs, opts, operations.trade, self._size, to, origins)

    def _start(
        self,
        kind: str,
        inputs: Tensors,
        outputs: Tensors,
        opts: Any,
        exchange: Callable[..., None],
        *rest: object,
    ) -> Work:
        hosted = Hosted(kind, inputs, outputs)

        def job() -> None:
            try:
                exchange(self._jobs.run, hosted.sources, hosted.targets, *rest)
                hosted.finish()
            finally:
                hosted.release()

        return self._submit(kind, job, list(outputs), opts)

    def _submit(self, kind: str, job: Callable[[], object], outputs: Tensors, opts: Any) -> Work:
        work = Work(kind, outputs)
        timeout = opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None)
        limit = timeouts.limit_of_call(timeout)
        self._jobs.submit(job, work, blocking=not getattr(opts, "asyncOp", True), limit=limit)
        return work


def _check_pairs(kind: str, wholes: Tensors, count: int, parts: Tensors) -> None:
    if len(wholes) != len(parts):
        raise ValueError(f"{kind} needs lists of one length, not {len(wholes)} and {len(parts)}")
    for whole, part in zip(wholes, parts, strict=True):
        check_holds(kind, whole, count, part)


def _sparse_sum(run: operations.Run, tensor: Tensor, op: str) -> Callable[[], None]:
    """For DDP's `Embedding(sparse=True)`. Every member gathers all entries, and adds them in one order."""
    if op != "sum":
        raise unsupported("any reduction of sparse tensors but SUM")
    own = tensor.detach().coalesce().cpu()

    def job() -> None:
        indices, values = (
            as_tensor(np.concatenate(operations.gather_ragged(run, as_array(part.clone()))))
            for part in (own.indices().t(), own.values())
        )
        total = torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce().to(tensor.device))

    return job
