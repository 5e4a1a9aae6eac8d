"""The sum of sparse tensors, which DDP needs for `Embedding(sparse=True)`."""

from collections.abc import Callable

import numpy as np
import torch

from ringlet._arrays.torch_adapter import as_array, as_tensor
from ringlet.torch._backend import operations
from ringlet.torch._backend.arguments import unsupported


def sparse_sum(run: operations.Run, tensor: torch.Tensor, op: str) -> Callable[[], None]:
    """A job in which every member gathers all entries, and adds them up in the same order."""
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
