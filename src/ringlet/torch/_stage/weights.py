"""Where a model's initial tensors come from."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from ringlet._extras import require
from ringlet._text import printable
from ringlet.torch._stage.tensor_files import open_tensors

# A folder's digest covers this many values from the start of each tensor.
SAMPLED_VALUES = 256


@runtime_checkable
class Weights(Protocol):
    """A model's files. Only `fetch` and `read` may need the tensors themselves."""

    @property
    def config(self) -> dict[str, Any]:
        """What config.json holds."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Every tensor, by its name in the files."""

    @property
    def digest(self) -> str:
        """The same on every machine that has these weights."""

    def fetch(self, names: Sequence[str]) -> None:
        """Make these tensors readable. May be called on a worker thread, and again for the same names."""

    def read(self, name: str) -> torch.Tensor:
        """On the CPU, in memory of its own."""


class Folder:
    """The safetensors files of a model's folder, or one such file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path)
        self.config = _json(path / "config.json") if (path / "config.json").is_file() else {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        samples: dict[str, bytes] = {}
        for file in _files_of(path):
            try:
                with open_tensors(file) as tensors:
                    places = tensors.keys()
                    self.shapes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in places}
                    self._files |= dict.fromkeys(places, file)
                samples |= _samples(file)
            except OSError as error:
                raise ValueError(f"Cannot read {file}: {error}. Download or copy it again.") from None
        self.digest = hashlib.sha256(repr(sorted(samples.items())).encode()).hexdigest()[:16]

    def fetch(self, names: Sequence[str]) -> None:
        """They are on this disk already."""

    def read(self, name: str) -> torch.Tensor:
        with open_tensors(self._files[name]) as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        return tensor


def locate(model: str | os.PathLike[str]) -> Folder:
    """A folder on this machine, or else a model of the Hugging Face hub, of which no code is fetched."""
    if Path(model).exists() or not isinstance(model, str):
        return Folder(model)
    hub = require("huggingface_hub", "finetune")
    try:
        patterns = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
        folder = hub.snapshot_download(model, allow_patterns=patterns)
    except (OSError, ValueError) as error:
        cause = printable(str(error).strip().partition("\n")[0])
        raise ValueError(
            f"{printable(model)} is no folder here, and not on the hub either: {cause}"
        ) from None
    return Folder(folder)


def _files_of(path: Path) -> list[Path]:
    index, single = path / "model.safetensors.index.json", path / "model.safetensors"
    if path.is_file():
        return [path]
    if single.is_file():
        return [single]
    if index.is_file():
        return [path / Path(name).name for name in sorted(set(_json(index).get("weight_map", {}).values()))]
    if not path.is_dir():
        raise ValueError(f"{path} does not exist.")
    raise ValueError(
        f"{path} has no model.safetensors. Pickled weights are not loaded, as they can run code: "
        "convert them with save_pretrained."
    )


def _json(file: Path) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(file.read_bytes()), dict):
            return value
        raise ValueError("it holds no JSON object")
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {file}: {error}.") from None


def _samples(file: Path) -> dict[str, bytes]:
    """Enough of each tensor to tell two trainings of one architecture apart, without reading gigabytes."""
    with file.open("rb", buffering=0) as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        samples = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            samples[name] = os.pread(
                stream.fileno(), min(end - start, 4 * SAMPLED_VALUES), 8 + length + start
            )
        return samples
