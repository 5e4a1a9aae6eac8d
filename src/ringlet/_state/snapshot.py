"""A state as a manifest and named entries, ready for a link or a file."""

import hashlib
from collections.abc import Callable
from functools import cached_property

from ringlet._dtypes import Array
from ringlet._state.capture import Leaf, Tree
from ringlet._state.contents import Contents, FindFrozen
from ringlet._state.manifest import Keys, encode
from ringlet._state.streams import DataStream
from ringlet._transfer.entry import Entry

#: Fills the buffer, which has the entry's size, with the entry's bytes.
ReadInto = Callable[[Entry, memoryview], object]


class Snapshot:
    """Refers to the live arrays, so use it before training goes on. Any thread may, once it is made."""

    def __init__(self, tree: Tree, frozen: FindFrozen | None = None, *, only_frozen: bool = False) -> None:
        self.tree = tree
        self.manifest = encode({} if only_frozen else tree.root)
        self.contents = Contents(tree.leaves, frozen)
        groups = [sorted(group, key=lambda leaf: leaf.name) for group in self.contents.tied.values()]
        #: The leaves of each entry, by its name.
        self.groups: dict[str, list[Leaf]] = {
            group[0].name: group
            for group in sorted(groups, key=lambda group: group[0].name)
            if not only_frozen or self.contents.is_frozen(group[0])
        }
        # Only this thread can evaluate an MLX array. The view costs no memory.
        lazy = [group[0] for group in self.groups.values() if group[0].framework == "mlx"]
        if lazy:
            lazy[0].adapter.evaluate([leaf.array for leaf in lazy])
        for leaf in lazy:
            leaf.host = leaf.adapter.read(leaf.array) if leaf.host is None else leaf.host

    @cached_property
    def entries(self) -> list[Entry]:
        """In the order of their names. Whatever is not known to be frozen is hashed on the first use."""
        contents, entries = self.contents, []
        for name, (leaf, *others) in self.groups.items():
            digest, frozen = contents.digest(leaf), contents.is_frozen(leaf)
            entries.append(Entry(name, digest, leaf.nbytes, frozen, str(leaf), tuple(o.name for o in others)))
        return entries

    def positions(self) -> dict[Keys, bytes]:
        """A digest of the state of each stream."""
        return {
            found.keys: hashlib.sha256(
                encode(found.holder.position(found.state))
                + b"".join(
                    self.contents.digest(leaf) for leaf in self.tree.leaves if leaf.inside is found.reading
                )
            ).digest()
            for found in self.tree.objects
            if isinstance(found.holder, DataStream)
        }

    def digest(self) -> bytes:
        return hashlib.sha256(self.manifest + b"".join(entry.digest for entry in self.entries)).digest()

    def read(self, entry: Entry) -> Array:
        """The entry's bytes: a view, unless it is on a GPU or not contiguous. KeyError if it is unknown."""
        return self.groups[entry.name][0].read()
