"""A job: everything that a machine needs to take part, but for the weights. None of it is code."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from ringlet._finetune.data.examples import Examples
from ringlet._finetune.request import MAX_BATCH, Dtype, Method, Split
from ringlet._membership.view import Terms
from ringlet._models import files
from ringlet._models.hub import HubModel
from ringlet._models.tensors import Tensor, model_digest
from ringlet._wire import Count, Packed

# Of a job's description and examples together, as a peer lists them.
MAX_BYTES = 4 << 30

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Positive = Annotated[int, Meta(ge=1, le=1 << 40)]


class Recipe(Struct, frozen=True):
    """What decides the result of each step. It is a map, as output folders keep it."""

    model: Digest
    examples: Digest
    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH)]
    lr: Annotated[float, Meta(gt=0)]
    seed: Count
    max_length: Positive
    # None trains all weights.
    lora_rank: Positive | None
    dtype: Dtype

    def differences(self, other: "Recipe") -> list[str]:
        """Phrases on how `other`, which is "there", differs from this one."""
        found = ["the model"] if other.model != self.model else []
        if (other.lora_rank is None) != (self.lora_rank is None):
            found.append(f"--full (given {'there' if other.lora_rank is None else 'here'} only)")
        for name in "batch_size", "lr", "seed", "max_length", "lora_rank", "dtype":
            theirs, ours = getattr(other, name), getattr(self, name)
            if theirs != ours and None not in (theirs, ours):
                found.append(f"--{name.replace('_', '-')} ({theirs} there, {ours} here)")
        # The same file gives other examples under another model, seed or length.
        alike = (other.model, other.seed, other.max_length) == (self.model, self.seed, self.max_length)
        return [*found, "the data"] if alike and other.examples != self.examples else found


class Description(Packed, frozen=True):
    recipe: Recipe
    steps: Positive
    split: Split
    # What the starter asks of the group, which the others then ask too.
    terms: Terms
    # As the starter names them. They are shown and recorded, and never opened.
    model_name: str
    data_name: str
    hub: HubModel | None
    tensors: list[Tensor]
    # The tokens that end a sample answer.
    stop: list[Count]
    compression: Method | None = None

    def differences(self, other: "Description") -> list[str]:
        pairs = {
            "the number of steps": (other.steps, self.steps),
            "--split": (other.split, self.split),
            "--compression": (other.compression or "none", self.compression or "none"),
        }
        more = [
            f"{name} ({theirs} there, {ours} here)"
            for name, (theirs, ours) in pairs.items()
            if theirs != ours
        ]
        return self.recipe.differences(other.recipe) + more


@dataclass(frozen=True)
class Job:
    description: Description
    training: Examples
    validation: Examples
    files: dict[str, bytes]

    def to_parts(self) -> dict[str, bytes]:
        return {
            "description": msgspec.msgpack.encode(self.description),
            "training": self.training.to_bytes(),
            "validation": self.validation.to_bytes(),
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
        safe = files.checked(rest)
        digests = model_digest(description.tensors, safe[files.CONFIG]), examples_digest(training, validation)
        if digests != (description.recipe.model, description.recipe.examples) or not len(training):
            raise ValueError("its parts do not belong together")
        return cls(description, training, validation, safe)


def examples_digest(training: Examples, validation: Examples) -> str:
    return hashlib.sha256(training.digest() + validation.digest()).hexdigest()
