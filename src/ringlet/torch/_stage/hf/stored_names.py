"""From the tensors in a model's files to those of the model, by the rules of `from_pretrained`, and back.

Files may lack a prefix, use older names, or hold each expert of a layer as a tensor of its own.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringlet._extras import require
from ringlet._text import printable
from ringlet.torch._stage.hf.four_bits import STATE, Packing
from ringlet.torch._stage.weights import Weights


class StoredNames:
    """Reads a model's tensors by the model's names. Making one reads none."""

    def __init__(self, model: Any, weights: Weights) -> None:
        self._model, self._weights = model, weights
        loading = require("transformers.core_model_loading", "finetune")
        tensors = model.state_dict(keep_vars=True)
        rules = require("transformers.conversion_mapping", "finetune").get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._order = loading.dot_natural_key
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        # For each tensor of the model: the stored ones that make it, and the pattern that each matched.
        self._parts: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        for stored in sorted(weights.shapes, key=self._order):
            for tried in (renamings, converters), ([], []):
                name, pattern = loading.rename_source_key(stored, *tried, model.base_model_prefix, tensors)
                if name in tensors:
                    self._parts[name].append((stored, pattern))
                    break
        # A conversion that makes several tensors is listed under the first of them.
        self._made_with = {name: name for name in self._parts}
        self._shapes = {}
        #: Of those that the files hold in 4 bits.
        self.packings: dict[str, Packing] = {}
        for name, ((stored, pattern), *_) in self._parts.items():
            if kinds := [kind for kind in ("nf4", "fp4") if stored + STATE + kind in weights.shapes]:
                if pattern:
                    raise ValueError("The model's experts are in 4 bits. Give a copy of it in 16 bits.")
                nested = f"{stored}.nested_absmax" in weights.shapes
                self.packings[name] = self._packing(name, kinds[0], nested)
                self._shapes[name] = tensors[name].shape
                continue
            for made, tensor in self._convert(name, self._meta).items():
                self._made_with[made], self._shapes[made] = name, tensor.shape
        # Files hold a tied tensor under any one of its names.
        found = {id(tensors[name]): name for name in self._shapes if name in tensors}
        self._aliases = {name: found[id(tensor)] for name, tensor in tensors.items() if id(tensor) in found}

    def __contains__(self, name: str) -> bool:
        return name in self._aliases

    def check(self, name: str, shape: torch.Size) -> None:
        if name not in self:
            raise ValueError(f"The model's files lack {name}, which its config.json calls for.")
        if (stored := self._shapes[self._alias(name)]) != shape:
            raise ValueError(
                f"{name} is {printable(str(list(stored)))} in the model's files, and its config.json calls "
                f"for {list(shape)}."
            )

    def stored(self, names: Collection[str]) -> list[str]:
        """The stored tensors that these are made from."""
        parts = (self._parts[self._made_with[self._alias(name)]] for name in names if name in self)
        packed = (stored for name in names if name in self.packings for stored in self.packings[name].sizes)
        return list(dict.fromkeys([*(stored for each in parts for stored, _ in each), *packed]))

    def packable(self, layers: str) -> dict[str, Packing]:
        """What transformers would quantise, if the files have nothing in 4 bits: the layers' linear maps."""
        modules = () if self.packings else self._model.get_submodule(layers).named_modules(prefix=layers)
        names = (f"{name}.weight" for name, each in modules if type(each).__name__ in ("Linear", "Conv1D"))
        return {name: self._packing(name) for name in names if self._parts.get(name, [()])[0][1:] == (None,)}

    def read(self, name: str, *, mapped: bool = False) -> Tensor:
        """One in 4 bits comes as its `Packing` has it in memory."""
        name, read = self._alias(name), partial(self._weights.read, mapped=mapped)
        if name in self.packings:
            return self.packings[name].join(read)
        return self._convert(self._made_with[name], read)[name]

    def writing(self, write: Callable[[str, Tensor], object]) -> Callable[[str, Tensor], object]:
        """Takes the model's tensors, and gives `write` the stored ones that they would be read from."""
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        sizes = Counter(self._made_with.values())

        def revert(name: str, tensor: Tensor) -> None:
            for alias in (each for each in self._shapes if self._aliases.get(each) == self._aliases[name]):
                groups[first := self._made_with[alias]][alias] = tensor
                if len(groups[first]) == sizes[first]:
                    for stored, value in self._revert(first, groups.pop(first)).items():
                        write(stored, value.contiguous())

        return revert

    def _revert(self, first: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        parts = dict(self._parts[first])
        if (pattern := self._parts[first][0][1]) is None:
            return dict.fromkeys(parts, tensors[first])
        converter = self._converters[pattern].reverse_transform()
        for operation in converter.operations:
            if getattr(operation, "check_dims", False):  # It would leave one of the model's shape as it is.
                operation.check_dims = tensors[first].shape == self._weights.shapes[min(parts)]
        for name in sorted(tensors, key=self._order):
            key, pattern = converter.rename_source_key(name)
            converter.add_tensor(key, name, pattern, tensors[name])
        made = converter.convert(key, model=self._model, config=self._model.config)
        # Its names lack the renamings, but are in the same order as the stored ones.
        values = [made[name] for name in sorted(made, key=self._order)]
        return dict(zip(parts, (v[0] if isinstance(v, list) else v for v in values), strict=True))

    def _packing(self, name: str, kind: str = "nf4", nested: bool = True) -> Packing:
        module = self._model.get_submodule(name.rpartition(".")[0])
        stored, weight, transposed = self._parts[name][0][0], module.weight, type(module).__name__ == "Conv1D"
        return Packing(stored, (weight.T if transposed else weight).shape, transposed, kind, nested)

    def _alias(self, name: str) -> str:
        return name if name in self._shapes else self._aliases[name]

    def _meta(self, stored: str) -> Tensor:
        return torch.empty(self._weights.shapes[stored], device="meta")

    def _convert(self, name: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        stored, pattern = self._parts[name][0]
        if pattern is None:
            return {name: read(stored)}
        converter: Any = copy.deepcopy(self._converters[pattern])
        for stored, pattern in self._parts[name]:
            converter.add_tensor(name, stored, pattern, read(stored))
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
