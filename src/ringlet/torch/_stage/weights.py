"""Where a model's initial tensors come from."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ringlet._errors import RingletError
from ringlet._extras import require
from ringlet._models.folder import Folder, naming
from ringlet._models.store import Store
from ringlet._models.tensors import Tensor, model_digest, stored_dtype
from ringlet._safetensors import DTYPES


class Weights(ABC):
    """A model's files. Only `fetch` and `read` may need the tensors themselves. Any thread may call it."""

    #: The type of the largest tensor in the files.
    dtype = torch.float32
    #: The safetensors file of an adapter to start from.
    adapter = b""

    def __init__(self, config: dict[str, Any], shapes: Mapping[str, tuple[int, ...]], digest: str) -> None:
        """`config` is what config.json holds. `digest` is the same on every machine with these weights."""
        self.config, self.shapes, self.digest = config, shapes, digest
        #: From a digest that older checkpoints record to today's.
        self.former: dict[str, str] = {}

    def fetch(self, names: Sequence[str]) -> None:  # noqa: B027
        """Make these tensors readable, if they are not on this machine yet."""

    @abstractmethod
    def read(self, name: str, *, mapped: bool = False) -> torch.Tensor:
        """On the CPU, in memory of its own unless it may be `mapped` from a file."""


class StoredWeights(Weights):
    def __init__(self, config: dict[str, Any], tensors: Sequence[Tensor], store: Store, digest: str) -> None:
        super().__init__(config, {tensor.name: tensor.shape for tensor in tensors}, digest)
        self.store, self.tensors = store, {tensor.name: tensor for tensor in tensors}
        self.dtype = getattr(torch, stored_dtype(tensors))

    def read(self, name: str, *, mapped: bool = False) -> torch.Tensor:
        tensor = self.tensors[name]
        try:
            data = torch.from_numpy(self.store.read(tensor, mapped=mapped))
        except OSError as error:
            raise RingletError(f"Cannot read the model's weights: {error}.") from None
        return data.view(getattr(torch, DTYPES[tensor.dtype])).reshape(tensor.shape)


@contextlib.contextmanager
def safetensors() -> Iterator[Any]:
    """Only programs that make a pipeline need that package. Its errors become `OSError`."""
    library, _ = require("safetensors", "torch"), require("safetensors.torch", "torch")
    try:
        yield library
    except library.SafetensorError as error:
        raise OSError(str(error)) from None


def listed_only(source: Folder) -> StoredWeights:
    """Enough to build and measure a model. None of them can be read."""
    return StoredWeights(source.settings, source.listed, Store((), {}, source.digests, None), "")


def of_language_model(name: str | os.PathLike[str], check: Callable[[Any], object]) -> StoredWeights:
    """From a folder, or else from the hub. `check` is given config.json before any weight is downloaded."""
    require("transformers", "finetune")
    from ringlet._models.origin import Origin

    with naming(name), (source := Origin(name)).hashing() as hashed:
        check(source.settings)
        return of_hashed(source, hashed())


def of_modules(path: str | os.PathLike[str]) -> StoredWeights:
    with naming(path), (source := Folder(Path(path))).hashing() as hashed:
        return of_hashed(source, hashed())


def of_hashed(source: Folder, tensors: list[Tensor]) -> StoredWeights:
    store = Store(tensors, {t.shard: source.folder / t.shard for t in tensors}, source.digests, None)
    weights = StoredWeights(source.settings, tensors, store, model_digest(tensors))
    weights.former = {source.former_digest(tensors): weights.digest}
    return weights
