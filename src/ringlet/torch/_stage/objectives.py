"""What training can make smaller."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from ringlet.torch._stage.model import MicroBatch, Model, Pass

Loss = Callable[[Tensor, Tensor], Tensor]


class NextToken:
    """A language model's cross-entropy."""

    def losses(self, model: Model, hidden: Tensor, batch: MicroBatch, how: Pass) -> Iterator[Tensor]:
        for logits, targets in model.outputs(hidden, batch, how):
            yield functional.cross_entropy(logits, targets, reduction="sum")


@dataclass(frozen=True)
class MeanLoss:
    """The program's own function, which gives the mean over a micro-batch."""

    function: Loss

    def losses(self, model: Model, hidden: Tensor, batch: MicroBatch, how: Pass) -> Iterator[Tensor]:
        ((output, targets),) = model.outputs(hidden, batch, how)
        with model.arithmetic():
            loss = self.function(output, targets)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise ValueError("loss must return one number as a tensor: the mean over its micro-batch.")
        yield loss * batch.count
