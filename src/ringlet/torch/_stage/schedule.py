"""One stage's part in a pass of micro-batches through a pipeline: 1F1B, with a flush."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ringlet._pipeline.planning.plan import Assignment, in_flight
from ringlet.torch._stage import devices
from ringlet.torch._stage.channel import Channel
from ringlet.torch._stage.model import Model
from ringlet.torch._stage.units import MicroBatch, Pass

# Receives are posted this many micro-batches ahead.
EXPECTED = 3

# What the last stage does with a micro-batch's input to the last unit.
Finish = Callable[[Tensor, MicroBatch, Pass], None]
# Each micro-batch comes after the key that seeds its dropout.
Keyed = Sequence[tuple[tuple[int, ...], MicroBatch]]


class Schedule:
    """`batches` go through `stages`, of which this machine is `stages[place]`.

    If gradients are enabled, `finish` must leave one on its tensor.

    A tied model's embedding is on the last stage, which feeds the first. So the tensor that both ends use
    has one holder, and only activations travel, never that tensor or its gradient.
    """

    def __init__(
        self, model: Model, channel: Channel, stages: Sequence[Assignment], place: int, batches: Keyed
    ) -> None:
        self._model, self._channel, self._batches = model, channel, batches
        self._stage, self._later = stages[place], len(stages) - 1 - place
        self._previous, self._next = stages[place - 1].member, stages[(place + 1) % len(stages)].member
        self._lead = in_flight(len(stages) - 1, len(batches)) + 1
        # By micro-batch: the input that awaits a gradient, and the output that was sent on.
        self._inputs: dict[int, Tensor] = {}
        self._outputs: dict[int, Tensor] = {}
        #: Of the time spent computing, and not waiting.
        self.stopwatch = devices.Stopwatch(model.device)

    def run(self, finish: Finish) -> None:
        count = len(self._batches)
        if self._later:
            ahead = in_flight(self._later, count)
            for number in range(count + ahead):
                if number >= ahead:
                    self._backward(number - ahead)
                    self._return_gradient(number - ahead)
                if number < count:
                    self._send(number, self._forward(number))
            return
        lead = self._lead if self._stage.embeds else 0
        for number in range(-lead, count + lead):
            if self._stage.embeds and number + lead < count:
                self._embed(number + lead)
            if 0 <= number < count:
                self._finish(number, finish)
            if self._stage.embeds and number >= lead:
                self._backward(number - lead)

    def _embed(self, number: int) -> None:
        key, batch = self._batches[number]
        with self.stopwatch:
            output = self._model.forward(range(1), batch.inputs, batch, Pass(key))
        self._send(number, output)

    def _forward(self, number: int) -> Tensor:
        (key, batch), stage = self._batches[number], self._stage
        hidden = batch.inputs
        if stage.start:
            hidden, wants_gradient = self._receive(self._previous, "forward", number)
            if wants_gradient:
                self._inputs[number] = hidden.requires_grad_()
        units = range(stage.start, stage.stop - (not self._later))
        how = Pass(key, stage.start + stage.recompute, self._channel.check)
        with self.stopwatch:
            return self._model.forward(units, hidden, batch, how)

    def _send(self, number: int, output: Tensor) -> None:
        if output.requires_grad:
            self._outputs[number] = output
        with self.stopwatch:  # On MPS, it is here that the host waits for the device.
            self._channel.send(output, self._next, "forward", number)

    def _finish(self, number: int, finish: Finish) -> None:
        key, batch = self._batches[number]
        output = self._forward(number)
        with self.stopwatch:
            hidden = output.detach().requires_grad_(output.requires_grad)
            finish(hidden, batch, Pass(key, check=self._channel.check))
            if hidden.grad is not None:
                output.backward(hidden.grad)  # type: ignore[no-untyped-call]
        self._return_gradient(number)

    def _backward(self, number: int) -> None:
        if (output := self._outputs.pop(number, None)) is not None:
            gradient, _ = self._receive(self._next, "backward", number)
            with self.stopwatch:
                output.backward(gradient.to(output.dtype))  # type: ignore[no-untyped-call]

    def _return_gradient(self, number: int) -> None:
        if (hidden := self._inputs.pop(number, None)) is not None:
            gradient = torch.zeros_like(hidden) if hidden.grad is None else hidden.grad
            with self.stopwatch:
                self._channel.send(gradient, self._previous, "backward", number)

    def _receive(self, sender: str, direction: str, number: int) -> tuple[Tensor, bool]:
        for later in range(number, min(number + EXPECTED, len(self._batches))):
            self._channel.expect(sender, direction, later)
        tensor, wants_gradient = self._channel.receive(sender, direction, number)
        tensor = devices.to_device(tensor, self._model.device)
        return tensor.to(self._model.activations or tensor.dtype), wants_gradient
