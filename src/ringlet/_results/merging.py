"""Writes a result as a model folder, under the checkpoint's own names. The model need not fit in memory."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch

from ringlet._finetune import output
from ringlet._finetune.result import TensorWriter
from ringlet._models import files
from ringlet._models.folder import Folder
from ringlet._models.tensors import Tensor
from ringlet._results.adapter import Adapter, Change
from ringlet._results.result import Result
from ringlet._safetensors import DTYPES

# An embedding can outweigh many layers, so it goes by in parts of about this many numbers.
_PART = 1 << 22


def write_merged(result: Result, adapter: Adapter | None, folder: Path, dtype: str) -> None:
    """Sums are made in float32, and rounded once to `dtype`. Weights in 4 bits are decoded."""
    packings = adapter.names.packings if adapter else {}
    scales = tuple(f"{packing.name}." for packing in packings.values())
    sources = {tensor.name: tensor for tensor in result.weights.listed if not tensor.name.startswith(scales)}
    tables, rewritten, settings = dict[str, Change | None](), set[str](), dict[str, object](dtype=dtype)
    if adapter:
        embedding, head = (adapter.names.stored([name])[0] for name in (adapter.embedding, adapter.head))
        if adapter.unties:
            settings["tie_word_embeddings"] = False
        if adapter.unties and head == embedding:
            head = "language_model." * embedding.startswith("language_model.") + adapter.head
            sources[head] = sources[embedding]
        tables = {embedding: adapter.changes.get(adapter.embedding), head: adapter.changes.get(adapter.head)}
        rewritten = {*adapter.names.stored(adapter.changes)} - {*tables} | {*adapter.names.stored(packings)}

    # What a checkpoint keeps in a wider type than its weights, such as a router's bias, stays so.
    usual = max(sources.values(), key=lambda tensor: tensor.nbytes * (tensor.dtype != "U8")).dtype
    code = next(code for code, name in DTYPES.items() if name == dtype)
    kinds = {name: (code if t.dtype == usual else t.dtype, t.shape) for name, t in sources.items()}
    kinds |= {each.name: (code, adapter.shapes[name]) for name, each in packings.items() if adapter}
    chance = torch.Generator().manual_seed(0) if code == "BF16" else None
    with (folder / output.MODEL).open("wb") as file:
        writer = TensorWriter(file, kinds)
        if adapter:
            write = adapter.names.writing(writer.write)
            # One stored tensor may make several of the model's, and all of those go into it again.
            for name in (each for each in adapter.shapes if rewritten & {*adapter.names.stored([each])}):
                weight = adapter.names.read(name)
                weight = packings[name].decode(weight, torch.float32) if name in packings else weight
                write(name, _sum(weight, adapter.changes.get(name), chance))
        for name in sorted(sources.keys() - rewritten):
            for part, change, start in _parts(result.weights, sources[name], tables.get(name)):
                writer.write(name, _sum(part, change, chance), start)

    config = json.loads(result.files[files.CONFIG])
    for level in config, config.get("text_config") or {}:
        for key in "torch_dtype", "quantization_config":
            level.pop(key, None)
        level.update(settings)
    for name, data in (result.files | {files.CONFIG: files.to_json(config)}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def _parts(
    source: Folder, tensor: Tensor, change: Change | None
) -> Iterator[tuple[torch.Tensor, Change | None, int]]:
    dtype, width = getattr(torch, DTYPES[tensor.dtype]), tensor.shape[1] if change else 1
    rows, step, size = tensor.nbytes // dtype.itemsize // width, _PART // width, width * dtype.itemsize
    for first in range(0, rows, step):
        data = source.read(tensor.shard, min(step, rows - first) * size, tensor.offset + first * size)
        part = torch.frombuffer(bytearray(data), dtype=dtype).view(-1, width)
        yield part, change and change._replace(left=change.left[first : first + step]), first * width


def _sum(weight: torch.Tensor, change: Change | None, chance: torch.Generator | None) -> torch.Tensor:
    """With `chance`, it is rounded to bfloat16 at random. The nearest value is often the old weight."""
    if change:
        weight = weight.float().addmm(change.left, change.right, alpha=change.scale)
    if change and chance:
        bits = weight.view(torch.int32)
        bits.add_(torch.empty_like(bits).random_(1 << 16, generator=chance)).bitwise_and_(-1 << 16)
    return weight
