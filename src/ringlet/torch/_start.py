"""The common starting point of a fixed group."""

from collections.abc import Iterable

import torch

from ringlet._group.collectives import Collectives


def start_alike(group: Collectives, tensors: Iterable[torch.Tensor]) -> None:
    """Take rank 0's values, as DDP does. An elastic group gets them from `steps`, which admits newcomers."""
    if not group._engine.node.settings.elastic and (listed := list(tensors)):
        group.broadcast(listed)
