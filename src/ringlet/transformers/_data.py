"""Turns positions in an epoch into batches, with the data set, order and collator of the Trainer's loader."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, IterableDataset, Subset

from ringlet._training.data.sampler import Sampler
from ringlet.torch import DataLoader
from ringlet.torch._data_sample import EXAMPLES, sample
from ringlet.transformers._progress import ENDLESS
from ringlet.transformers._support import unsupported

_WORKER_OPTIONS = "num_workers pin_memory timeout worker_init_fn multiprocessing_context prefetch_factor"


@dataclass(frozen=True)
class Share:
    """What one member trains on in one step."""

    batches: list[Any]
    examples: int

    def pin_memory(self) -> "Share":
        """torch's loader calls this."""
        return Share(torch.utils.data._utils.pin_memory.pin_memory(self.batches), self.examples)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _Collator:
    collate: Callable[[list[Any]], Any]
    size: int

    def __call__(self, examples: list[Any]) -> Share:
        starts = range(0, len(examples), self.size)
        return Share([self.collate(examples[start : start + self.size]) for start in starts], len(examples))


class _Generators:
    """Stands in for the global random generators, which each member's own batches and dropout advance."""

    def __init__(self, seed: int) -> None:
        self._states: tuple[Any, ...] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed % 2**32).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        states, self._states = self._states, (random.getstate(), np.random.get_state(), torch.get_rng_state())
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class Data:
    """The training data, one epoch at a time. `sampler` deals out the positions of the open epoch."""

    sampler: Sampler
    #: Of the open epoch's order. Members who share an epoch must have the same.
    order_digest = ""
    #: The examples in an epoch, if that is known before it is read.
    length: int | None
    #: Where the open epoch turned out to end, once a stream has been read that far.
    end: int | None = None

    def __init__(self, loader: Any, batch_size: int, seed: int) -> None:
        self.loader, self._seed, self._epoch = loader, seed, -1
        self._collator = _Collator(loader.collate_fn, batch_size)
        self.batch_size = batch_size

    def open(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._generators = epoch, _Generators(self._seed + epoch)
            for part in (self.loader.dataset, self.loader.batch_sampler.sampler):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            self._start()

    def read(self, mine: bool, oldest: int, horizon: int) -> Share:
        """This member's share of the sampler's step, whose positions lie from `oldest` up to `horizon`."""
        raise NotImplementedError

    def sample(self) -> dict[str, bytes]:
        """Digests of a few examples, for members to compare. Call it before the first step."""
        raise NotImplementedError

    def _start(self) -> None:
        raise NotImplementedError

    def _whole_batches(self, length: int) -> int:
        return length - length % self.batch_size if self.loader.batch_sampler.drop_last else length


class Indexed(Data):
    def __init__(self, loader: Any, batch_size: int, seed: int) -> None:
        super().__init__(loader, batch_size, seed)
        self.length = self._whole_batches(len(loader.batch_sampler.sampler))
        self.options = {name: getattr(loader, name) for name in _WORKER_OPTIONS.split()}

    def read(self, mine: bool, oldest: int, horizon: int) -> Share:
        return next(self._shares) if mine else Share([], 0)

    def sample(self) -> dict[str, bytes]:
        return sample(self.loader.dataset, len(self.loader.dataset), self.options)

    def _start(self) -> None:
        with self._generators.in_use():
            order = [int(index) for index in self.loader.batch_sampler.sampler]
        if self._whole_batches(len(order)) != self.length:
            raise unsupported("a sampler whose epochs differ in length")
        self.order_digest = hashlib.sha256(np.array(order, "<i8").data).hexdigest()[:16]
        self.sampler = Sampler(len(order), 1, shuffle=False)
        ordered = Subset(self.loader.dataset, order)
        self._shares = DataLoader(ordered, self.sampler, collate_fn=self._collator, **self.options)


class Streamed(Data):
    """Every member reads the whole stream, and keeps the others' examples until their step is over."""

    _held: dict[int, Any]  # By position, from `_oldest` up to `_read`.
    _oldest: int
    _read: int

    def __init__(self, loader: Any, batch_size: int, seed: int) -> None:
        super().__init__(loader, batch_size, seed)
        self.length = self._whole_batches(len(loader.dataset)) if hasattr(loader.dataset, "__len__") else None
        self.sampler = Sampler(ENDLESS, 1, shuffle=False)

    def read(self, mine: bool, oldest: int, horizon: int) -> Share:
        if oldest < self._oldest:  # The group has gone back to an earlier state.
            self._generators = _Generators(self._seed + self._epoch)
            self._start()
        self._oldest = oldest
        self._held = {position: example for position, example in self._held.items() if position >= oldest}
        self._read_up_to(horizon + self.batch_size)  # A batch ahead shows that this step is the epoch's last.
        end = ENDLESS if self.end is None else self.end
        positions = self.sampler.batch().tolist() if mine else []
        return self._collator([self._held[position] for position in positions if position < end])

    def sample(self) -> dict[str, bytes]:
        self._read_up_to(EXAMPLES)
        return sample(list(self._held.values()), len(self._held), {})

    def _read_up_to(self, horizon: int) -> None:
        with self._generators.in_use():
            while self.end is None and self._read < horizon:
                try:
                    example = next(self._stream)
                except StopIteration:
                    self.end = self._whole_batches(self._read)
                else:
                    if self._read >= self._oldest:
                        self._held[self._read] = example
                    self._read += 1

    def _start(self) -> None:
        with self._generators.in_use():
            self._stream = iter(self.loader.dataset)
        self._held = {}
        self._oldest, self._read, self.end = 0, 0, None


def data_of(trainer: Any) -> Data:
    args = trainer.args
    with _Generators(args.seed).in_use():
        loader = trainer.get_train_dataloader()
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler:
        what = "no batch size" if batches is None else f"the batch sampler {type(batches).__name__}"
        raise unsupported(f"a training loader with {what}", "Use a sampler of single examples.")
    kind = Streamed if isinstance(loader.dataset, IterableDataset) else Indexed
    data = kind(loader, batches.batch_size, args.seed if args.data_seed is None else args.data_seed)
    if data.length == 0:
        raise ValueError("train_dataset does not have enough examples for one batch.")
    return data
