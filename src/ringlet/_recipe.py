"""A run's settings, the same on every machine. A field here is an option, travels, and is kept in run.json.

Nothing that is slow to import belongs here, as `--help` reads it.
"""

import math
import numbers
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, Literal, Self, get_args, get_type_hints

import msgspec
from msgspec import Meta, inspect

from ringlet._text import printable

LORA_LR, FULL_LR, DPO_LR, WARMUP = 4e-4, 2e-5, 1e-5, 0.05
MAX_LENGTH = 1024

Split = Literal["auto", "data", "pipeline"]
Method = Literal["auto", "bf16", "int8"]
Decay = Literal["constant", "linear", "cosine"]
Dtype = Literal["float32", "bfloat16", "float16"]
Digest = Annotated[str, Meta(pattern=r"^([0-9a-f]{64})?\Z")]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
Steps = Annotated[int, Meta(ge=1, le=10**9)]
Amount = Annotated[float, Meta(ge=0)]


class Role(Enum):
    #: With another value it would be another run.
    IDENTITY = auto()
    #: It may change on a resume.
    ADJUSTABLE = auto()
    #: It only goes into another setting, such as the digest of the examples, and is compared through that.
    INPUT = auto()


@dataclass(frozen=True)
class Option:
    role: Role
    #: For `ringlet finetune`, which has no flag for a setting without it.
    help: str = ""
    metavar: str | None = None


class Recipe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A default here is also what a stored run had, if it is older than the field. So it never changes."""

    model: Annotated[Digest, Option(Role.IDENTITY)] = ""
    revision: Annotated[
        str | None, Option(Role.INPUT, "A branch, tag or commit of a model on the hub. [main]", "NAME")
    ] = None
    examples: Annotated[Digest, Option(Role.IDENTITY)] = ""
    columns: Annotated[
        str | None,
        Option(Role.INPUT, "Such as prompt=sentence,completion=record,ignore=id.", "ROLE=NAME,..."),
    ] = None
    validation: Annotated[str | None, Option(Role.INPUT, "Examples to hold out. [5% of DATA]", "DATA")] = None
    validate_every: Annotated[Steps | None, Option(Role.ADJUSTABLE, "Steps. [a tenth of all]", "N")] = None
    subset: Annotated[str | None, Option(Role.INPUT, "Of a data set that has several.", "NAME")] = None
    data_split: Annotated[str | None, Option(Role.INPUT, "The split to train on. [train]", "NAME")] = None
    max_examples: Annotated[
        Annotated[int, Meta(ge=1, le=10**6)] | None, Option(Role.INPUT, "Read only the first rows.", "N")
    ] = None
    steps: Annotated[Steps, Option(Role.ADJUSTABLE, "Steps to make, in place of --epochs.", "N")] = 1
    epochs: Annotated[Positive, Option(Role.INPUT, "Passes over the data. [3]", "N")] = 3.0
    batch_size: Annotated[
        int, Meta(ge=1, le=65_536), Option(Role.IDENTITY, "Examples in a step, over all machines. [16]", "N")
    ] = 16
    lr: Annotated[
        Positive, Option(Role.ADJUSTABLE, f"Rate. [{LORA_LR:g}; full {FULL_LR:g}; dpo {DPO_LR:g}]", "RATE")
    ] = 2e-4
    schedule: Annotated[Decay, Option(Role.ADJUSTABLE, "How the rate falls. [linear]")] = "constant"
    warmup: Annotated[Amount, Option(Role.ADJUSTABLE, f"Steps, or a share of them. [{WARMUP}]", "N")] = 0.0
    weight_decay: Annotated[Amount, Option(Role.ADJUSTABLE, "AdamW's. [0]", "X")] = 0.0
    max_grad_norm: Annotated[Amount | None, Option(Role.ADJUSTABLE)] = 1.0
    seed: Annotated[int, Meta(ge=0), Option(Role.IDENTITY, "For the order and the adapter. [0]", "N")] = 0
    max_length: Annotated[
        int, Meta(ge=2, le=1 << 24), Option(Role.IDENTITY, f"Tokens in an example. [{MAX_LENGTH}]", "N")
    ] = MAX_LENGTH
    #: None trains all weights.
    lora_rank: Annotated[Annotated[int, Meta(ge=1, le=4096)] | None, Option(Role.IDENTITY, "[16]", "N")] = 16
    #: Whether a linear map within a router of experts gets an adapter. A new run's do not.
    lora_routers: Annotated[bool, Option(Role.INPUT)] = True
    lora_alpha: Annotated[Positive | None, Option(Role.IDENTITY, "[twice the rank]", "N")] = None
    lora_dropout: Annotated[float, Meta(ge=0, lt=1), Option(Role.ADJUSTABLE, "[0]", "P")] = 0.0
    lora_targets: Annotated[str | None, Option(Role.IDENTITY, "As q_proj,head. [all-linear]", "NAMES")] = None
    adapter: Annotated[str | None, Option(Role.INPUT, "Start from this peft adapter.", "DIR")] = None
    adapter_digest: Annotated[Digest, Option(Role.IDENTITY)] = ""
    objective: Annotated[Literal["sft", "dpo"], Option(Role.IDENTITY, "dpo tunes preferences. [sft]")] = "sft"
    beta: Annotated[Positive, Option(Role.IDENTITY, "How close dpo stays to its start. [0.1]", "X")] = 0.1
    split: Annotated[Split, Option(Role.ADJUSTABLE, "How machines share the work. [auto]")] = "auto"
    dtype: Annotated[Dtype, Option(Role.IDENTITY, "Of frozen weights. float32 is exact. [as stored]")] = (
        "float32"
    )
    quantize: Annotated[Literal["nf4"] | None, Option(Role.IDENTITY, "Hold frozen layers in 4 bits.")] = None
    compression: Annotated[Method | None, Option(Role.ADJUSTABLE, "Send less on a slow link. [none]")] = None

    @classmethod
    def of(cls, **keywords: object) -> Self:
        """From a program's arguments. Raises `TypeError` or `ValueError`."""
        return cls(**{name: checked(name, value) for name, value in keywords.items()})

    def check(self) -> None:
        """Raises `ValueError` for a setting that the others would leave without effect."""
        dpo, of_lora = self.objective == "dpo", self.lora_alpha or self.lora_dropout or self.lora_targets
        if self.lora_rank is None and (dpo or of_lora):
            raise ValueError("DPO, and LoRA's alpha, dropout and targets, need an adapter: give it a rank.")
        if self.lora_dropout if dpo else self.beta != Recipe().beta:
            raise ValueError("DPO trains without dropout." if dpo else "Only the objective dpo has a beta.")

    def lr_share(self, index: int) -> float:
        """At the step with this index. Neither the first step's nor the last one's is 0."""
        rising = math.ceil(self.warmup * self.steps if self.warmup < 1 else self.warmup)
        if index < rising:
            return (index + 1) / (rising + 1)
        done = (index - rising) / max(self.steps - rising, 1)
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return shares[self.schedule]

    def facts(self, roles: Collection[Role] = (Role.IDENTITY, Role.ADJUSTABLE)) -> dict[str, str]:
        """By default, what must be equal on all members."""
        return {name: str(getattr(self, name)) for name, option in OPTIONS.items() if option.role in roles}

    def differences(self, other: "Recipe", *roles: Role) -> list[str]:
        """Phrases for the command's user, on how `other`, which is "there", differs from this one."""
        theirs, ours = other.facts(roles), self.facts(roles)
        # The same file gives other examples under another model, seed, length or objective.
        alike = all(theirs.get(key) == ours.get(key) for key in ("model", "seed", "max_length", "objective"))
        phrases = {"model": "the model", "examples": "the data" * alike, "adapter_digest": "--adapter"}
        if (other.lora_rank is None) != (self.lora_rank is None):
            phrases["lora_rank"] = f"--full (given {'there' if other.lora_rank is None else 'here'} only)"
        found = (
            phrases.get(name, f"{flag(name)} ({theirs[name]} there, {ours[name]} here)")
            for name in ours
            if theirs[name] != ours[name]
        )
        return list(filter(None, found))


