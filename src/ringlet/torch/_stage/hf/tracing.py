"""Where a model can be cut, from the autograd graph of one run."""

import dataclasses
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ringlet.torch._stage.hf import architecture
from ringlet.torch._stage.hf.cuts import Layout


class Trace:
    """Watches the layers of a model, all of whose parameters require gradients, in its next run."""

    def __init__(self, model: Any) -> None:
        self._layers = architecture.layers_of(model)
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        # For each layer: the nodes that made its input and its output, and how many things it returned.
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._lengths: list[int] = []
        for layer in model.get_submodule(self._layers):
            layer.register_forward_pre_hook(self._enter, with_kwargs=True)
            layer.register_forward_hook(self._leave)

    def layout(self, loss: Tensor) -> Layout:
        """A layer that uses more than its input, such as an earlier one's keys, joins that one's unit."""
        blocks = tuple(range(len(self._outputs) + 3))
        layout = Layout(self._layers, tuple(self._lengths), frozenset(), frozenset(), blocks)
        before, starts = self._parameters(_graph(self._inputs[0], ())), set(blocks)
        for number, output in enumerate(self._outputs):
            nodes = _graph(output, set(self._inputs))
            names, others = self._parameters(nodes), nodes - {self._inputs[number]}
            # What makes the first layer's input may also make something for each layer.
            sources = [n and n + 1 for n, node in enumerate(self._inputs[:number]) if node in others]
            starts -= set(range(min([number + 1, *sources, *map(layout.block_of, names)]) + 1, number + 2))
            before |= names
        after = self._parameters(_graph(loss.grad_fn, {self._outputs[-1]}))
        before, after = ({name for name in each if not layout.block_of(name)} for each in (before, after))
        return dataclasses.replace(
            layout, before=frozenset(before), after=frozenset(after), starts=tuple(sorted(starts))
        )

    def _enter(self, layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        self._inputs.append((args[0] if args else kwargs["hidden_states"]).grad_fn)

    def _leave(self, layer: Any, args: object, output: Any) -> None:
        self._lengths.append(0 if isinstance(output, Tensor) else len(output))
        self._outputs.append((output[0] if self._lengths[-1] else output).grad_fn)

    def _parameters(self, nodes: set[Any]) -> set[str]:
        leaves = (id(getattr(node, "variable", None)) for node in nodes)
        return {self._names[leaf] for leaf in leaves if leaf in self._names}


def _graph(last: Any, ends: Collection[Any]) -> set[Any]:
    """The nodes that lead to `last`, as far back as any of `ends`."""
    seen, waiting = set(), [last]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [] if node in ends else [earlier for earlier, _ in node.next_functions]
    return seen
