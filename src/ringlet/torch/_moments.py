"""Makes one state of the states that the members' optimisers have reached apart."""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from ringlet._api import Group, copy_from_first, peers_of
from ringlet._training.averaging.opening_broadcast import batches


def average_moments(group: Group, optimizer: Any, trained: Mapping[str, torch.Tensor]) -> None:
    """Average the moments that all members have. What has no mean, such as a count of steps, is rank 0's."""
    own = {
        f"{name}.{key}": moment
        for name, parameter in trained.items()
        for key, moment in _moments(optimizer.state.get(parameter, {})).items()
    }
    lists = peers_of(group).all_gather(msgspec.json.encode(list(own))).values()
    common = set(own).intersection(*map(msgspec.json.decode, lists))
    for batch in batches({name: own[name] for name in sorted(common)}):
        group.all_reduce(batch, "mean")
    copy_from_first(group, {"weights": trained, "optimizer": optimizer})


def _moments(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """None if the state has more than floats and counts: 8-bit codes mean nothing under another's scale."""
    rest = {k: v for k, v in state.items() if k != "step" and not isinstance(v, int | float | None)}
    plain = (type(v) is torch.Tensor and v.is_floating_point() and not v.is_sparse for v in rest.values())
    return rest if all(plain) else {}
