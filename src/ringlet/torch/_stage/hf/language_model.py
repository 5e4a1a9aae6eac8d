"""A causal language model of transformers, as a chain of units: embedding, layers and head."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ringlet._models.config import digest_of_settings
from ringlet._pipeline.planning.estimate import Cost
from ringlet._recipe import Recipe
from ringlet.torch._stage import devices, profile
from ringlet.torch._stage.hf import architecture, lora
from ringlet.torch._stage.hf.cuts import Cuts, Layout
from ringlet.torch._stage.hf.stored_names import StoredNames
from ringlet.torch._stage.model import MicroBatch, Model, Objective, Pass, Slot, Unit, move_buffers, slots_of
from ringlet.torch._stage.weights import Weights

IGNORED = -100
# The logits of a micro-batch can outweigh the layers, so they are made for this many bytes at a time.
CHUNK_BYTES = 32 << 20
# With fewer positions in a chunk, reading the head's weights would take longer than using them.
LEAST_CHUNK = 64
# Layers are timed on this many tokens at most, and the head on this much of its vocabulary.
TIMED_TOKENS = 256
TIMED_VOCABULARY = 4096


class LanguageModel(Model):
    def __init__(
        self, config: Any, layout: Layout, weights: Weights, recipe: Recipe, device: torch.device
    ) -> None:
        lora_rank, dtype = recipe.lora_rank, getattr(torch, recipe.dtype)
        # Adam's small steps would be lost in bfloat16, so weights that are trained stay in float32.
        super().__init__(device, autocast=lora_rank is None and dtype != torch.float32)
        self._dtype = dtype if lora_rank else torch.float32
        self.root = model = architecture.build(config, self._dtype, empty=True)
        model.requires_grad_(lora_rank is None)
        self._weights, self._names, self._seed = weights, StoredNames(model, weights), recipe.seed
        self.identity = {
            "the model's weights": weights.digest,
            "config.json": digest_of_settings(weights.config),
            "lora_rank": str(lora_rank),
        }
        self.former = weights.former
        self._layout = layout
        self.tied = bool(layout.before & layout.after)
        # Stored buffers outside the layers. They are small, and `fetch` reads them on every machine.
        self._unread: dict[str, Slot] = {}
        self.units = self._divide(slots_of(model), layout)
        self.adapter_config: dict[str, Any] | None = None
        self._adapters: dict[str, Slot] = {}
        if lora_rank:
            self._add_adapters(config, layout, lora_rank, recipe.lora_routers)
        self.untrained = sorted(weights.shapes.keys() - self.trained.keys())
        self._vocabulary, self._width = model.get_output_embeddings().weight.shape
        self._chunk = max(CHUNK_BYTES // (4 * self._vocabulary), LEAST_CHUNK)
        self._known_ids = min(self._vocabulary, model.get_input_embeddings().num_embeddings)
        tables = {module for slot in self.units[0].slots.values() for module, _ in slot.places}
        learned = any(isinstance(m, nn.Embedding) for m in tables - {model.get_input_embeddings()})
        #: The most tokens in a sequence, if positions come from a table.
        self.longest = getattr(config.get_text_config(), "max_position_embeddings", None) if learned else None
        move_buffers(model, device)
        self._cuts = Cuts(model, layout)
        for unit in range(len(self.units)):
            self.unload(unit)

    def prepare(self, batch: Any) -> MicroBatch:
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise TypeError(f"A micro-batch must be a mapping with input_ids, not a {type(batch).__name__}.")
        if unknown := sorted(set(batch) - {"input_ids", "labels", "attention_mask"}):
            raise ValueError(f"A micro-batch has input_ids, labels and attention_mask, and no {unknown[0]}.")
        given = {name: torch.as_tensor(value).cpu() for name, value in batch.items() if value is not None}
        ids = given["input_ids"]
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise ValueError(
                f"input_ids must be integers of shape [examples, tokens], not {list(ids.shape)}."
            )
        if wrong := [name for name, value in given.items() if value.shape != ids.shape]:
            raise ValueError(f"{wrong[0]} must have the shape of input_ids, {list(ids.shape)}.")
        if self.longest and ids.shape[1] > self.longest:
            raise ValueError(f"This model takes {self.longest} tokens at most, and was given {ids.shape[1]}.")
        ids, mask = ids.long(), given.get("attention_mask", torch.ones_like(ids)).long()
        labels = given.get("labels", ids.masked_fill(mask == 0, IGNORED)).long()
        for name, values in ("input_ids", ids), ("labels", labels[labels != IGNORED]):
            if len(outside := values[(values < 0) | (values >= self._known_ids)]):
                raise ValueError(
                    f"{name} has the token {int(outside[0])}, and the model's tokens run from 0 to "
                    f"{self._known_ids - 1}. Is the tokenizer this model's own?"
                )
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        return MicroBatch(ids, targets, int((targets != IGNORED).sum()), int(mask.sum()), mask)

    def forward(self, units: range, hidden: Tensor, batch: MicroBatch, how: Pass) -> Tensor:
        if not units:
            return hidden
        assert batch.mask is not None
        return self._run(units, hidden, batch.inputs.to(self.device), batch.mask.to(self.device), how)

    def outputs(self, hidden: Tensor, batch: MicroBatch, how: Pass) -> Iterator[tuple[Tensor, Tensor]]:
        targets = batch.targets.flatten().to(self.device)
        labelled = (targets != IGNORED).nonzero().flatten()
        for chunk in labelled.tensor_split(-(-batch.count // self._chunk)) if batch.count else ():
            how.check()
            yield self.logits(hidden.flatten(0, 1)[chunk], how), targets[chunk]

    def logits(self, hidden: Tensor, how: Pass) -> Tensor:
        """For a row of positions. Each goes through the head as a sequence of its own."""
        ids = torch.zeros((len(hidden), 1), dtype=torch.long, device=self.device)
        head = range(len(self.units) - 1, len(self.units))
        return self._run(head, hidden.unsqueeze(1), ids, torch.ones_like(ids), how).squeeze(1).float()

    def fetch(self, names: Collection[str]) -> None:
        self._weights.fetch(self._names.stored([*names, *self._unread]))
        while self._unread:
            name, slot = self._unread.popitem()
            slot.fill(self._names.read(name).to(self.device, slot.meta.dtype))

    def initial(self, name: str) -> Tensor:
        if adapter := self._adapters.get(name):
            return lora.initial(name, adapter.meta.shape, self._seed)
        return self._names.read(name)

    def writing(self, write: Callable[[str, Tensor], object]) -> Callable[[str, Tensor], object]:
        """Other tools know the names in the model's files, and for an adapter those of its own class."""
        if not self._adapters:
            return self._names.writing(write)
        return lambda name, tensor: write(name.replace(*self._renaming, 1), tensor)

    def unload(self, unit: int) -> None:
        super().unload(unit)
        if self.units[unit].role:  # What surrounds the layers still runs, on zeros that take no memory.
            for slot in self.units[unit].slots.values():
                zero = torch.zeros((), dtype=slot.meta.dtype, device=self.device)
                slot.fill(zero.expand(slot.meta.shape)).requires_grad_(False)

    def measure(self, example: MicroBatch, room: int, objective: Objective) -> list[Cost]:
        examples, length = example.inputs.shape
        ids = example.inputs[:1, :TIMED_TOKENS].to(self.device)
        with torch.no_grad():  # The layers' input may be of another width than the embedding's.
            shape = self._run(range(1, 1), ids, ids, None, Pass())
        output = shape.nbytes * examples * length // ids.shape[1]
        costs: dict[object, Cost] = {}
        for number, unit in enumerate(self.units):
            if unit.layers and unit.signature not in costs:
                fits = unit.nbytes + unit.trained_bytes <= room
                costs[unit.signature] = self._measure_layer(number, shape, example) if fits else Cost()
        chain = [costs.get(unit.signature, Cost()) for unit in self.units[:-1]]
        chain.append(self._measure_head(example))
        converted = self._weights.dtype != self._dtype
        return [
            profile.complete(cost, output, [(s.meta, s.trained) for s in slots.values()], converted)
            for cost, slots in zip(chain, map(self._used_by, self.units), strict=True)
        ]

    def _used_by(self, unit: Unit) -> dict[str, Slot]:
        return unit.slots | self.units[-1].slots if self.tied and unit is self.units[0] else unit.slots

    def _measure_layer(self, unit: int, shape: Tensor, example: MicroBatch) -> Cost:
        def forward(length: int) -> Tensor:
            ids = torch.zeros((1, length), dtype=torch.long, device=self.device)
            hidden = torch.randn_like(shape[:, :length]).requires_grad_()
            return self._run(range(unit, unit + 1), hidden, ids, torch.ones_like(ids), Pass())

        (examples, length), timed = example.inputs.shape, shape.shape[1]
        with self.random_weights(unit) as weights:
            seconds, forward_seconds = profile.timed(lambda: forward(timed), self.device)
            kept = profile.kept_at(length, timed, forward, weights)
        factor = examples * length / timed
        return Cost(factor * seconds, factor * forward_seconds, examples * kept)

    def _measure_head(self, example: MicroBatch) -> Cost:
        """On a slice of the vocabulary, as the whole head may be more than this machine can hold."""
        rows, words = min(example.inputs.numel(), self._chunk), min(self._vocabulary, TIMED_VOCABULARY)
        hidden = torch.randn((rows, self._width), dtype=self._dtype, device=self.device, requires_grad=True)
        weight = torch.randn((words, self._width), dtype=self._dtype, device=self.device) / self._width
        weight.requires_grad_(not self._adapters)
        targets = torch.zeros(rows, dtype=torch.long, device=self.device)

        def forward() -> Tensor:
            with self.arithmetic():
                return functional.cross_entropy(functional.linear(hidden, weight).float(), targets)

        seconds, _ = profile.timed(forward, self.device)
        # The logits, their logarithms, and the gradient of either.
        scratch = 3 * 4 * rows * self._vocabulary
        return Cost(seconds * example.count / rows * self._vocabulary / words, scratch=scratch)

    def _run(self, units: range, hidden: Tensor, ids: Tensor, mask: Tensor | None, how: Pass) -> Tensor:
        def run_unit(block: int, *args: Any, **kwargs: Any) -> Any:
            key = how.key if block in self._layout.starts else (*how.key, block)
            return self.run_unit(self._layout.unit_of(block), how._replace(key=key), *args, **kwargs)

        devices.seed(self.device, *how.key, units.start)
        with self.arithmetic():
            return self._cuts.run(units, hidden, ids, mask, run_unit)

    def _divide(self, slots: dict[str, Slot], layout: Layout) -> list[Unit]:
        spans = itertools.pairwise(layout.starts[:-1])
        units = [*(Unit(layers=range(max(start - 1, 0), stop - 1)) for start, stop in spans), Unit()]
        embedding, head = units[0], units[-1]
        embedding.role, head.role = "embedding", "head"
        for name, slot in slots.items():
            is_buffer = not isinstance(slot.meta, nn.Parameter)
            if is_buffer and name not in self._names:
                continue  # It keeps the value that the model gave it.
            if name.startswith(f"{layout.layers}."):
                unit = units[layout.unit_of(layout.block_of(name))]
            elif name in layout.after or name in layout.before:
                unit = head if name in layout.after else embedding
            elif is_buffer:
                self._unread[name] = slot
                continue
            else:
                continue  # Text does not reach it, as with a vision tower.
            self._names.check(name, slot.meta.shape)
            unit.slots[name] = slot
        return units

    def _add_adapters(self, config: Any, layout: Layout, rank: int, routers: bool) -> None:
        if not (targets := lora.targets_of(self.root, layout.layers, routers)):
            raise ValueError("The model's layers have no linear maps for LoRA. Train all weights instead.")
        if targets != lora.targets_of(self.root, layout.layers, routers=True):
            self.identity["LoRA's targets"] = "no routers"
        saved = architecture.as_saved(self.root, config)
        self._renaming = f".{layout.layers}.", f".{(layers := architecture.layers_of(saved))}."
        named = lora.targets_of(saved, layers, routers)
        self.adapter_config = lora.adapter_config(saved, named, rank, paths=layers != layout.layers)
        for name, module in targets.items():
            slots = lora.attach(name, module, rank)
            self.units[layout.unit_of(layout.block_of(name))].slots |= slots
            self._adapters |= slots
