"""safetensors files. Only programs that make a pipeline need that package. Its errors become `OSError`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ringlet._extras import require


@contextlib.contextmanager
def open_tensors(file: Path) -> Iterator[Any]:
    """Without a memory map, whose pages would count as this process's memory."""
    with _library() as safetensors, safetensors.safe_open(file, "pt", backend="pread") as tensors:
        yield tensors


def load_tensors(data: bytes) -> dict[str, Tensor]:
    with _library():
        return dict(require("safetensors.torch", "torch").load(data))


def save_tensors(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with _library():
        require("safetensors.torch", "torch").save_file(tensors, file, metadata)


@contextlib.contextmanager
def _library() -> Iterator[Any]:
    safetensors = require("safetensors", "torch")
    try:
        yield safetensors
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
