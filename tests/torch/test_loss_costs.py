"""A user who takes a costly setting hears of it once."""

import pytest

from lab import needs_module
from ringlet._training.averaging import loss_costs

needs_module("torch")


@pytest.fixture
def said(caplog):
    loss_costs._warn_once.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records if "in loss" in record.getMessage()]


def test_few_values_are_warned_of_for_gradients_only(said):
    import torch

    import ringlet.torch

    model, few = torch.nn.Linear(2, 2), ringlet.Compression("topk")
    with ringlet.join(size=1) as group:
        ringlet.torch.Averager(model, group, compression=ringlet.Compression("int8"))
        ringlet.DiLoCo(model.weight, group, outer_momentum=0, compression=few)
        assert not said()
        for _ in range(2):
            ringlet.torch.Averager(model, group, compression=few)
    (warning,) = said()
    assert "46%" in warning and 'compression="auto"' in warning
