"""A causal language model of transformers, as a chain of units: embedding, layers and head."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ringlet._models.config import digest_of_settings
from ringlet._recipe import Recipe
from ringlet.torch._stage import devices
from ringlet.torch._stage.arithmetic import BFLOAT16, EXACT, fastest
from ringlet.torch._stage.compiler import Compiler
from ringlet.torch._stage.hf import architecture, attention, batches, head, lora
from ringlet.torch._stage.hf.adapters import Adapters
from ringlet.torch._stage.hf.cuts import Cuts, Layout
from ringlet.torch._stage.hf.stored_names import StoredNames
from ringlet.torch._stage.model import Model
from ringlet.torch._stage.units import MicroBatch, Pass, Slot, Unit, Write, move_buffers, slots_of
from ringlet.torch._stage.weights import Weights

# The tokens in a micro-batch of a model with dropout.
FIXED_CAPACITY = 512


class LanguageModel(Model):
    root: Any
    weights: Weights

    def __init__(
        self, config: Any, layout: Layout, weights: Weights, recipe: Recipe, device: torch.device
    ) -> None:
        lora_rank, stored, start = recipe.lora_rank, getattr(torch, recipe.dtype), weights.adapter
        way = EXACT if stored == torch.float32 else fastest(device)
        self._way = way if lora_rank or way == BFLOAT16 else EXACT
        # Adam's small steps would be lost in bfloat16, so weights that are trained stay in float32.
        super().__init__(device, autocast=not lora_rank and way == BFLOAT16)
        self.adapted, self.exact = bool(lora_rank), self._way == EXACT
        self.activations: torch.dtype
        self.activations, self.multiplied = way if lora_rank else EXACT
        self.converted = weights.dtype != (stored if lora_rank else torch.float32)
        self.root = model = architecture.build(config, self.activations, empty=True)
        self.head: Any = model.get_output_embeddings()
        self._linear_head = type(self.head) is nn.Linear
        model.requires_grad_(lora_rank is None)
        self.weights, self._names = weights, StoredNames(model, weights)
        self.identity = {
            "the model's weights": weights.digest,
            "config.json": digest_of_settings(weights.config),
            "lora_rank": str(lora_rank),
        }
        self.layout = layout
        self.tied = bool(layout.before & layout.after)
        # Stored buffers outside the layers. They are small, and `fetch` reads them on every machine.
        self._unread: dict[str, Slot] = {}
        self.units = self._divide(slots_of(model), layout)
        table = model.get_input_embeddings()  # Its adapter goes around this, as `_embed` renumbers the ids.
        table.forward = partial(self._embed, table, table.forward)
        self.adapters = Adapters(model, config, layout, self.units, recipe, start) if lora_rank else None
        self.identity |= self.adapters.identity if self.adapters else {}
        #: Whether examples come in pairs, of a chosen and a rejected one. There is no dropout then.
        self.paired = recipe.objective == "dpo"
        model.train(not self.paired)
        self.untrained = sorted(weights.shapes.keys() - self.trained.keys())
        self._tables: dict[nn.Module, Slot] = {}
        if lora_rank:
            self._keep_as_stored(stored)
        self.in_4_bits = self._keep_packed(recipe)
        self._known_ids = min(len(self.head.weight), model.get_input_embeddings().num_embeddings)
        tables = {module for slot in self.units[0].slots.values() for module, _ in slot.places}
        learned = any(isinstance(m, nn.Embedding) for m in tables - {model.get_input_embeddings()})
        #: The most tokens in a sequence, if positions come from a table.
        self.longest = getattr(config.get_text_config(), "max_position_embeddings", None) if learned else None
        move_buffers(model, device)
        if layout.packs:
            attention.install(model)
        if lora_rank and self._linear_head:
            self.head.forward = self._linear
        self._cuts = Cuts(model, layout, self.activations)
        self.random = not self.paired and (architecture.is_random(config) or recipe.lora_dropout > 0)
        self.joiner = batches.Joiner(layout.packs, architecture.fixed_positions(config))
        #: The fast paths, until `costs` has proved others.
        self.kernel: attention.Kernel = attention.in_turn
        self.fused, self.compiler = False, Compiler(device, self.exact)
        for unit in range(len(self.units)):
            self.unload(unit)

    @property
    def paths(self) -> str:
        """The fast paths that are taken, in words."""
        packed = "packed" if self.layout.packs else "padded by length"
        paths = str(self._way), packed, attention.in_words(self.kernel), "fused loss" * self.fused
        return ", ".join(filter(None, ["4-bit layers" * self.in_4_bits, *paths]))

    def prepare(self, batch: Any) -> MicroBatch:
        checked = batches.checked(batch, self._known_ids, self.longest)
        return replace(checked, count=len(batches.pairs_of(checked))) if self.paired else checked

    def prompt(self, tokens: Any) -> MicroBatch:
        return batches.checked({"input_ids": torch.as_tensor(tokens)[None]}, self._known_ids, self.longest)

    def pieces(self, given: list[MicroBatch]) -> list[MicroBatch]:
        """Dropout's masks follow the micro-batches, so with dropout those must not depend on the plan."""
        divide = batches.pairs_of if self.paired else batches.examples_of
        examples = [example for batch in given for example in divide(batch)]
        return self.joiner.join(examples, FIXED_CAPACITY) if self.random else examples

    def join(self, pieces: list[MicroBatch], capacity: int) -> list[MicroBatch]:
        return self.joiner.join(pieces, capacity)

    def continuation(self, tokens: list[int], before: MicroBatch | None) -> MicroBatch:
        """What gives the token after `tokens`, if `before` has given the last of them."""
        if not self.layout.packs:  # Its layers may keep more than keys and values.
            return self.prompt(tokens)
        positions = torch.arange(len(tokens) - 1 if before else 0, len(tokens))[None]
        ids, cache = torch.tensor(tokens)[positions], before.cache if before else {}
        return MicroBatch(ids, ids, 0, ids.numel(), torch.ones_like(ids), (ids.numel(),), positions, cache)

    def forward(self, units: range, hidden: Tensor, batch: MicroBatch, how: Pass) -> Tensor:
        self.compiler.begin_pass()
        return self.run(units, hidden, batch, how) if units else hidden

    def score(
        self, hidden: Tensor, batch: MicroBatch, how: Pass, scale: float | Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """For each labelled position: a row that depends on `hidden`, and its loss.

        Given a `scale`, also that loss's gradient for the row, times the scale. A trained head gets its own,
        and takes a scale for each row too.
        """
        if not batch.count:
            return hidden, hidden.new_zeros(0), None
        labelled = (batch.targets.flatten() != batches.IGNORED).nonzero().flatten()
        both = torch.stack([labelled, batch.targets.flatten()[labelled]])
        places, targets = devices.to_device(both, self.device)
        rows = hidden.flatten(0, 1).index_select(0, places)
        scorer = head.by_autograd(partial(self.logits, how=how))
        if self.layout.plain_head:
            rows = self.logits(rows, how, until_head=True)
            scorer = self._table().score if self.fused else head.by_autograd(self._linear)
        count, found = -(-len(rows) // head.rows_in_chunk(len(self.head.weight), self.device)), []
        scales: Any = scale.tensor_split(count) if isinstance(scale, Tensor) else [scale] * count
        for chunk in zip(rows.tensor_split(count), targets.tensor_split(count), scales, strict=True):
            how.check()
            found.append(scorer(*chunk))
        losses, gradients = zip(*found, strict=True)
        return rows, torch.cat(losses), None if scale is None else torch.cat(gradients)

    def logits(self, rows: Tensor, how: Pass, until_head: bool = False) -> Tensor:
        """Or else the head's own input. Each row goes through as a sequence of its own."""
        ids, last = torch.zeros((len(rows), 1), dtype=torch.long), len(self.units) - 1
        batch = MicroBatch(ids, ids, 0, len(ids), torch.ones_like(ids), (1,) * self.layout.packs)
        return self.run(range(last, last + 1), rows.unsqueeze(1), batch, how, until_head).squeeze(1)

    def run(
        self, units: range, hidden: Tensor, batch: MicroBatch, how: Pass, until_head: bool = False
    ) -> Tensor:
        """As `Cuts.run`."""

        def run_unit(block: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            unit = self.layout.unit_of(block)
            key = how.key if block in self.layout.starts else (*how.key, block)
            call = partial(self.compiler.run, self.units[unit].signature, forward)
            return self.run_unit(unit, how._replace(key=key), call, *args, **kwargs)

        given = {"input_ids": batch.inputs, "attention_mask": batch.mask, "position_ids": batch.positions}
        inputs = {name: devices.to_device(t, self.device) for name, t in given.items() if t is not None}
        pack = None
        if batch.lengths:
            past = 0 if batch.cache is None or batch.positions is None else int(batch.positions[0, 0])
            pack = attention.Pack.of(self.kernel, batch.lengths, self.device, cache=batch.cache, past=past)
        devices.seed(self.device, *how.key, units.start)
        with self.arithmetic(), attention.packed(pack):
            return self._cuts.run(units, hidden, inputs, run_unit, until_head)

    def fetch(self, names: Collection[str]) -> None:
        self.weights.fetch(self._names.stored([*names, *self._unread]))
        while self._unread:
            name, slot = self._unread.popitem()
            slot.fill(self._names.read(name).to(self.device, slot.meta.dtype))

    def initial(self, name: str, *, mapped: bool = False) -> Tensor:
        if self.adapters and name in self.adapters.slots:
            return self.adapters.initial(name)
        return self._names.read(name, mapped=mapped)

    def writing(self, write: Write) -> Write:
        """Other tools know the names in the model's files, and for an adapter those of its own class."""
        if not (adapters := self.adapters):
            return self._names.writing(write)
        return lambda name, tensor: write(adapters.slots[name][0] if name in adapters.slots else name, tensor)

    def unload(self, unit: int) -> None:
        super().unload(unit)
        if self.units[unit].role:  # What surrounds the layers still runs, on zeros that take no memory.
            for slot in self.units[unit].slots.values():
                zero = torch.zeros((), dtype=slot.working or slot.meta.dtype, device=self.device)
                slot.fill(zero.expand(slot.meta.shape)).requires_grad_(False)

    def _table(self) -> head.Table:
        source = slot.source if (slot := self._tables.get(self.head)) else None
        return head.Table(self.head.weight, self.head.bias, self.multiplied, source)

    def _embed(self, module: nn.Embedding, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """A streamed table's own code runs on the rows that are used."""
        if not ((slot := self._tables.get(module)) and slot.source):
            return forward(ids)
        (used, places), whole = torch.unique(ids, return_inverse=True), (module.weight, module.padding_idx)
        rows = head.rows_of(slot.source, used.cpu()).to(self.device, module.weight.dtype)
        module.weight, module.padding_idx = nn.Parameter(rows, requires_grad=False), None
        try:
            return forward(places)
        finally:
            module.weight, module.padding_idx = whole

    def _linear(self, rows: Tensor) -> Tensor:
        with self.arithmetic():
            logits = self._table().logits(flat := rows.flatten(0, -2))
            return lora.added(self.head, flat, logits).view(*rows.shape[:-1], -1)

    def _keep_as_stored(self, stored: torch.dtype) -> None:
        """The layers' frozen matrices, and the two tables. The other tensors are small."""
        tables = {self.head, self.root.get_input_embeddings()} if self._linear_head else set()
        for name, slot in self.slots.items():
            module, matrix = slot.places[0][0], isinstance(slot.meta, nn.Parameter) and slot.meta.ndim > 1
            if matrix and lora.PREFIX not in name and (module in tables or self.layout.block_of(name)):
                slot.streams = module not in tables or all(each in tables for each, _ in slot.places)
                if module in tables:
                    self._tables |= {each: slot for each, _ in slot.places}
                else:
                    slot.working = self.multiplied if lora.is_multiplied(module) else slot.meta.dtype
                slot.meta = nn.Parameter(slot.meta.to(stored), requires_grad=False)

    def _keep_packed(self, recipe: Recipe) -> bool:
        """In a dry run the files are not quantised yet."""
        names = self._names
        packings = names.packings or (names.packable(self.layout.layers) if recipe.quantize else {})
        for name, slot in (item for item in self.slots.items() if item[0] in packings):
            if not slot.working:
                raise ValueError(f"{name} is in 4 bits, which only the frozen layers under LoRA can be.")
            row = torch.empty(packings[name].nbytes, dtype=torch.uint8, device="meta")
            slot.meta, slot.decode = nn.Parameter(row, requires_grad=False), packings[name].decode
        return bool(packings)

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
