"""What a language model's units cost on this machine for each token, and which fast paths hold here."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringlet._pipeline.planning import packing
from ringlet._pipeline.planning.estimate import Cost, Tokens
from ringlet.torch._stage import profile, trial
from ringlet.torch._stage.hf import attention, head
from ringlet.torch._stage.hf.batches import examples_of
from ringlet.torch._stage.hf.language_model import FIXED_CAPACITY, LanguageModel
from ringlet.torch._stage.units import MicroBatch, Pass

# A layer is timed on this many tokens, and on a few to find what does not depend on their number.
TIMED_TOKENS = {"cpu": 256, "cuda": 2048, "mps": 1024}
FEW_TOKENS = 16
# The head is timed on this much of its vocabulary, as the whole may be more than this machine can hold.
TIMED_VOCABULARY = 4096


def measure(
    model: LanguageModel, step: list[MicroBatch], largest: list[MicroBatch], room: int
) -> tuple[list[Cost], Tokens]:
    """On random weights. A unit that needs more than `room` bytes is not run."""
    examples = [example for batch in step for example in examples_of(batch)]
    large = [example.inputs for batch in (*step, *largest) for example in examples_of(batch)]
    longest = max(ids.shape[1] for ids in large)
    tokens = sum(example.tokens for example in examples)
    # That of the example that a token is usually in.
    length = min(max(sum(example.tokens**2 for example in examples) // tokens, FEW_TOKENS), longest)
    if model.layout.packs:
        config = model.root.config.get_text_config()
        model.kernel = attention.fastest(config, length, model.activations, model.device)
    output = _hidden(model, _zeros(model, 1, 1))[0, 0].nbytes
    found: dict[object, Cost] = {}
    for number, unit in enumerate(model.units):
        if unit.layers and unit.signature not in found and unit.nbytes + unit.trained_bytes <= room:
            found[unit.signature] = _layers(model, number, length, longest)
    labelled = sum(example.count for example in examples) / tokens
    chain = [*(found.get(unit.signature, Cost()) for unit in model.units[:-1]), _head(model, labelled)]
    slots = [unit.slots for unit in model.units]
    slots[0] = slots[0] | slots[-1] if model.tied else slots[0]
    costs = [
        profile.complete(cost, output, each.values(), model.converted)
        for cost, each in zip(chain, slots, strict=True)
    ]
    capacities = (FIXED_CAPACITY,) if model.random else packing.capacities(tokens)
    most = max(ids.numel() for ids in large) * (together := 1 + model.paired)
    return costs, Tokens(tokens, len(examples) // together, most, capacities)


def compiling(model: LanguageModel, units: Sequence[int], batch: MicroBatch, seconds: float) -> Iterator[str]:
    """Compile these loaded units if their `seconds` of work ahead are enough to gain. Yields the news."""
    layers = [number for number in units if not model.units[number].role and not model.random]
    for kind, number in {model.units[number].signature: number for number in layers}.items():
        share = sum(model.units[each].signature == kind for each in layers) / len(layers)
        if model.compiler.pays(kind, share * seconds):
            yield "Compiling the layers, as this run is long enough to gain by it..."
            hidden = _hidden(model, batch)
            trained = [slot.value for slot in model.units[number].slots.values() if slot.trained]
            forward = partial(model.forward, range(number, number + 1), hidden, batch, Pass())
            yield model.compiler.prove(kind, trial.with_gradients(forward, [hidden, *trained]))


def _layers(model: LanguageModel, unit: int, length: int, longest: int) -> Cost:
    def forward(count: int, length: int) -> Callable[[], Tensor]:
        batch = _zeros(model, count, length)
        hidden = _hidden(model, batch) if unit else batch.inputs
        return partial(model.forward, range(unit, unit + 1), hidden, batch, Pass())

    timed = TIMED_TOKENS[model.device.type]
    length, few = min(length, timed), min(FEW_TOKENS, longest)
    count, shorter = timed // length, min(longest, timed)
    with model.random_weights(unit) as weights:
        seconds, forward_seconds = profile.timed(forward(count, length), model.device, profile.TIMING_SECONDS)
        least, _ = profile.timed(forward(1, few), model.device, profile.TIMING_SECONDS / 8)
        with model.frozen.brought(unit, again=False) as working:
            kept = profile.kept_at(longest, shorter, lambda length: forward(1, length)(), weights + working)
    tokens = count * length
    overhead = min(max((least * tokens - seconds * few) / (tokens - few), 0.0), 0.9 * seconds)
    each = (seconds - overhead) / tokens
    scratch = sum(tensor.nbytes for tensor in working)
    return Cost(each, each * forward_seconds / seconds, kept // longest, 0, scratch, overhead)


def _head(model: LanguageModel, labelled: float) -> Cost:
    vocabulary, width = model.head.weight.shape
    count, words = head.rows_in_chunk(vocabulary, model.device), min(vocabulary, TIMED_VOCABULARY)
    rows = torch.randn((min(count, 1024), width), dtype=model.activations, device=model.device)
    weight = torch.randn((words, width), dtype=model.head.weight.dtype, device=model.device) / width**0.5
    table = head.Table(weight.requires_grad_(not model.adapted), None, model.multiplied)
    targets = torch.randint(words, (len(rows),), device=model.device)

    def path(score: head.Scorer) -> Any:
        with model.arithmetic():
            return score(rows, targets, 1.0)

    plain, fused = partial(path, head.by_autograd(table.logits)), partial(path, table.score)
    if model.adapted and model.layout.plain_head and not model.units[-1].changing:
        # It takes a quarter of the memory, so it need not be faster on so small a vocabulary.
        model.fused = trial.gain("the fused loss", plain, fused, model.device, exact=model.exact) > 0.8
    taken = fused if model.fused else plain
    seconds, _ = profile.timed(lambda: taken()[0], model.device, profile.TIMING_SECONDS / 4)
    # The logits, and in float32 their logarithms and the gradient of either.
    scratch = count * vocabulary * (2 * rows.itemsize + 1 if model.fused else 12 + rows.itemsize)
    scratch += 6 * min(head.SLICE, vocabulary * width) * model.adapted
    each = labelled * seconds / len(rows) * vocabulary / words
    return Cost(each, kept=4 * width * 4, scratch=scratch, readings=2 * labelled / count)


def _zeros(model: LanguageModel, count: int, length: int) -> MicroBatch:
    ids = torch.zeros((1, length), dtype=torch.long)
    return model.joiner.join([MicroBatch(ids, ids, length, length)] * count, count * length)[0]


def _hidden(model: LanguageModel, batch: MicroBatch) -> Tensor:
    """A random input for the layers, which may be of another width than the embedding."""
    with torch.no_grad():
        shape = model.run(range(1, 1), batch.inputs, batch, Pass())
    return torch.randn_like(shape).requires_grad_()
