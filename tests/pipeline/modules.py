"""Plain sequences of modules, their data, and a plain torch loop to compare with."""

import time

import torch
from torch import nn
from torch.nn import functional

from tests.pipeline.jobs import WEIGHT_DECAY, lr

TABLE_BYTES = 120_000_000


class Table(nn.Module):
    """Takes much memory and little time. A parameter can be streamed, and a buffer cannot."""

    # The calls that are to ask for more memory than there is.
    failures = 0

    def __init__(self, streams):
        super().__init__()
        table = torch.full((TABLE_BYTES // 32, 8), 0.1)
        self.table = nn.Parameter(table, requires_grad=False) if streams else nn.Buffer(table)
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        if Table.failures:
            Table.failures -= 1
            torch.empty(1 << 60, dtype=torch.uint8)
        return self.linear(x + self.table[-1]).tanh()


def tables(streams=False):
    torch.manual_seed(0)
    return nn.Sequential(*(Table(streams) for _ in range(3)))


class Slow(nn.Linear):
    """Takes much time and little memory."""

    seconds = 0.005

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x).tanh()


def slow():
    torch.manual_seed(0)
    return nn.Sequential(*(Slow(8, 8) for _ in range(8)))


def mixed():
    """With a frozen layer, work in place, running statistics, and a weight that both ends share."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 16).requires_grad_(False), nn.BatchNorm1d(16),
        nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 8),
    )  # fmt: skip
    model[-1].weight = model[0].weight
    return model


def batches(index):
    random = torch.Generator().manual_seed(index)
    inputs = [torch.randn(3 + number, 8, generator=random) for number in range(4)]
    return [(x, x.argmax(1)) for x in inputs]


VALIDATION = batches(10_000)


def mean_loss(model, micro_batches):
    total = sum(functional.cross_entropy(model(x), y, reduction="sum") for x, y in micro_batches)
    return total / sum(len(y) for _, y in micro_batches)


def plain_loop(model, steps):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, weight_decay=WEIGHT_DECAY), []
    for index in range(steps):
        optimizer.zero_grad()
        loss = mean_loss(model, batches(index))
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = lr(index)
        optimizer.step()
        losses.append(loss.item())
    return losses, mean_loss(model.eval(), VALIDATION).item()


def pipeline(group, model, **settings):
    from ringlet.torch import Pipeline

    settings = {"loss": functional.cross_entropy, "lr": lr, "weight_decay": WEIGHT_DECAY} | settings
    return Pipeline(group, model, settings.pop("batches", batches), VALIDATION, **settings)
