"""The `state` of the elastic loop: what members compare, send to newcomers and save. Nothing is pickled."""

import hashlib
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

import msgspec

from ringlet._errors import MismatchError
from ringlet._state.capture import Capture, Tree, require_in_place, require_writable
from ringlet._state.compatibility import difference, facts, local_difference
from ringlet._state.contents import Contents, Findings, Frozen
from ringlet._state.finiteness import Finiteness
from ringlet._state.manifest import Decoded, decode, encode, entry_name, notes_in, walk
from ringlet._state.restore import Restore
from ringlet._state.savepoint import Savepoint
from ringlet._state.snapshot import ReadInto, Snapshot
from ringlet._state.summary import Summary, summarise
from ringlet._transfer.entry import Entry


class State:
    """Reads and loads the values in `mapping`, which it looks up afresh each time. For one thread at a time.

    Mutable arrays and objects are loaded in place. Immutable arrays and plain values are replaced in the
    dicts and lists that hold them. A value that cannot be saved or loaded raises TypeError, which names its
    path: here, or from a later call if the value appears later.
    """

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._mapping = mapping
        capture = self.capture()
        for tree in (capture.shared, capture.local):
            encode(tree.root)  # Refuses a state past the limits now, not when a newcomer comes.
            require_writable(tree)
        if not isinstance(mapping, MutableMapping):
            require_in_place(capture)
        #: The objects with a `state_dict`, at any depth and in `Local`s too, as they were at the start.
        self.objects = [found.holder.owner for found in capture.objects]
        self._frozen = Frozen(capture.shared.leaves)
        self._finiteness = Finiteness(capture.shared, self._contents(capture))
        #: A digest of the `Local` values at the start, which tells members apart. Empty if there are none.
        self.local_origin = Snapshot(capture.local).digest().hex()[:16] if capture.locals else ""
        #: How many loads have begun.
        self.loads = 0

    def capture(self) -> Capture:
        return Capture(self._mapping)

    def snapshot(self) -> Snapshot:
        """All but the `Local` values."""
        return Snapshot(self.capture().shared, self._frozen.findings)

    def frozen(self) -> Snapshot:
        """The frozen entries alone, with an empty manifest. They can be read while training goes on."""
        return Snapshot(self.capture().shared, self._frozen.findings, only_frozen=True)

    def savepoint(self) -> Savepoint:
        """The state as it is now, `Local` values included. No array is copied yet."""
        return Savepoint(self.capture(), self._frozen)

    def schema(self) -> str:
        """A short digest of the names and shapes, which training does not change."""
        encoded = msgspec.json.encode(facts(self.capture().shared.root), order="sorted")
        return hashlib.sha256(encoded).hexdigest()[:16]

    def summary(self) -> Summary:
        """Digests of what is meant to be equal on all members."""
        capture = self.capture()
        self._frozen.scrub(capture.shared.leaves)
        contents = self._contents(capture)
        return summarise(capture.shared, contents, self.non_finite_in(capture.shared, contents))

    def non_finite(self) -> list[str]:
        """The shared names that hold NaN, or infinities where those are not normal."""
        capture = self.capture()
        return self.non_finite_in(capture.shared, self._contents(capture))

    def non_finite_in(self, tree: Tree, contents: Contents) -> list[str]:
        """The same for the parts of a snapshot. Any thread may call it."""
        return self._finiteness.damaged(tree, contents)

    def settings(self) -> dict[str, str]:
        """The hyperparameters of optimisers and schedulers, by name."""
        return {
            entry_name((*found.keys, *path)): str(value)
            for found in self.capture().shared.objects
            for path, value in found.holder.settings().items()
        }

    def stream_positions(self) -> dict[str, bytes]:
        """A digest of the state of each stream that is not in a `Local`, by name."""
        return {entry_name(keys): digest for keys, digest in self.snapshot().positions().items()}

    def missing(self, manifest: bytes, entries: list[Entry]) -> list[Entry]:
        """The entries that `load` would read. Raises MismatchError, naming what does not fit."""
        return self._plan(manifest, entries)[0].missing

    def load(self, manifest: bytes, entries: list[Entry], read_into: ReadInto) -> None:
        """Take a snapshot's state. What `missing` refuses raises before anything has changed.

        `read_into` is called for missing entries alone, and writes into live memory. If it raises,
        the state is half loaded: give it bytes that are at hand and verified.
        """
        self._run(*self._plan(manifest, entries), read_into)

    def missing_frozen(self, entries: list[Entry]) -> list[Entry]:
        """Those of `entries` that match arrays here by name and shape, but not by digest."""
        return self._plan_frozen(entries)[0].missing

    def load_frozen(self, entries: list[Entry], read_into: ReadInto) -> None:
        """Load what `missing_frozen` lists, and leave all else."""
        self._run(*self._plan_frozen(entries), read_into)

    def load_local(self, manifest: bytes, entries: list[Entry], read_into: ReadInto) -> None:
        """As `load`, from a snapshot of a capture's local tree. A `Local` that it lacks stays as it is."""
        root = _decoded(manifest, entries).root
        capture = Capture(self._mapping, stored=root)
        if reason := local_difference(capture.local.root, root):
            raise MismatchError(f"A Local value does not fit: {reason}.")
        self.loads += 1
        values = {name: local.value for name, (_, local) in capture.locals.items()}
        restore = Restore(capture.local, Contents(capture.local.leaves), entries)
        for name, value in restore.run(values, root, read_into):
            capture.locals[name][1].value = value

    def _contents(self, capture: Capture) -> Contents:
        return Contents(capture.shared.leaves, self._frozen.findings)

    def _plan(self, manifest: bytes, entries: list[Entry]) -> tuple[Restore, dict[str, Any]]:
        root, positional = _decoded(manifest, entries)
        capture = Capture(self._mapping, positional=positional, stored=root)
        spared = {keys for keys, _ in capture.locals.values()}
        reason = difference(capture.shared.root, root)
        for keys, node in walk(root, into_objects=False) if spared else ():
            if keys in spared and node is not None:
                reason = f"{entry_name(keys)} is Local here, and shared in the state to load"
        if reason:
            raise MismatchError(f"The state does not fit: {reason}. Build it in the same way everywhere.")
        return Restore(capture.shared, self._contents(capture), entries, spared=spared), root

    def _plan_frozen(self, entries: list[Entry]) -> tuple[Restore, dict[str, Any]]:
        capture = self.capture()
        kinds = {leaf.name: (str(leaf), leaf.nbytes) for leaf in capture.shared.leaves}
        entries = [e for e in entries if all(kinds.get(name) == (e.kind, e.nbytes) for name in e.names)]
        spared = [keys for keys, _ in capture.locals.values()]
        restore = Restore(capture.shared, self._contents(capture), entries, spared=spared, only_entries=True)
        return restore, capture.shared.root

    def _run(self, restore: Restore, root: dict[str, Any], read_into: ReadInto) -> None:
        self.loads += 1
        contents = restore.contents
        leaves = (leaf for group in contents.tied.values() for leaf in group)
        frozen = {leaf.name: contents.findings(leaf) for leaf in leaves if contents.is_frozen(leaf)}
        for name, value in restore.run(self._mapping, root, read_into):
            self._mapping[name] = value  # type: ignore[index]
        # Loading counts as a write, even where the values stay, so the frozen parameters get new guards.
        capture = self.capture()
        loaded: dict[Hashable, Findings] = {}
        for leaf in capture.shared.leaves:
            entry = restore.entry_of.get(leaf.name)
            if leaf.name in frozen and (entry is None or leaf.name in restore.present):
                self._frozen.remember(leaf, frozen[leaf.name])
            elif entry is not None and entry.frozen:
                self._frozen.remember(leaf, loaded.setdefault(leaf.identity, Findings(entry.digest)))
            else:
                self._frozen.forget(leaf)
        if self._finiteness.placeholders:
            self.non_finite_in(capture.shared, self._contents(capture))


def _decoded(manifest: bytes, entries: list[Entry]) -> Decoded:
    try:
        decoded = decode(manifest)
    except ValueError as error:
        raise MismatchError(str(error)) from None
    noted = [(entry_name(keys), str(note), note.nbytes) for keys, note in notes_in(decoded.root).items()]
    if sorted(noted) != sorted((name, e.kind, e.nbytes) for e in entries for name in e.names):
        raise MismatchError(
            "The state's manifest is damaged: it does not list the same arrays as its entries."
        )
    return decoded
