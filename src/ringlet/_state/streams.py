"""Streams of data, whose state is a position.

Their libraries expect a position to be loaded once, before anything is read. A loop loads it after the
program has made its iterators, and may ask for it again at once.
"""

import logging
import weakref
from typing import Any

from ringlet._arrays.frameworks import is_instance
from ringlet._state.manifest import Keys, walk
from ringlet._state.stateful import Namer, Stateful
from ringlet._text import printable

log = logging.getLogger("ringlet")

_SHARE = "ringlet.share"


class DataStream(Stateful):
    """Anything iterable that has a state."""

    def position(self, tree: Any) -> Any:
        """The part of the tree of its state that says what it will read next."""
        return tree


class _ForOnePass(dict[str, Any]):
    """`datasets` would begin every later pass at a loaded position too, and leave out what is before it."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if key == "examples_iterable":
            self.clear()
        return value


# A stream of `datasets` reports its old position until it is read. For each loaded owner and each place in
# its state: that old position, and the loaded one.
_unread: weakref.WeakKeyDictionary[Any, dict[Keys, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


def _positions(state: Any) -> dict[Keys, Any]:
    """Those of `datasets`. A loader has one for each worker."""
    return {
        keys: node
        for keys, node in walk(state)
        if type(node) is dict and node.keys() >= {"examples_iterable", "epoch"}
    }


class DatasetsStream(DataStream):
    """An IterableDataset of `datasets`."""

    def read(self, namer: Namer | None) -> Any:
        root = [super().read(namer)]
        if unread := _unread.get(self.owner):
            now = _positions(root)
            for keys, (old, loaded) in list(unread.items()):
                if now.get(keys) == old:
                    root = _replaced(root, keys, loaded)
                else:
                    del unread[keys]
        return {**root[0], _SHARE: self._share} if self._share else root[0]

    def write(self, state: Any) -> None:
        if (share := state.pop(_SHARE, self._share)) != self._share:
            log.warning(
                "This member streams %s, and the position to load is in %s. The stream stays where it is.",
                self._share or "all of its data",
                printable(str(share)),
            )
            return
        loaded, dataset = _positions([state]), self._dataset
        if is_known := loaded and is_instance(dataset, "datasets", "IterableDataset"):
            # It ignores a position in another epoch than its own.
            dataset.set_epoch(max(position["epoch"] for position in loaded.values()))
        self._seek(state)
        old = _positions([self.owner.state_dict()])
        _unread[self.owner] = {keys: (old[keys], loaded[keys]) for keys in old.keys() & loaded.keys()}
        if is_known and not getattr(self.owner, "num_workers", 0):
            dataset.load_state_dict(_ForOnePass(next(iter(loaded.values()))))

    @property
    def _dataset(self) -> Any:
        return getattr(self.owner, "dataset", self.owner)

    @property
    def _share(self) -> str:
        """What `split_dataset_by_node` chose. A position counts within that, but does not say so."""
        split = getattr(self._dataset, "_distributed", None)
        return f"part {split.rank} of {split.world_size}" if split and hasattr(split, "world_size") else ""

    def _seek(self, state: Any) -> None:
        self.owner.load_state_dict(state)


class TorchdataLoader(DatasetsStream):
    """A StatefulDataLoader, over any data set."""

    def position(self, tree: Any) -> Any:
        """Without the workers' seeds, which each process draws for itself."""
        if type(tree) is not dict:
            return tree
        return {key: self.position(tree[key]) for key in tree if key not in ("_base_seed", "_shared_seed")}

    def _seek(self, state: Any) -> None:
        """`load_state_dict` disowns the iterator, and whoever holds it would read on as before."""
        loader = self.owner
        iterator, unused = loader._iterator, loader._initial_iter_for_state_dict
        loader.load_state_dict(state)
        if iterator is not None and loader._iterator is None:
            if loader.num_workers:
                iterator._shutdown_workers()
            type(iterator).__init__(iterator, loader, loader.next_iter_state)
            loader._iterator, loader._initial_iter_for_state_dict = iterator, unused
            loader.next_iter_state = None


def _replaced(node: Any, keys: Keys, value: Any) -> Any:
    """A copy of the dicts and lists on the way to `keys`, which may be the owner's own."""
    if not keys:
        return value
    node = node.copy()
    node[keys[0]] = _replaced(node[keys[0]], keys[1:], value)
    return node
