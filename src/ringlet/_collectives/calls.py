"""What a call looks like apart from its values: all that members must agree on, worked out once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ringlet import _kernels
from ringlet._collectives.finite import exponent_masks
from ringlet._collectives.forms import Reduction, Section
from ringlet._collectives.signatures import REDUCTIONS, Argument, signature
from ringlet._dtypes import Array, dtype_name
from ringlet._text import printable

Layout = tuple[str, ...]
Spec = tuple[tuple[int, ...], np.dtype[Any]]

CACHED_CALLS = 128


@dataclass(frozen=True, slots=True)
class Call:
    kind: str
    text: str
    signature: int
    nbytes: int
    leaves: tuple[str, ...]
    # For `all_finite`. Empty unless the call adds its arrays: a minimum may well start from infinity.
    exponents: bytes


def specs_of(arrays: Sequence[Array]) -> tuple[Spec, ...]:
    return tuple([(array.shape, array.dtype) for array in arrays])


@lru_cache(CACHED_CALLS)
def describe(kind: str, layout: Layout, specs: tuple[Spec, ...], **arguments: Argument | None) -> Call:
    """Arguments that are None or False are left out. Raises TypeError for arrays that hold objects."""
    if (op := arguments.get("op", "sum")) not in REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(REDUCTIONS)}, not {printable(repr(op))}")
    given = {name: value for name, value in arguments.items() if value is not None and value is not False}
    details = [name if value is True else f"{name}={value}" for name, value in given.items()]
    if len(layout) != len(specs):
        raise ValueError(f"{kind} got {len(specs)} arrays for {len(layout)} leaves")
    leaves = []
    for path, (shape, dtype) in zip(layout, specs, strict=True):
        leaf = f"{path}{': ' if path else ''}{dtype_name(dtype)}{list(shape)}"
        if dtype.hasobject:
            raise TypeError(f"{kind} cannot send {printable(leaf)}: its elements are references, not values")
        leaves.append(leaf)
    nbytes = sum(spec_bytes(spec) for spec in specs)
    shown = leaves if len(leaves) <= 3 else [f"{len(leaves)} arrays of {nbytes} bytes in all"]
    text = f"{kind}({', '.join(printable(part) for part in (*shown, *details))})"
    typed = ((path, dtype_name(dtype), shape) for path, (shape, dtype) in zip(layout, specs, strict=True))
    exponents = exponent_masks(dtype for _, dtype in specs) if given.get("op") in ("sum", "mean") else b""
    return Call(kind, text, signature(kind, given, typed), nbytes, tuple(leaves), exponents)


def spec_bytes(spec: Spec) -> int:
    return math.prod(spec[0]) * spec[1].itemsize


@lru_cache(CACHED_CALLS)
def arrange(specs: tuple[Spec, ...], op: str, weighted: bool = False) -> tuple[Reduction, tuple[int, ...]]:
    """Group leaves by type: the form of their concatenation, and their order in it (empty if unchanged)."""
    elements = {dtype: _element(dtype, op) for dtype in {dtype for _, dtype in specs}}
    keys = {dtype: (-element.itemsize, dtype_name(element)) for dtype, element in elements.items()}
    order = sorted(range(len(specs)), key=lambda leaf: keys[specs[leaf][1]])
    sections: list[Section] = []
    stop = 0
    for leaf in order:
        element = elements[specs[leaf][1]]
        start = sections.pop().start if sections and sections[-1].dtype == element else stop
        stop += spec_bytes(specs[leaf])
        sections.append(Section(start, stop, element))
    return Reduction(tuple(sections), op, weighted), () if order == sorted(order) else tuple(order)


def _element(dtype: np.dtype[Any], op: str) -> np.dtype[Any]:
    """The type that the kernels see. Raises TypeError if they cannot apply `op` to it."""
    name = printable(dtype_name(dtype))
    if not dtype.isnative:
        raise TypeError(f"cannot reduce {name}: convert it with x.astype(x.dtype.newbyteorder('='))")
    if op == "mean" and dtype.kind in "biu":
        raise TypeError(f"a mean of {name} would be rounded: use op='sum' and divide, or convert to a float")
    if dtype.kind == "c":
        if op not in ("sum", "mean"):
            raise TypeError(f"op={op!r} is not supported for {name}: only 'sum' and 'mean' are")
        dtype = np.finfo(dtype).dtype
    try:
        _kernels.code("blend" if op == "mean" else op, dtype)
    except TypeError:
        raise TypeError(f"op={op!r} is not supported for {name}") from None
    return dtype


def check_targets(call: Call, sources: Sequence[Array], targets: Sequence[Array]) -> None:
    """Refuse now whatever would stop the result from being delivered."""
    if targets is not sources and specs_of(targets) != specs_of(sources):
        raise ValueError(f"{call.text}: the arrays for the result differ from the input in shape or dtype")
    for target in targets:
        if not target.flags.writeable:
            raise ValueError(f"{call.text} works in place, but an array is read-only: pass a copy")
