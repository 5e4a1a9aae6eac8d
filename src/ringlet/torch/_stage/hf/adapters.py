"""A model's adapters together: which modules have one, what they start from, and what peft calls them."""

import hashlib
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from ringlet._models import files
from ringlet._recipe import Recipe, checked
from ringlet._text import printable
from ringlet.torch._stage.hf import architecture, lora
from ringlet.torch._stage.hf.cuts import Layout
from ringlet.torch._stage.units import Slot, Unit
from ringlet.torch._stage.weights import safetensors

#: In a checkpoint's identity, unless they are all linear maps of the layers, with those of routers.
TARGETS = "LoRA's targets"
# These change what the tensors mean. Other variants have tensors of their own, or change the base at first.
_VARIANTS = ("rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")


def read_adapter(path: str | os.PathLike[str], given: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """A peft adapter's safetensors file, and the settings that it decides. Raises `ValueError`."""
    try:
        folder = Path(path).expanduser()
        config = files.settings("adapter_config.json", (folder / "adapter_config.json").read_bytes())
        plain = config.get("init_lora_weights", True) in (True, False, "gaussian", "eva", "orthogonal")
        with safetensors() as library:
            tensors = library.torch.load(data := (folder / "adapter_model.safetensors").read_bytes())
        if config.get("peft_type") != "LORA" or any(map(config.get, _VARIANTS)) or not (plain and tensors):
            raise ValueError("it is not peft's plain LoRA, with one rank and alpha, on an unchanged base")
        rank, alpha = checked("lora_rank", config.get("r")), checked("lora_alpha", config.get("lora_alpha"))
        alpha *= rank**0.5 if config.get("use_rslora") else 1
        found = {"lora_rank": rank, "lora_alpha": alpha, "lora_targets": None}
        if any(given.get(name, own) != own for name, own in found.items()):
            raise ValueError(f"it has its own rank ({rank}), alpha ({alpha:g}) and targets: give no others")
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot start from the adapter in {path}: {str(error).rstrip('.')}.") from None
    return data, found | {"adapter_digest": hashlib.sha256(data).hexdigest()}


class Adapters:
    """Adds them to `root` and its `units`. `start` is the safetensors file of an earlier one, or empty.

    If the recipe names the targets, `start` holds only the factors of the one that they call `head`.
    """

    def __init__(
        self, root: Any, config: Any, layout: Layout, units: list[Unit], recipe: Recipe, start: bytes
    ) -> None:
        with safetensors() as library:
            self._start: dict[str, Tensor] = library.torch.load(start) if start else {}
        self._seed = recipe.seed
        rank, saved = recipe.lora_rank or 0, architecture.as_saved(root, config)
        layers, alpha = architecture.layers_of(saved), recipe.lora_alpha or lora.SCALE * rank
        named, targets = lora.candidates(saved, layers), self._choose(saved, layers, recipe)
        if recipe.lora_targets:
            head = lora.PREFIX + list(named)[-1]
            self._start = {name.replace("head", head, 1): each for name, each in self._start.items()}
        self.use = lora.Use(alpha / rank, recipe.lora_dropout)
        #: The `Use.copy` with which the model is the one that training began with.
        self.first = "_first" if start and recipe.objective == "dpo" else None
        self.config = lora.adapter_config(saved, targets, paths=layers != layout.layers)
        self.config |= {"r": rank, "lora_alpha": alpha, "lora_dropout": recipe.lora_dropout}
        self.identity = {"lora_alpha": f"{alpha:g}"} if alpha != lora.SCALE * rank else {}
        if targets != lora.targets_of(saved, layers, routers=True).keys():
            usual = targets == lora.targets_of(saved, layers, routers=False).keys()
            self.identity[TARGETS] = "no routers" if usual else ",".join(self.config["target_modules"])
        #: By each slot's name: its name in a result, and the slot.
        self.slots: dict[str, tuple[str, Slot]] = {}
        for (name, module), known in zip(lora.candidates(root, layout.layers).items(), named, strict=True):
            unit = -1 if module is root.get_output_embeddings() else layout.unit_of(layout.block_of(name))
            for copy in ("", *filter(None, [self.first])) if known in targets else ():
                for part, slot in lora.attach(module, rank, self.use, copy).items():
                    units[unit].slots[key := f"{lora.PREFIX}{name}.{part}{copy}"] = slot
                    self.slots[key] = f"{lora.PREFIX}{known}.{part}", slot
        # peft saves a target's embedding or head with the adapter, although that has not changed.
        theirs = {(name, each.shape) for name, each in self._start.items() if ".base_layer." not in name}
        ours = {(name, slot.meta.shape) for name, slot in self.slots.values()}
        if wrong := start and (theirs - ours if recipe.lora_targets else theirs ^ ours):
            raise ValueError(f"The adapter's {printable(min(wrong)[0])} is not plain LoRA for this model.")

    def initial(self, name: str) -> Tensor:
        known, slot = self.slots[name]
        given = self._start.get(known)
        return lora.initial(name, slot.meta.shape, self._seed) if given is None else given.clone()

    def _choose(self, model: Any, layers: str, recipe: Recipe) -> set[str]:
        embedding, *linear, head = every = list(lora.candidates(model, layers))
        if self._start and not recipe.lora_targets:
            return set(every) & {name.removeprefix(lora.PREFIX).split(".lora_")[0] for name in self._start}
        groups = {"all-linear": set(lora.targets_of(model, layers, recipe.lora_routers))}
        groups |= {"embedding": {embedding}, "head": {head}, "routers": set(linear) - groups["all-linear"]}
        chosen = set[str]()
        for word in map(str.strip, (recipe.lora_targets or "all-linear").split(",")):
            found = groups.get(word, {name for name in every if f".{name}".endswith(f".{word}")})
            if not found and not (word == "routers" and chosen):
                known = [*filter(groups.get, groups), *sorted({name.rpartition(".")[2] for name in every})]
                raise ValueError(f"The model has no '{printable(word)}' for LoRA. It has {', '.join(known)}.")
            chosen |= found
        return chosen
