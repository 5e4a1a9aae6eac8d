"""Running a range of a transformers model's units through the model's own `forward`.

The model makes its masks and rotary tables as usual, and its layers keep their numbers. Layers before the
range pass their input on, the received activation takes that input's place, and an exception ends the call
after the range. Block 0 is all that comes before the layers, each layer is a block, and the last block is all
that follows them. A unit is one block, or several that share more than their output.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

RunUnit = Callable[..., Any]


@dataclass(frozen=True)
class Layout:
    """What one run of a small model shows of its architecture."""

    layers: str
    #: For each layer, the length of the tuple that it returns, or 0 for a bare tensor.
    outputs: tuple[int, ...]
    #: The parameters that are used before the layers, and after them. A tied one is in both.
    before: frozenset[str]
    after: frozenset[str]
    #: The first block of each unit, and then the number of blocks.
    starts: tuple[int, ...]
    #: Whether the logits are one linear map's output as it is.
    plain_head: bool = False
    #: Whether examples can be packed end to end, without one seeing another.
    packs: bool = False

    def block_of(self, name: str) -> int:
        """Of a module or a tensor. What is outside the layers counts as before them."""
        inside = name.startswith(f"{self.layers}.")
        return 1 + int(name.removeprefix(f"{self.layers}.").partition(".")[0]) if inside else 0

    def unit_of(self, block: int) -> int:
        return bisect.bisect(self.starts, block) - 1


class _Done(BaseException):
    """Not an `Exception`, which the model's own code might catch."""


@dataclass
class _Call:
    blocks: range
    hidden: Tensor
    run_unit: RunUnit
    until_head: bool
    layers_seen: int = 0
    output: Tensor | None = None


class Cuts:
    """Takes over the `forward` of the model's layers, token embedding and head."""

    def __init__(self, model: Any, layout: Layout, dtype: torch.dtype) -> None:
        """`dtype` is that of the activations."""
        self._model, self._layout, self._dtype = model, layout, dtype
        self._call: _Call
        for number, layer in enumerate(model.get_submodule(layout.layers)):
            layer.forward = partial(self._layer, number + 1, layer.forward)
        embedding = model.get_input_embeddings()
        embedding.forward = partial(self._embed, embedding, embedding.forward)
        head = model.get_output_embeddings()
        head.forward = partial(self._head, head.forward)

    def run(
        self, units: range, hidden: Tensor, inputs: dict[str, Tensor], run_unit: RunUnit, until_head: bool
    ) -> Tensor:
        """The output of the last of `units`, which for the head is the logits, or else its own input.

        `range(1, 1)` runs nothing, and gives a tensor of the shape that the layers take.
        """
        starts = self._layout.starts
        blocks = range(starts[units.start], starts[units.stop]) if units else range(1, 1)
        call = self._call = _Call(blocks, hidden, run_unit, until_head)
        try:
            call.output = self._model(**inputs, use_cache=False).logits
        except _Done:
            pass
        finally:
            del self._call
        if call.layers_seen != min(max(blocks.stop - 1, 1), len(self._layout.outputs)):
            raise ValueError("The model skips or repeats layers.")
        assert call.output is not None
        return call.output

    def _embed(self, module: nn.Embedding, forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
        if 0 in self._call.blocks:
            return forward(ids).to(self._dtype)
        return torch.zeros((*ids.shape, module.embedding_dim), dtype=self._dtype, device=ids.device)

    def _head(self, forward: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        if self._call.until_head:
            self._call.output = rows
            raise _Done
        return forward(rows)

    def _layer(self, block: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call, length = self._call, self._layout.outputs[block - 1]
        call.layers_seen += 1
        hidden, rest = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), ())
        if call.blocks.stop == 1:
            call.output = hidden
            raise _Done
        if block < call.blocks.start:
            hidden = call.hidden if block + 1 == call.blocks.start else hidden
            return (hidden, *[None] * (length - 1)) if length else hidden
        if block == call.blocks.start == 1:
            hidden = call.hidden
        output = call.run_unit(block, forward, hidden, *rest, **kwargs)
        if block + 1 == call.blocks.stop:
            call.output = output[0] if length else output
            raise _Done
        return output
