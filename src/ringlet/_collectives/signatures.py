"""The signature of a call, which every record carries so that members notice when their calls differ.

It hashes these codes, never a name or an error's text. They are part of the protocol:
see docs/internals/wire.md.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec

CALLS = {"barrier": 1, "all_reduce": 2, "broadcast": 3, "all_gather": 4, "reduce_scatter": 5, "all_to_all": 6}
CALLS |= {"arrays": 7, "reduce": 8}  # The arrays are those of `send` and `recv`.
ARGUMENTS = {"op": 1, "weighted": 2, "root": 3, "uneven": 4, "compression": 5, "ratio": 6, "rank": 7}
REDUCTIONS = {"sum": 1, "mean": 2, "min": 3, "max": 4, "prod": 5, "band": 6, "bor": 7, "bxor": 8}
METHODS = {"bf16": 1, "fp16": 2, "int8": 3, "topk": 4, "powersgd": 5, "int4": 6, "sparse": 7}
TYPES = {"bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5}
TYPES |= {"uint8": 6, "uint16": 7, "uint32": 8, "uint64": 9}
TYPES |= {"float16": 10, "bfloat16": 11, "float32": 12, "float64": 13, "complex64": 14, "complex128": 15}

Argument = str | int | float


def signature(
    call: str, arguments: Mapping[str, Argument], leaves: Iterable[tuple[str, str, Sequence[int]]]
) -> int:
    """Each leaf is its path in the caller's tree, the name of its type, and its shape."""
    coded_arguments = sorted((ARGUMENTS[name], _code(name, value)) for name, value in arguments.items())
    # Which characters `repr` escapes in a path depends on Python's version, so all but ASCII are.
    coded_leaves = [
        (path.encode("ascii", "backslashreplace"), TYPES.get(dtype, dtype), shape)
        for path, dtype, shape in leaves
    ]
    encoded = msgspec.msgpack.encode([CALLS[call], coded_arguments, coded_leaves])
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), "little")


def _code(name: str, value: Argument) -> Argument:
    if isinstance(value, str):
        return {"op": REDUCTIONS, "compression": METHODS}[name][value]
    return min(value, 1 << 63)  # MessagePack has no large integers
