"""The description of a state: its structure and plain values, with a note for each array.

The encoding is JSON, `{"version": 2, "tokens": [[tag, text], ...]}`: the tree in prefix order, where a
container's text counts its children. The list is flat so that no parser recurses on a peer's bytes.
Version 1 differs only in that an optimiser's parameters have positions instead of names.
"""

import base64
import functools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ringlet._arrays.containers import MAX_DEPTH
from ringlet._arrays.frameworks import FRAMEWORKS
from ringlet._dtypes import BFLOAT16, dtype_name, stand_in
from ringlet._text import printable

VERSION = 2
MAX_MANIFEST_BYTES = 32 << 20
MAX_STATE_BYTES = 1 << 40
_MAX_DIMENSIONS = 32

Keys = tuple[Any, ...]

_PLAIN = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 complex128"
_FLOAT8 = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _PLAIN.split()},
    **{f"float8_{kind}": stand_in(f"float8_{kind}", 1) for kind in _FLOAT8.split()},
    "bfloat16": BFLOAT16,
}


class NewerFormat(ValueError):
    """A later release of ringlet wrote this."""


class ArrayNote:
    """Stands for an array in a tree."""

    def __init__(self, framework: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.framework, self.dtype, self.shape = framework, dtype, shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return describe(self.dtype, self.shape)


class SavedObject:
    """An object's `state`, and the `facts` that must hold of an object that is to load it."""

    def __init__(self, facts: dict[str, str], state: Any) -> None:
        self.facts, self.state = facts, state


class Decoded(NamedTuple):
    root: dict[str, Any]
    positional: bool  # Optimisers number their parameters, as in version 1.


@functools.lru_cache(maxsize=1024)
def describe(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype_name(dtype)}[{', '.join(map(str, shape))}]"


def _read_scalar(text: str) -> Any:
    name, data = text.split(" ")
    (scalar,) = np.frombuffer(bytes.fromhex(data), DTYPES[name])
    if not is_scalar(scalar):
        raise KeyError(name)
    return scalar


# Hexadecimal is exact for floats, and converts in linear time for integers of any size.
_WRITERS: dict[type, Callable[[Any], tuple[str, str]]] = {
    type(None): lambda value: ("none", ""),
    bool: lambda value: ("bool", "true" if value else "false"),
    int: lambda value: ("int", f"{value:x}"),
    float: lambda value: ("float", value.hex()),
    str: lambda value: ("str", value),
    bytes: lambda value: ("bytes", base64.b64encode(value).decode()),
}
_READERS: dict[str, Callable[[str], Any]] = {
    "none": {"": None}.__getitem__,
    "bool": {"true": True, "false": False}.__getitem__,
    "int": lambda text: int(text, 16),
    "float": float.fromhex,
    "str": str,
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "scalar": _read_scalar,
}
SCALARS = frozenset(_WRITERS)
_NUMBERS = frozenset({int, float, bool})
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


def is_scalar(value: object) -> bool:
    if isinstance(value, np.generic):
        return value.dtype.kind in "biufc" and value.dtype.name in _PLAIN.split()
    return type(value) in _WRITERS


def is_key(key: object) -> bool:
    return all(map(is_key, key)) if type(key) is tuple else type(key) in _WRITERS


def _write(node: Any, tokens: list[tuple[str, str]]) -> None:
    if (writer := _WRITERS.get(type(node))) is not None:
        tokens.append(writer(node))
    elif isinstance(node, ArrayNote):
        tokens.append(("array", " ".join([node.framework, dtype_name(node.dtype), *map(str, node.shape)])))
    elif isinstance(node, np.generic):
        tokens.append(("scalar", f"{node.dtype.name} {node.tobytes().hex()}"))
    elif isinstance(node, SavedObject):
        tokens.append(("object", ""))
        _write(node.facts, tokens)
        _write(node.state, tokens)
    else:
        tokens.append((type(node).__name__, str(len(node))))
        for child in (part for item in node.items() for part in item) if isinstance(node, dict) else node:
            _write(child, tokens)


def encode(root: Any) -> bytes:
    """Encode a tree of scalars, notes, saved objects, and containers of exactly the types named above."""
    tokens: list[tuple[str, str]] = []
    _write(root, tokens)
    manifest = msgspec.json.encode({"version": VERSION, "tokens": tokens})
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"The plain values in the state take {len(manifest) >> 20} MiB, and the limit is "
            f"{MAX_MANIFEST_BYTES >> 20} MiB. Keep long lists and bytes in arrays."
        )
    return manifest


class _Envelope(msgspec.Struct):
    version: int
    tokens: msgspec.Raw = msgspec.Raw(b"[]")