@dataclass(frozen=True)
class Request:
    """What the user of `ringlet finetune` asks for."""

    model: str
    data: str
    #: The fields of `Recipe` that the user gave. The others are a stored run's, or else the defaults.
    given: dict[str, Any] = field(default_factory=dict)
    dry_run: bool = False


@dataclass(frozen=True)
class Resources:
    """What each machine decides for itself."""

    device: str | None = None
    memory: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None


_TYPES = get_type_hints(Recipe, include_extras=True)
OPTIONS: Mapping[str, Option] = {name: get_args(kind)[-1] for name, kind in _TYPES.items()}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def kind_of(name: str) -> inspect.Type:
    """What a setting takes, apart from None."""
    kind = inspect.type_info(_TYPES[name])
    return kind.types[0] if isinstance(kind, inspect.UnionType) else kind


def checked(name: str, value: object, label: str | None = None) -> Any:
    """`label` is what the user calls the setting, if not `name`."""
    if is_number := isinstance(value, numbers.Real) and not isinstance(value, bool):
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    try:
        if value != math.inf:
            return msgspec.convert(value, _TYPES[name])
    except msgspec.ValidationError:
        pass
    kind = kind_of(name)
    numeric = isinstance(kind, inspect.IntType | inspect.FloatType)
    fault = TypeError if numeric and not is_number else ValueError
    raise fault(f"{label or name} must be {_in_words(kind)}, not {printable(repr(value))}.")


def differences(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str:
    """For a program's author, on two sets of facts."""
    return ", ".join(
        printable(f"{name} ({theirs.get(name)} there, {ours.get(name)} here)")
        for name in sorted(theirs.keys() | ours.keys())
        if theirs.get(name) != ours.get(name)
    )


def _in_words(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.LiteralType):
        return " or ".join(map(repr, kind.values))
    if not isinstance(kind, inspect.IntType | inspect.FloatType):
        return "text"
    bounds = {"above": kind.gt, "at least": kind.ge, "below": kind.lt, "at most": kind.le}
    limits = " and ".join(f"{word} {bound:,.0f}" for word, bound in bounds.items() if bound is not None)
    return f"a {'whole' if isinstance(kind, inspect.IntType) else 'finite'} number, {limits}"
