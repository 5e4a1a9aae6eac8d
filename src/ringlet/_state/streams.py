"""Streams of data, whose state is a position.

Their libraries expect a position to be loaded once, before anything is read. A loop loads it after the
program has made its iterators, and may ask for it again at once. No position holds what is in a shuffle
buffer, so a shuffled stream is read again from the start of its pass.
"""

import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

from ringlet._arrays.frameworks import is_instance
from ringlet._log import log
from ringlet._state.manifest import Keys, walk
from ringlet._state.stateful import Namer, Stateful
from ringlet._text import printable

_SHARE, _SEEDS, _COUNT = "ringlet.share", "ringlet.seeds", "ringlet.count"
_REPORT_EVERY = 10.0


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


def _seeds(examples: Any) -> list[str]:
    """Of each shuffle buffer among the iterables that a stream of `datasets` is made of."""
    inner = (
        [examples.ex_iterable] if hasattr(examples, "ex_iterable") else getattr(examples, "ex_iterables", ())
    )
    own = [str(examples.generator.bit_generator.state["state"])] if hasattr(examples, "buffer_size") else []
    return own + [seed for each in inner for seed in _seeds(each)]


def _skip(items: Iterator[Any], count: int) -> None:
    next_report = time.monotonic() + _REPORT_EVERY
    for done, _ in zip(range(count), items, strict=False):
        if time.monotonic() >= next_report:
            next_report += _REPORT_EVERY
            log.warning("Reading a shuffled stream up to its position: %d of %d.", done, count)


class _Counter:
    """Stands in for the method with which a stream begins a pass, and for the iterable that it returns."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.examples = dataset, None
        #: What this pass has given. If it was `loaded`, the next pass begins after so many.
        self.count, self.loaded = 0, False
        #: This pass began at a position of `datasets` alone, as in the files of 0.1.0, so its count is short.
        self.partial = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        begin = type(self.dataset)._prepare_ex_iterable_for_iteration
        self.examples = begin(self.dataset, *arguments, **keywords)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("examples"), name)

    def __iter__(self) -> Iterator[Any]:
        return self._counted(iter(self.examples))  # type: ignore[call-overload]

    @property
    def iter_arrow(self) -> Any:
        tables = self.__getattr__("iter_arrow")
        return tables and (lambda: self._counted(tables()))

    def _counted(self, items: Iterator[Any]) -> Iterator[Any]:
        self.count, self.loaded = self.count if self.loaded else 0, False
        _skip(items, self.count)
        for item in items:
            self.count += 1
            yield item
        self.count, self.partial = 0, False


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
        if seeds := self._seeds:
            root = [{**root[0], _SEEDS: seeds, _COUNT: self._count(root[0])}]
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
        count, seeds = state.pop(_COUNT, None), state.pop(_SEEDS, self._seeds)
        if seeds != self._seeds:
            log.warning("This stream is shuffled otherwise than the one to load. Give `shuffle` a seed.")
        elif count:
            return self._replay(count, state)
        elif seeds and count is None and dataset is self.owner:
            self._counter.partial = True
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

    @property
    def _seeds(self) -> list[str]:
        return _seeds(getattr(self._dataset, "_ex_iterable", None))

    @property
    def _counter(self) -> _Counter:
        counter: _Counter = vars(self.owner).setdefault(
            "_prepare_ex_iterable_for_iteration", _Counter(self.owner)
        )
        return counter

    def _count(self, state: Any) -> int | None:
        """What has been read in this pass. After its end no buffer holds anything, so that counts as 0."""
        return None if self._counter.partial else self._counter.count

    def _seek(self, state: Any) -> None:
        self.owner.load_state_dict(state)

    def _replay(self, count: int, state: Any) -> None:
        self._counter.count, self._counter.loaded = count, True
        _unread[self.owner] = {(0,): (self.owner.state_dict(), state)}


class TorchdataLoader(DatasetsStream):
    """A StatefulDataLoader, over any data set."""

    def position(self, tree: Any) -> Any:
        """Without the workers' seeds, which each process draws for itself."""
        if type(tree) is not dict:
            return tree
        return {key: self.position(tree[key]) for key in tree if key not in ("_base_seed", "_shared_seed")}

    def _count(self, state: Any) -> int:
        if state["_iterator_finished"]:
            return 0
        if "_snapshot" in state:
            return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
        return int(state["_num_yielded"])

    def _replay(self, count: int, state: Any) -> None:
        now = self.owner.state_dict()
        epochs = [{position["epoch"] for position in _positions(each).values()} for each in (now, state)]
        if (done := self._count(now)) > count or now["_iterator_finished"] or epochs[0] != epochs[1]:
            self._seek({})
            done = 0
        _unread.pop(self.owner, None)
        with sys.modules["torch"].random.fork_rng(devices=[]):  # Transforms may draw from a loaded generator.
            _skip(self.owner._iterator, count - done)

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