class _Reader:
    def __init__(self, tokens: Iterator[tuple[str, str]]) -> None:
        self._tokens = tokens
        self._nbytes = 0

    def node(self, depth: int) -> Any:
        # Saved objects and keys add levels of their own to those that a state may have.
        if depth > 2 * MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        tag, text = next(self._tokens, ("", ""))
        if tag in _READERS:
            return _READERS[tag](text)
        if tag == "array":
            return self._note(*text.split(" ", _MAX_DIMENSIONS + 1))
        if tag in _SEQUENCES:
            return _SEQUENCES[tag]([self.node(depth + 1) for _ in range(_count(text))])
        if tag in MAPPINGS:
            mapping = MAPPINGS[tag]()
            for _ in range(_count(text)):
                key = self.node(depth + 1)
                if not is_key(key) or key in mapping:
                    raise ValueError("a key is repeated, or of a type that is not allowed")
                mapping[key] = self.node(depth + 1)
            return mapping
        if tag == "object":
            facts = self.node(depth + 1)
            if type(facts) is not dict or any(type(part) is not str for part in (*facts, *facts.values())):
                raise ValueError("an object's facts are not text")
            return SavedObject(facts, self.node(depth + 1))
        raise ValueError(f"it has the unknown tag {tag!r}" if tag else "it ends early")

    def _note(self, framework: str, dtype: str = "", *sizes: str) -> ArrayNote:
        if framework not in FRAMEWORKS:
            raise KeyError(framework)
        note = ArrayNote(framework, DTYPES[dtype], tuple(map(_count, sizes)))
        self._nbytes += note.nbytes
        if max(self._nbytes, math.prod(filter(None, note.shape))) > MAX_STATE_BYTES:
            raise ValueError("its arrays are larger than 1 TiB")
        return note


def _count(text: str) -> int:
    if len(text) > 13 or not text.isdecimal():
        raise ValueError(f"{text[:20]!r} is not a size")
    return int(text)


def decode(manifest: bytes) -> Decoded:
    """Raises ValueError, and nothing else, for bytes that are no manifest."""
    try:
        if len(manifest) > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is longer than {MAX_MANIFEST_BYTES >> 20} MiB")
        envelope = msgspec.json.decode(manifest, type=_Envelope)
        if 1 <= envelope.version <= VERSION:
            tokens = iter(msgspec.json.decode(envelope.tokens, type=list[tuple[str, str]]))
            root = _Reader(tokens).node(0)
            if type(root) is not dict or any(type(name) is not str for name in root) or next(tokens, None):
                raise ValueError("it is not one mapping of names to values")
            return Decoded(root, envelope.version == 1)
        if envelope.version < 1:
            raise ValueError("it has no valid version")
    except KeyError as error:
        raise ValueError(f"The state's manifest is damaged: {printable(str(error))} is unknown.") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"The state's manifest is damaged: {printable(str(error))}.") from None
    raise NewerFormat(
        f"The state is in format {printable(str(envelope.version), 20)}, and this release of ringlet "
        f"reads format {VERSION}. Upgrade ringlet on this machine."
    )


def parts(node: Any) -> Iterator[tuple[Any, Any]]:
    """The keys and children of a container in a tree. Anything else has none."""
    if isinstance(node, dict):
        return iter(node.items())
    return enumerate(node if isinstance(node, list | tuple) else ())


def is_flat(node: Any) -> bool:
    """Whether `node` is a list or tuple of nothing but numbers. A long one is not worth walking."""
    return type(node) in (list, tuple) and _NUMBERS.issuperset(map(type, node))


def walk(node: Any, keys: Keys = (), *, into_objects: bool = True) -> Iterator[tuple[Keys, Any]]:
    """Each node of a tree in order, with the keys that lead to it. An object shares them with its state."""
    pending = [(keys, node)]
    while pending:
        keys, node = found = pending.pop()
        yield found
        if isinstance(node, (dict, list, tuple)):
            if not is_flat(node):
                pending += reversed([((*keys, key), child) for key, child in parts(node)])
        elif into_objects and isinstance(node, SavedObject):
            pending.append((keys, node.state))


def notes_in(node: Any, keys: Keys = ()) -> dict[Keys, ArrayNote]:
    return {at: child for at, child in walk(node, keys) if isinstance(child, ArrayNote)}


def path_text(keys: Keys) -> str:
    return "".join([f"[{_key_text(key)}]" for key in keys])


def entry_name(keys: Keys) -> str:
    """The name of an entry in messages and on the wire, such as `state['model']['0.weight']`."""
    return f"state{path_text(keys)}"


def dotted(keys: Keys) -> str:
    """The name of an entry as frameworks write it, such as `model.0.weight`."""
    return ".".join([key if type(key) is str else _key_text(key) for key in keys])


def _key_text(key: object) -> str:
    try:
        return repr(key)
    except ValueError:  # Python refuses to write a very long integer in decimal.
        return encode(key).decode()
