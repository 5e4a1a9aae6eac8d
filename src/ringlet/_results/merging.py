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
    """Sums are made in float32, and rounded once to `dtype`."""
    sources, settings = {t.name: t for t in result.weights.listed}, json.loads(result.files[files.CONFIG])
    changed: dict[str, object] = {"dtype": dtype}
    tables, rewritten = dict[str, Change | None](), set[str]()
    if adapter and adapter.names.packings:
        raise ValueError("The base is stored in 4 bits. Name the model that it was made from with --base.")
    if adapter:
        embedding, head = (adapter.names.stored([name])[0] for name in (adapter.embedding, adapter.head))
        if adapter.unties:
            changed["tie_word_embeddings"] = False
        if adapter.unties and head == embedding:
            head = "language_model." * embedding.startswith("language_model.") + adapter.head
            sources[head] = sources[embedding]
        tables = {embedding: adapter.changes.get(adapter.embedding), head: adapter.changes.get(adapter.head)}
        rewritten = set(adapter.names.stored(adapter.changes)) - tables.keys()

    # What a checkpoint keeps in a wider type than its weights, such as a router's bias, stays so.
    usual = max(sources.values(), key=lambda tensor: tensor.nbytes).dtype
    code = next(code for code, name in DTYPES.items() if name == dtype)
    kinds = {name: (code if t.dtype == usual else t.dtype, t.shape) for name, t in sources.items()}
    with (folder / output.MODEL).open("wb") as file:
        writer = TensorWriter(file, kinds)
        if adapter:
            write = adapter.names.writing(writer.write)
            # One stored tensor may make several of the model's, and all of those go into it again.
            for name in adapter.model.state_dict():
                if rewritten.intersection(adapter.names.stored([name])):
                    write(name, _sum(adapter.names.read(name), adapter.changes.get(name)))
        for name in sorted(sources.keys() - rewritten):
            for part, start in _parts(result.weights, sources[name], tables.get(name)):
                writer.write(name, part, start)

    for level in settings, settings.get("text_config") or {}:
        level.pop("torch_dtype", None)
        level.update(changed)
    for name, data in (result.files | {files.CONFIG: files.to_json(settings)}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def _parts(source: Folder, tensor: Tensor, change: Change | None) -> Iterator[tuple[torch.Tensor, int]]:
    dtype = getattr(torch, DTYPES[tensor.dtype])
    width = tensor.shape[1] if change else 1
    rows, step, size = tensor.nbytes // dtype.itemsize // width, _PART // width, width * dtype.itemsize
    for first in range(0, rows, step):
        data = source.read(tensor.shard, min(step, rows - first) * size, tensor.offset + first * size)
        part = torch.frombuffer(bytearray(data), dtype=dtype).view(-1, width)
        yield _sum(part, change and change._replace(left=change.left[first : first + step])), first * width


def _sum(weight: torch.Tensor, change: Change | None) -> torch.Tensor:
    return weight.float().addmm(change.left, change.right, alpha=change.scale) if change else weight
