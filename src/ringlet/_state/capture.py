"""The one walk over the user's state. It copies containers and plain values, and reads no array.

It runs before every step of a run with checkpoints, so whatever else is known of an array or an object is
worked out when it is first asked for. Nothing here may form a reference cycle, which would keep the weights
of an earlier step alive until the next collection.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ringlet._arrays.adapter import Adapter
from ringlet._arrays.containers import MAX_DEPTH, children, is_custom_pytree, sorted_keys
from ringlet._arrays.frameworks import adapter_for, is_instance
from ringlet._dtypes import Array, dtype_name
from ringlet._participant import participant_of
from ringlet._state.local import Local
from ringlet._state.manifest import (
    DTYPES,
    MAPPINGS,
    SCALARS,
    ArrayNote,
    Keys,
    SavedObject,
    dotted,
    entry_name,
    is_flat,
    is_key,
    is_scalar,
    walk,
)
from ringlet._state.optimizers import TorchOptimizer, TorchScheduler
from ringlet._state.stateful import MlxModule, MlxOptimizer, Stateful, TorchModule, generator
from ringlet._state.streams import DatasetsStream, DataStream, TorchdataLoader
from ringlet._text import printable

_KINDS = (
    ("torch.nn", "Module", TorchModule),
    ("torch.optim", "Optimizer", TorchOptimizer),
    ("mlx.nn", "Module", MlxModule),
    ("mlx.optimizers", "Optimizer", MlxOptimizer),
    ("datasets", "IterableDataset", DatasetsStream),
    ("torchdata.stateful_dataloader", "StatefulDataLoader", TorchdataLoader),
)
_STRINGS = frozenset({str})


def stateful(value: Any) -> Stateful | None:
    for module, name, kind in _KINDS:
        if is_instance(value, module, name):
            return kind(value)
    if is_instance(value, "torch.optim.lr_scheduler", "LRScheduler") and hasattr(value, "optimizer"):
        return TorchScheduler(value)
    if callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None)):
        is_stream = isinstance(value, Iterable) and not isinstance(value, Mapping)
        return DataStream(value) if is_stream and not participant_of(value) else Stateful(value)
    return generator(value)


def refusal(keys: Keys, predicate: object) -> TypeError:
    return TypeError(f"{printable(entry_name(keys))} {predicate}.")


@dataclass(slots=True)
class Reading:
    """What the `holder` of the object at `keys` gave as its state."""

    keys: Keys
    holder: Stateful
    raw: Any = None


class LiveObject(SavedObject):
    """An object of the state. `state` is the tree of its `reading`."""

    def __init__(self, keys: Keys, holder: Stateful) -> None:
        self.keys, self.holder, self.reading = keys, holder, Reading(keys, holder)

    @cached_property
    def facts(self) -> dict[str, str]:  # type: ignore[override]
        try:
            return self.holder.facts(self.state)
        except (TypeError, ValueError) as error:
            if str(error).startswith("state["):
                raise
            raise refusal(self.keys, f"holds an array that {error}") from None


class Leaf(ArrayNote):
    """An array of the state, and the object that it is `inside`, if any."""

    #: A view of its values, where only the thread that trains can make one.
    host: Array | None = None

    def __init__(self, keys: Keys, adapter: Adapter, array: Any, inside: Reading | None) -> None:
        self.keys, self.adapter, self.array, self.inside = keys, adapter, array, inside
        self.framework, self._live_id = adapter.framework, id(array)

    @cached_property
    def name(self) -> str:
        return entry_name(self.keys)

    @cached_property
    def dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        try:
            dtype = self.adapter.dtype(self.array)
        except (TypeError, ValueError) as error:
            raise refusal(self.keys, error) from None
        if dtype_name(dtype) not in DTYPES:
            raise refusal(self.keys, f"has the element type {dtype_name(dtype)}, which a state cannot hold")
        return dtype

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        _ = self.dtype  # Refuses an array that has no shape.
        return self.adapter.shape(self.array)

    @cached_property
    def identity(self) -> Hashable:
        """Equal for tied arrays."""
        return self.adapter.identity(self.array) if self.nbytes else self.name

    @property
    def is_buffer(self) -> bool:
        return self.inside is not None and self.inside.holder.is_buffer(self._path, self._live_id)

    @property
    def is_frozen(self) -> bool:
        """Whether its framework says so now. `Frozen` knows whether it has been written all the same."""
        return (self.inside.holder if self.inside else Stateful(None)).is_frozen(self._path, self.array)

    @property
    def in_module(self) -> bool:
        return self.inside is not None and self.inside.holder.is_module

    @property
    def loads_in_place(self) -> bool:
        return self.adapter.mutable and (self.inside is None or self.inside.holder.owns(self.array))

    @property
    def dotted_name(self) -> str:
        """Its name as its framework would write it, such as `optimizer.state.0.exp_avg`."""
        if self.inside is None:
            return dotted(self.keys)
        return dotted((*self.inside.keys, *self.inside.holder.own_path(self._path)))

    @property
    def _path(self) -> Keys:
        return self.keys[len(self.inside.keys) if self.inside else 0 :]

    def replace(self, array: Any) -> None:
        """Let go of an immutable array that a load has made a successor for, so that its memory is freed."""
        self.array = array
        if self.inside is not None:
            self.inside.holder.replace(self._path, array, self.inside.raw)

    def read(self) -> Array:
        """Its bytes. Only an array that is on a GPU or not contiguous is copied."""
        return flat_bytes(self.adapter.read(self.array) if self.host is None else self.host)


def flat_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@dataclass
class Tree:
    """A `root` that `manifest.encode` takes, with the arrays and objects in it."""

    root: dict[str, Any] = field(default_factory=dict)
    leaves: list[Leaf] = field(default_factory=list)
    objects: list[LiveObject] = field(default_factory=list)
    #: The position of each of the root's names in the user's mapping. The root itself is sorted.
    order: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))


class Capture:
    """The state as two trees: what all members hold, and the values in its `Local`s under their dotted names.

    With `positional`, optimisers are read as in version 1 of the manifest. `stored` is a tree that is to be
    loaded: where it has a tuple for a custom pytree, as files of 0.1.0 do, the pytree goes by position.
    """

    def __init__(self, state: Mapping[str, Any], *, positional: bool = False, stored: Any = None) -> None:
        if not isinstance(state, Mapping) or not _STRINGS.issuperset(map(type, state)):
            raise TypeError("state must map names to values, as in {'model': model, 'optimizer': optimizer}.")
        self.shared, self.local, self._stored = Tree(), Tree(), stored
        #: Each `Local` and its place in the state, by its name in the local tree.
        self.locals: dict[str, tuple[Keys, Local[Any]]] = {}
        #: The objects of both trees, in the order of the walk.
        self.objects: list[LiveObject] = []
        self._tree = self.shared
        self.shared.order.update(zip(state, range(len(state)), strict=True))
        self.shared.root = dict(self._mapping(state, (), None))
        for tree in (self.shared, self.local):
            self._tree = tree
            for found in tree.objects:
                if found.holder.needs_names:
                    self._read(found, None if positional else self._name_of)

    def _node(self, value: Any, keys: Keys, inside: Reading | None) -> Any:
        kind = type(value)
        if kind in SCALARS:
            if kind is str and not value.isascii():
                _refuse_surrogates(value, keys)
            return value
        if (adapter := adapter_for(value)) is not None:
            leaf = Leaf(keys, adapter, value, inside)
            self._tree.leaves.append(leaf)
            return leaf
        if len(keys) > MAX_DEPTH:
            raise refusal(keys, f"is nested more than {MAX_DEPTH} deep, or contains itself")
        if kind is dict:
            return self._mapping(value, keys, inside)
        if is_flat(value):
            return value[:]
        if is_scalar(value):
            return value
        if isinstance(value, Local):
            return self._local(value, keys, inside)
        if inside is None and (holder := stateful(value)) is not None:
            found = LiveObject(keys, holder)
            self.objects.append(found)
            self._tree.objects.append(found)
            if not holder.needs_names:
                self._read(found, None)
            return found
        if isinstance(value, Mapping):
            return self._mapping(value, keys, inside)
        by_name = is_custom_pytree(value) and keys not in self._stored_tuples
        if (parts := children(value, by_name=by_name)) is None:
            allowed = "" if inside else ", random generators, objects with state_dict and load_state_dict"
            raise refusal(
                keys,
                f"is of type {kind.__name__}, and ringlet pickles nothing. A state may hold arrays, "
                f"numbers, str, bytes, None{allowed}, and lists, tuples and dicts of these",
            )
        nodes = [self._node(child, (*keys, key), inside) for key, child in zip(*parts, strict=True)]
        if by_name:
            return dict(zip(parts[0], nodes, strict=True))
        return nodes if isinstance(value, list) else tuple(nodes)

    @cached_property
    def _stored_tuples(self) -> set[Keys]:
        return {keys for keys, node in walk(self._stored) if type(node) is tuple}

    def _mapping(self, value: Mapping[Any, Any], keys: Keys, inside: Reading | None) -> Any:
        if not SCALARS.issuperset(map(type, value)):
            for key in value:
                if not is_key(key):
                    raise refusal(keys, f"has a key of type {type(key).__name__}. Use strings or integers")
        nodes = {}
        # An object is handed a new dict, so it needs the order. The user's own dicts keep theirs.
        for key in value if inside else sorted_keys(value):
            child = value[key]
            node = self._node(child, (*keys, key), inside)
            if node is not None or child is None:  # A Local leaves no trace in a dict.
                nodes[key] = node
        return type(value)(nodes) if type(value) in MAPPINGS.values() else nodes  # type: ignore[call-arg]

    def _local(self, local: Local[Any], keys: Keys, inside: Reading | None) -> None:
        if inside is not None:
            raise refusal(keys, "is a Local inside an object's state. Put the whole object in a Local")
        if self._tree is self.local:
            raise refusal(keys, "is a Local inside a Local. One is enough")
        name = dotted(keys)
        while name in self.locals:
            name += "#"
        self.locals[name] = keys, local
        self._tree = self.local
        self.local.root[name] = self._node(local.value, (name,), None)
        self._tree = self.shared

    def _read(self, found: LiveObject, namer: Any) -> None:
        try:
            found.reading.raw = found.holder.read(namer)
        except TypeError as error:
            raise refusal(found.keys, f"cannot be read: it {error}") from error
        found.state = self._node(found.reading.raw, found.keys, found.reading)

    def _name_of(self, tensor: Any) -> str | None:
        if (keys := self._keys_by_id.get(id(tensor))) is None:
            keys = self._keys_by_memory.get(Leaf((), adapter_for(tensor), tensor, None).identity)  # type: ignore[arg-type]
        return None if keys is None else dotted(keys)

    @cached_property
    def _keys_by_id(self) -> dict[int, Keys]:
        return {id(leaf.array): leaf.keys for leaf in self._naming}

    @cached_property
    def _keys_by_memory(self) -> dict[Hashable, Keys]:
        """For a tensor that some `state_dict` detached."""
        return {leaf.identity: leaf.keys for leaf in self._naming if leaf.framework == "torch"}

    @cached_property
    def _naming(self) -> list[Leaf]:
        """The leaves that can name a parameter. Of several for one tensor, the best comes last."""
        leaves = [
            leaf
            for leaf in reversed(self.shared.leaves + self.local.leaves)
            if not (leaf.inside and leaf.inside.holder.needs_names)
        ]
        return sorted(leaves, key=lambda leaf: (leaf.in_module, -self.shared.order[leaf.keys[0]]))


def _refuse_surrogates(text: str, keys: Keys) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise refusal(keys, "is not valid Unicode. Keep it as bytes") from None


def require_writable(tree: Tree) -> None:
    for leaf in tree.leaves:
        if leaf.adapter.mutable and leaf.inside is None:
            try:
                leaf.adapter.view(leaf.array, True)
            except (TypeError, ValueError) as error:
                raise refusal(leaf.keys, error) from None


def require_in_place(capture: Capture) -> None:
    """A state that is no dict can have nothing in it that is replaced, except inside lists and dicts."""
    spared = {keys for keys, _ in capture.locals.values()}
    holders: dict[Keys, bool] = {}
    for keys, node in walk(capture.shared.root, into_objects=False):
        holders[keys] = bool(keys) and (isinstance(node, list | dict) or holders[keys[:-1]])
        immutable = is_scalar(node) or (isinstance(node, Leaf) and not node.adapter.mutable)
        if (immutable or (node != () and is_flat(node))) and not holders[keys] and keys not in spared:
            raise refusal(keys[:1], "is replaced when it is loaded, so state must be a dict")
