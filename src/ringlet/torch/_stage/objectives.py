"""What training can make smaller. Each is an `Objective`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.sequence import ModuleSequence
from ringlet.torch._stage.units import MicroBatch, Pass

Loss = Callable[[Tensor, Tensor], Tensor]


def next_token(
    model: LanguageModel, hidden: Tensor, batch: MicroBatch, how: Pass, scale: float | None
) -> Tensor:
    """A language model's cross-entropy."""
    rows, losses, gradient = model.score(hidden, batch, how, scale)
    if gradient is not None:
        rows.backward(gradient)  # type: ignore[no-untyped-call]
    return losses.sum()


@dataclass(frozen=True)
class MeanLoss:
    """The program's own function, which gives the mean over a micro-batch."""

    function: Loss

    def __call__(
        self, model: ModuleSequence, hidden: Tensor, batch: MicroBatch, how: Pass, scale: float | None
    ) -> Tensor:
        output = model.output(hidden, how)
        with model.arithmetic():
            loss = self.function(output, batch.targets.to(model.device))
        if not isinstance(loss, Tensor) or loss.ndim:
            raise ValueError("loss must return one number as a tensor: the mean over its micro-batch.")
        if scale is not None and loss.requires_grad:
            (loss * (batch.count * scale)).backward()  # type: ignore[no-untyped-call]
        return loss.detach().float() * batch.count
