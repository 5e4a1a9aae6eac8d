"""What a language model's training can make smaller. Each is an `Objective`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ringlet.torch._stage.hf.batches import IGNORED
from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.units import MicroBatch, Pass


def next_token(
    model: LanguageModel, hidden: Tensor, batch: MicroBatch, how: Pass, scale: float | None
) -> Tensor:
    """A language model's cross-entropy."""
    rows, losses, gradient = model.score(hidden, batch, how, scale)
    if gradient is not None:
        rows.backward(gradient)  # type: ignore[no-untyped-call]
    return losses.sum()


@dataclass(frozen=True)
class Preference:
    """DPO's loss for each pair. Its reference is the model that training began with."""

    beta: float

    @torch.no_grad()
    def run_reference(self, model: Any, run: Callable[[Any], None]) -> None:
        """`run` passes the micro-batches through the stages. This comes before their own pass."""

        def note(hidden: Tensor, batch: MicroBatch, how: Pass) -> None:
            batch.reference = _sides(batch).to(model.device) @ model.score(hidden, batch, how, None)[1]

        model.adapters.use.copy = model.adapters.first
        try:
            run(note)
        finally:
            model.adapters.use.copy = ""

    def __call__(
        self, model: LanguageModel, hidden: Tensor, batch: MicroBatch, how: Pass, scale: float | None
    ) -> Tensor:
        # A trained head needs each token's weight before it gets its gradient, so it runs twice.
        sides, twice = _sides(batch).to(model.device), bool(model.units[-1].changing)
        rows, losses, gradient = model.score(hidden, batch, how, None if twice else scale)
        logits = self.beta * (batch.reference - sides @ losses)
        if scale is not None:
            weights = self.beta * torch.sigmoid(-logits) @ sides
            if gradient is None:
                rows, _, gradient = model.score(hidden, batch, how, scale * weights)
            else:
                gradient *= weights[:, None]
            rows.backward(gradient)  # type: ignore[no-untyped-call]
        return -functional.logsigmoid(logits).sum()


def _sides(batch: MicroBatch) -> Tensor:
    """For each pair and labelled token: 1 if that is in the chosen answer, -1 in the rejected, and else 0."""
    examples = torch.split(batch.targets.flatten(), list(batch.lengths) or batch.targets.shape[1])
    counts = torch.stack([(targets != IGNORED).sum() for targets in examples[: 2 * batch.count]])
    return torch.kron(torch.eye(batch.count), torch.tensor([1.0, -1.0])).repeat_interleave(counts, 1)
