"""Writes entries and plain values into the user's state."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from ringlet._arrays.containers import children, is_custom_pytree, with_children
from ringlet._arrays.frameworks import adapter_for, adapter_named
from ringlet._dtypes import Array
from ringlet._errors import MismatchError
from ringlet._participant import participant_of
from ringlet._state.capture import Leaf, LiveObject, Tree, flat_bytes
from ringlet._state.contents import Contents
from ringlet._state.manifest import ArrayNote, Keys, SavedObject, encode, entry_name, is_flat, notes_in, parts
from ringlet._state.snapshot import ReadInto
from ringlet._text import printable
from ringlet._transfer.entry import Entry

_LENT_BYTES = 1 << 20


def _prefixes(paths: Iterable[Keys]) -> set[Keys]:
    return {keys[:length] for keys in paths for length in range(len(keys) + 1)}


class Restore:
    """One load of `entries` into `tree`, which must have been found compatible. Making it changes nothing.

    Places in `spared` are left as they are. With `only_entries`, so is all that holds no missing entry.
    """

    def __init__(
        self,
        tree: Tree,
        contents: Contents,
        entries: list[Entry],
        *,
        spared: Iterable[Keys] = (),
        only_entries: bool = False,
    ) -> None:
        self.entry_of = {name: entry for entry in entries for name in entry.names}
        self.contents = contents
        self._leaves = {leaf.name: leaf for leaf in tree.leaves}
        self._objects = {found.keys: found for found in tree.objects}
        self._spared = set(spared)
        self._above_spared = _prefixes(self._spared)
        fitting = [
            (leaf, entry)
            for leaf in sorted(tree.leaves, key=lambda leaf: (not leaf.in_module, tree.order[leaf.keys[0]]))
            if (entry := self.entry_of.get(leaf.name)) and entry.kind == str(leaf)
        ]
        # A state often starts with one array under two names, as in `average = weights`, which part ways in
        # training. The first name keeps the memory, and the others get new arrays.
        owners: dict[Hashable, Entry] = {}
        self._in_place: set[str] = set()
        #: The names whose arrays are right already.
        self.present: set[str] = set()
        for leaf, entry in fitting:
            if leaf.loads_in_place:
                owners.setdefault(leaf.identity, entry)
        for leaf, entry in fitting:
            owner = owners.get(leaf.identity, entry)
            if owner.digest == entry.digest:
                if leaf.loads_in_place:
                    self._in_place.add(leaf.name)
                if contents.digest(leaf) == entry.digest:
                    self.present.add(leaf.name)
            elif leaf.in_module:
                raise MismatchError(
                    f"The state does not fit: {printable(leaf.name)} is tied to {printable(owner.name)} "
                    "here, and differs from it in the state to load. Build it in the same way everywhere."
                )
        self.missing = [entry for entry in entries if not self.present.issuperset(entry.names)]
        wanted = (leaf.keys for leaf, _ in fitting if leaf.name not in self.present)
        self._scope = _prefixes(wanted) if only_entries else None
        self._filled: set[Hashable] = set()
        self._first_copies: dict[str, Array] = {}
        self._refilled: dict[int, Any] = {}
        self._lent: dict[Leaf, bytes] | None = None  # While an object loads: a sample of each array lent.
        self._copies: dict[str, Any] = {}

    def run(
        self, live: Mapping[str, Any], root: dict[str, Any], read_into: ReadInto
    ) -> Iterator[tuple[str, Any]]:
        """Load what both `live` and `root` name. Yields the values that could not be changed in place."""
        self._read_into = read_into
        for name in [name for name in live if name in root]:
            if (value := self._into(live[name], root[name], (name,), False)) is not live[name]:
                yield name, value

    def _into(self, live: Any, node: Any, keys: Keys, in_object: bool) -> Any:
        """The value that is to take the place of `live`: itself, if it could be changed in place."""
        if keys in self._spared or (self._scope is not None and keys not in self._scope):
            return live
        if isinstance(node, ArrayNote):
            return self._array(live, node, entry_name(keys))
        if isinstance(node, SavedObject):
            self._object(self._objects[keys], node)
            return live
        if not isinstance(node, dict | list | tuple):
            return live if keys in self._above_spared else node
        if in_object and is_flat(node) and type(live) in (type(None), type(node)):
            return node
        if (old := _children(live, by_name=isinstance(node, dict))) is None:
            live, old = None, {}
        refill = not in_object and isinstance(live, list | MutableMapping) and id(live) not in self._refilled
        if refill:
            self._refilled[id(live)] = live
        new = {}
        for key, child in parts(node):
            new[key] = self._into(old.get(key), child, (*keys, key), in_object)
            if refill and key in old:  # At once, which frees an immutable array before the next is read.
                live[key] = old[key] = new[key]
        if keys in self._above_spared:
            new |= {key: old[key] for key in old if key not in new and (*keys, key) in self._above_spared}
        if refill:
            _refill(live, new)
            return live
        if type(live) not in (type(None), dict, list, type(node)) and old.keys() == new.keys():
            if not in_object and all(new[key] is old[key] for key in new):
                return live
            return with_children(live, list(new), list(new.values()))
        return type(node)(new if isinstance(node, dict) else new.values())

    def _array(self, live: Any, note: ArrayNote, name: str) -> Any:
        leaf, entry = self._leaves.get(name), self.entry_of[name]
        if leaf is not None and name in self._in_place:
            if name not in self.present and leaf.identity not in self._filled:
                self._filled.add(leaf.identity)
                self._overwrite(leaf, entry)
            return leaf.array
        if leaf is not None and name in self.present:
            if leaf.inside is None and not leaf.adapter.mutable:
                return leaf.array
            # An object may clear its arrays before it copies from those that it is given.
            if name not in self._copies:
                self._copies[name] = leaf.adapter.keep(leaf.array)
            return self._copies[name]
        if leaf is not None and self._lent is not None and self._may_lend(leaf, entry):
            self._overwrite(leaf, entry)
            self._lent[leaf] = _sample(leaf)
            return leaf.array
        adapter = adapter_for(live) or adapter_named(note.framework)
        array = self._fetch(entry, np.empty(note.shape, note.dtype))
        new = adapter.wrap(array, live if adapter_for(live) else None)
        if leaf is not None and not leaf.adapter.mutable:
            leaf.replace(new)
        return new

    def _may_lend(self, leaf: Leaf, entry: Entry) -> bool:
        """Whether to fill an array that an unknown object gave out, and hand it back, to spare a copy."""
        if not leaf.adapter.mutable or entry.kind != str(leaf) or leaf.nbytes < _LENT_BYTES or entry.aliases:
            return False
        try:
            leaf.adapter.view(leaf.array, True)
        except (TypeError, ValueError):
            return False
        return len(self.contents.tied[leaf.identity]) == 1

    def _overwrite(self, leaf: Leaf, entry: Entry) -> None:
        view = leaf.adapter.view(leaf.array, True)
        if view is not None and view.flags.c_contiguous:
            leaf.adapter.mark_written(leaf.array)
            self._fetch(entry, view)
        else:
            leaf.adapter.assign(leaf.array, self._fetch(entry, np.empty(leaf.shape, leaf.dtype)))

    def _fetch(self, entry: Entry, array: Array) -> Array:
        if (first := self._first_copies.get(entry.name)) is not None:
            array[...] = first
        else:
            self._read_into(entry, flat_bytes(array).data)
            if entry.aliases:
                self._first_copies[entry.name] = array
        return array

    def _object(self, found: LiveObject, saved: SavedObject) -> None:
        if self._is_unchanged(found, saved):
            return
        self._lent = {}
        self._write(found, saved)
        lent, self._lent = self._lent, None
        if any(_sample(leaf) != sample for leaf, sample in lent.items()):
            self._write(found, saved)  # It cleared its arrays first, so it needs others to copy from.
        self._copies.clear()

    def _is_unchanged(self, found: LiveObject, saved: SavedObject) -> bool:
        """Ringlet's own objects, and those without arrays, are always loaded: that ends a step in them."""
        names = list(map(entry_name, notes_in(saved.state, found.keys)))
        if not names or participant_of(found.holder.owner) or not self.present.issuperset(names):
            return False
        return encode(saved.state) == encode(found.state)

    def _write(self, found: LiveObject, saved: SavedObject) -> None:
        state = self._into(found.reading.raw, saved.state, found.keys, True)
        try:
            found.holder.write(state)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise MismatchError(
                f"{printable(entry_name(found.keys))} refused the state to load "
                f"({printable(repr(error), 500)}). Other entries may have been loaded already."
            ) from error


def _children(value: Any, *, by_name: bool) -> dict[Any, Any] | None:
    if adapter_for(value) is not None or not (
        is_custom_pytree(value) or isinstance(value, Mapping) == by_name
    ):
        return None
    found = children(value, by_name=by_name)
    return None if found is None else dict(zip(*found, strict=True))


def _sample(leaf: Leaf) -> bytes:
    data = leaf.read()
    return data[:: data.size // 4096 | 1].tobytes()


def _refill(live: list[Any] | MutableMapping[Any, Any], new: dict[Any, Any]) -> None:
    if isinstance(live, list):
        live[:] = new.values()
        return
    for key in [key for key in live if key not in new]:
        del live[key]
    for key, value in new.items():
        live[key] = value
