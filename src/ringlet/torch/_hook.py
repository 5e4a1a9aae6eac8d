"""Compression as a comm hook of DistributedDataParallel."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from ringlet._collectives.compression import Compression
from ringlet._group.collectives import Collectives, dispatcher_of, prepare_all_reduce
from ringlet._training.arguments import check_group, twin
from ringlet._training.averaging.loss_costs import warn_of_gradients
from ringlet._training.averaging.matching import kinds, match
from ringlet.torch._backend.process_group import ProcessGroupRinglet
from ringlet.torch._backend.untraced import untraced
from ringlet.torch._backend.work import Work
from ringlet.torch._names import parameters_of


def compress(
    model: DistributedDataParallel, compression: Compression, *, group: Collectives | None = None
) -> None:
    """Make `model` send its gradients compressed. All members call it once, before the first backward.

    On the ringlet backend they travel over the model's own process group. On another, pass a `group` of the
    same processes. `compression` only names the method: each bucket keeps its own error feedback. The first
    two steps travel whole, while DDP settles its buckets. A lost member makes backward raise RuntimeError.
    """
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(
            f"model must be a DistributedDataParallel, not {type(model).__name__}. Without DDP, use "
            "ringlet.torch.Averager(model, group, compression=...)."
        )
    if twin(compression) is None:
        raise TypeError("compression must be a ringlet.Compression, not None.")
    processes: Any = model.process_group
    if group is None and not isinstance(processes, ProcessGroupRinglet):
        raise ValueError(
            f"This model runs on the {dist.get_backend(processes)} backend, which cannot carry ringlet's "
            "compression. Use init_process_group('ringlet'), or pass group=ringlet.join(...)."
        )
    if group is not None and check_group(group).size != processes.size():
        raise ValueError(f"group has {group.size} members, but the model runs on {processes.size()}.")
    # DDP has already matched the parameters by position, in its own opening broadcast.
    trained = {name: each for name, each in parameters_of(model.module).items() if each.requires_grad}
    table = {name: f"parameter {n}, {kind}," for n, (name, kind) in enumerate(kinds(trained).items())}
    advice = "DDP pairs parameters by position: build the model in the same order on every machine."
    if group is None:
        processes.enqueue("all_gather", lambda own: match(own, "compress", table, advice), []).wait()
    else:
        match(group, "compress", table, advice)
    warn_of_gradients(compression)
    model.register_comm_hook(Buckets(processes if group is None else group, compression), compressing_hook)


class Buckets:
    """The state of `compressing_hook`: each bucket's error feedback. For the thread that runs backward."""

    def __init__(self, carrier: Collectives | ProcessGroupRinglet, method: Compression) -> None:
        self._carrier, self._method = carrier, method
        self._known: dict[int, tuple[list[int], Compression | None]] = {}
        self._steps = 0

    def average(self, bucket: GradBucket) -> Work:
        carrier, outputs, compression = self._carrier, [bucket.buffer()], self._compression_of(bucket)
        self._steps += bucket.is_last()
        if outputs[0].is_sparse and isinstance(carrier, ProcessGroupRinglet):
            return carrier.allreduce(outputs[0].div_(carrier.size()))
        # These views of the bucket have the parameters' shapes, which PowerSGD needs.
        gradients = bucket.gradients()
        if isinstance(carrier, ProcessGroupRinglet):
            # Prepared on this thread, since a GPU's gradients are ready only on this thread's stream.
            operation, tree = prepare_all_reduce(gradients, "mean", None, compression)
            return carrier.enqueue(
                "all_reduce", lambda group: dispatcher_of(group).run(operation, tree), outputs
            )
        work = Work("all_reduce", outputs)
        future = carrier.all_reduce_async(gradients, "mean", compression=compression)
        if work.tied:
            future.exception()  # Waiting here makes the copy, and runs the callback, on this thread.
        future.add_done_callback(lambda done: work.complete(done.exception()))
        return work

    def _compression_of(self, bucket: GradBucket) -> Compression | None:
        """None for two steps: DDP may regroup its buckets until then, which would lose their feedback."""
        if self._steps < 2:
            return None
        parameters = list(map(id, bucket.parameters()))
        known = self._known.get(bucket.index())
        if known is None or known[0] != parameters:
            known = self._known[bucket.index()] = parameters, twin(self._method)
        return known[1]


@untraced
def compressing_hook(state: Buckets, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    future: torch.futures.Future[torch.Tensor]
    future = state.average(bucket).get_future().then(lambda done: done.wait()[0])
    return future
