"""The state at the start of a step, set apart from what the step goes on to change."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ringlet._arrays.adapter import NUMPY, Guard
from ringlet._arrays.frameworks import adapter_for
from ringlet._dtypes import Array
from ringlet._state.capture import Capture, Leaf
from ringlet._state.contents import Findings, Frozen
from ringlet._state.manifest import Keys
from ringlet._state.snapshot import Snapshot

# Up to this size, copying an array costs about as much as making a guard for it.
SMALL_BYTES = 64 << 10
_ALIGNMENT = 64


class Savepoint:
    """Owns `capture`. For the thread that trains, except where a method says otherwise.

    Plain values are copied already, and frozen arrays never are. The other arrays are the live ones until
    `copy` or `watch` is called.
    """

    def __init__(self, capture: Capture, frozen: Frozen) -> None:
        self._capture = capture
        self._frozen: dict[Keys, tuple[Leaf, Guard | None, Findings]] = {}
        self._small: list[Leaf] = []
        self._watched: list[tuple[list[Leaf], Guard]] = []
        tied: dict[Hashable, list[Leaf]] = {}
        for tree in (capture.shared, capture.local):
            for leaf in tree.leaves:
                if tree is capture.shared and (findings := frozen.findings(leaf)):
                    self._frozen[leaf.keys] = leaf, frozen.guard(leaf), findings
                elif (leaf.array if leaf.adapter.mutable else leaf).nbytes <= SMALL_BYTES:
                    self._small.append(leaf)
                else:
                    tied.setdefault(leaf.identity, []).append(leaf)
        #: The leaves of each large array that is neither frozen, copied nor watched.
        self.large = list(tied.values())

    @property
    def large_bytes(self) -> int:
        """The size of the buffer that `copy` needs."""
        return sum(_padded(group[0].nbytes) for group in self.large)

    def nbytes(self, *, with_frozen: bool) -> int:
        frozen = [leaf for leaf, _, _ in self._frozen.values()] if with_frozen else []
        return self.large_bytes + sum(leaf.nbytes for leaf in self._small + frozen)

    @property
    def is_tied_to_thread(self) -> bool:
        """Whether only the thread that trains may read the frozen arrays."""
        return any(leaf.adapter.is_tied_to_thread(leaf.array) for leaf, _, _ in self._frozen.values())

    def watch(self, guards: dict[Keys, Guard]) -> None:
        """Rely on `guards` for the large arrays that they name, in place of a copy."""
        self._watched = [(group, guards[group[0].keys]) for group in self.large if group[0].keys in guards]
        self.large = [group for group in self.large if group[0].keys not in guards]
        # Training replaces an immutable array, and holding on to the old one would double its memory.
        for group, _ in self._watched:
            for leaf in group:
                leaf.array = None

    def copy(self, buffer: Array | None = None) -> None:
        """Copy what is neither frozen nor watched: the large arrays into the bytes of `buffer`."""
        copies: dict[int, Any] = {}
        originals = [leaf.array for leaf in self._small]  # Keeps the ids apart.
        for leaf, array in zip(self._small, originals, strict=True):
            # A jitted function may consume a JAX array, so a reference is no copy.
            on_host = leaf.framework == "jax"
            if id(array) not in copies:
                copies[id(array)] = leaf.adapter.read(array).copy() if on_host else leaf.adapter.keep(array)
            leaf.array, leaf.adapter = copies[id(array)], NUMPY if on_host else leaf.adapter
        offset = 0
        for group in self.large:
            first = group[0]
            if buffer is None:
                copy = np.empty(first.shape, first.dtype)
            else:
                copy = buffer[offset : offset + first.nbytes].view(first.dtype).reshape(first.shape)
                offset += _padded(first.nbytes)
            np.copyto(_bits(copy), _bits(first.adapter.read(first.array)))
            for leaf in group:
                leaf.array, leaf.adapter = copy, NUMPY
        self.large = []
        for found in self._capture.objects:
            found.reading.raw = None

    def recover(self, now: Capture) -> list[str]:
        """Find the arrays that were not copied in the state as it is `now`. Returns those that changed."""
        changed = []
        live = {leaf.keys: leaf.array for leaf in now.shared.leaves + now.local.leaves}
        for group, guard in self._watched:
            array = live.get(group[0].keys)
            if adapter_for(array) is not group[0].adapter or not guard(array):
                changed.append(group[0].name)
            for leaf in group:
                leaf.array = array
        return changed + [
            leaf.name
            for leaf, guard, findings in self._frozen.values()
            if not (guard and guard(leaf.array)) and findings.digest != Findings().digest_of(leaf)
        ]

    def snapshots(self) -> tuple[Snapshot, Snapshot | None]:
        """The shared part, and the `Local` values if there are any. After training, `recover` comes first."""
        findings = {leaf.keys: findings for leaf, _, findings in self._frozen.values()}
        shared = Snapshot(self._capture.shared, lambda leaf: findings.get(leaf.keys))
        return shared, Snapshot(self._capture.local) if self._capture.locals else None

    def hash_frozen(self, snapshot: Snapshot, *, again: bool) -> list[Leaf]:
        """Prepare `snapshot` to hash its frozen arrays: the new ones, or all `again`. Any thread may call it.

        Returns those for `settle_frozen`. Until then their digests are not remembered, as training goes on.
        """
        leaves = [leaf for leaf, _, findings in self._frozen.values() if again or not findings.digest]
        for leaf in leaves:
            snapshot.contents.distrust(leaf)
        return leaves

    def settle_frozen(self, snapshot: Snapshot, leaves: list[Leaf]) -> list[str]:
        """The names among `leaves` that changed while they were being read. Any thread may call it."""
        torn = []
        for leaf in leaves:
            _, guard, findings = self._frozen[leaf.keys]
            digest = snapshot.contents.digest(leaf)
            if not leaf.adapter.mutable or (guard and guard(leaf.array)):
                findings.outdated = findings.digest not in (None, digest)
                findings.digest = digest
            elif not findings.digest == digest == Findings().digest_of(leaf):
                torn.append(leaf.name)
        return torn


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _bits(array: Array) -> Array:
    """NumPy copies the stand-ins for bfloat16 and float8 one element at a time."""
    return array.view(f"u{array.itemsize}") if array.dtype.names else array
