"""A job: everything that a machine needs to take part, but for the weights. None of it is code."""

import hashlib
from dataclasses import dataclass
from typing import Self

import msgspec

from ringlet._finetune.data.examples import Examples
from ringlet._membership.view import Terms
from ringlet._models import files
from ringlet._models.hub import HubModel
from ringlet._models.tensors import Tensor, model_digest
from ringlet._recipe import Recipe
from ringlet._wire import Count, Packed

# Of a job's description and examples together, as a peer lists them.
MAX_BYTES = 4 << 30


class Description(Packed, frozen=True):
    recipe: Recipe
    # What the starter asks of the group, which the others then ask too.
    terms: Terms
    # As the starter names them. A job only shows and records them, and opens neither.
    model_name: str
    data_name: str
    hub: HubModel | None
    tensors: list[Tensor]
    # The tokens that end a sample answer.
    stop: list[Count]
    # The settings that the user chose.
    given: list[str]
    # Names the run in the starter's output folder, if it has one.
    run: str = ""
    # The model's own tensors, if `tensors` were quantised from them.
    original: list[Tensor] = []  # noqa: RUF012


@dataclass(frozen=True)
class Job:
    description: Description
    training: Examples
    validation: Examples
    files: dict[str, bytes]
    # The safetensors file of the adapter to start from.
    adapter: bytes = b""

    def to_parts(self) -> dict[str, bytes]:
        return {
            "description": msgspec.msgpack.encode(self.description),
            "training": self.training.to_bytes(),
            "validation": self.validation.to_bytes(),
            **({"adapter": self.adapter} if self.adapter else {}),
            **self.files,
        }

    @classmethod
    def from_parts(cls, parts: dict[str, bytes]) -> Self:
        """Raises `ValueError` for anything that a starter would not have sent."""
        rest = dict(parts)
        description = msgspec.msgpack.decode(rest.pop("description", b""), type=Description)
        training, validation = (
            Examples.from_bytes(rest.pop(name, b"")) for name in ("training", "validation")
        )
        adapter, recipe = rest.pop("adapter", b""), description.recipe
        safe, start = files.checked(rest), hashlib.sha256(adapter).hexdigest() if adapter else ""
        tensors = description.original or description.tensors
        digests = model_digest(tensors, safe[files.CONFIG]), examples_digest(training, validation)
        if (*digests, start) != (recipe.model, recipe.examples, recipe.adapter_digest) or not len(training):
            raise ValueError("its parts do not belong together")
        return cls(description, training, validation, safe, adapter)


def examples_digest(training: Examples, validation: Examples) -> str:
    return hashlib.sha256(training.digest() + validation.digest()).hexdigest()
