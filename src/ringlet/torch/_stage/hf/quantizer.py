"""Makes a model's layers 4-bit once, and keeps them where the tensors that peers send are kept."""

import contextlib
import hashlib
import time
from collections.abc import Callable

import msgspec
import torch

from ringlet._models.config import configure
from ringlet._models.store import Store, folder_of
from ringlet._models.tensors import Tensor, model_digest
from ringlet._network.security.home import write_private
from ringlet.torch._stage.hf import architecture
from ringlet.torch._stage.hf.stored_names import StoredNames
from ringlet.torch._stage.units import bytes_of
from ringlet.torch._stage.weights import StoredWeights

# No such file exists. A tensor has to name one.
SHARD = "ringlet-nf4.safetensors"
REPORT_EVERY = 30.0


def quantized(weights: StoredWeights, digest: str, say: Callable[[str], object]) -> StoredWeights:
    """`digest` names the folder. An interrupted call loses only the tensor in hand."""
    model = architecture.build(configure(weights.config), torch.float32, empty=True)
    packings = StoredNames(model, weights).packable(architecture.layers_of(model)).values()
    tensors, folder, digests, due = dict(weights.tensors), folder_of(digest), weights.store.digests, 0.0
    for number, packing in enumerate(packings):
        note, parts = folder / f"{hashlib.sha256(packing.name.encode()).hexdigest()[:16]}.nf4", []
        with contextlib.suppress(OSError, msgspec.DecodeError):
            parts = msgspec.msgpack.decode(note.read_bytes(), type=list[Tensor])
        store = Store(parts, {}, digests, folder)
        if not (parts and all(map(store.holds, parts))):
            if time.monotonic() >= due:
                due = time.monotonic() + REPORT_EVERY
                say(f"Quantising the layers, to keep in {folder}: {number / len(packings):.0%}...")
            parts = []
            for name, value in packing.quantize(weights.read(packing.name)).items():
                data, dtype = bytes_of(value), "U8" if value.dtype == torch.uint8 else "F32"
                parts.append(Tensor(name, dtype, tuple(value.shape), hashlib.sha256(data).digest(), SHARD, 0))
                store.append(parts[-1].entry, data)
            write_private(note, msgspec.msgpack.encode(parts), replace=True)
        tensors |= {part.name: part for part in parts}
    digests.save()
    listed = [tensors[name] for name in sorted(tensors)]
    store = Store(listed, weights.store.shards, digests, folder)
    return StoredWeights(weights.config, listed, store, model_digest(listed))
