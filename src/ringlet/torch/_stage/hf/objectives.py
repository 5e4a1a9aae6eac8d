"""What a language model's training can make smaller. Each is an `Objective`."""

from torch import Tensor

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
