"""A data loader whose workers can read ahead in an elastic group."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, cast

import torch.utils.data

from ringlet._training.data.sampler import Sampler, dealer_of
from ringlet.torch._data_sample import sample


class _Forecast:
    batches: Iterator[list[int]]  # Replaced before each iteration, since torch keeps its batch sampler.

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches


class DataLoader:
    """Loads the batches of a `ringlet.Sampler`: call `next(loader)` once in each step.

    `options` are those of torch's DataLoader, such as `num_workers` and `collate_fn`. Workers read ahead as
    if the members will stay the same. When they do not, what was read ahead is dropped, so a batch is always
    the one that `sampler.batch()` names. Outside a step, or twice in one, `next` raises RuntimeError.
    """

    __module__ = "ringlet.torch"

    def __init__(
        self, dataset: torch.utils.data.Dataset[Any], sampler: Sampler | None = None, **options: Any
    ) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"{type(dataset).__name__} is a stream, and a Sampler deals out indices. Give each member a "
                "shard of its own, read it with torchdata's StatefulDataLoader, and put that in the state as "
                "ringlet.Local(loader). 'Streaming data' in docs/guides/loop.md has the program."
            )
        self._dealer = dealer_of(sampler)
        if not options.get("in_order", True):
            raise ValueError("in_order=False would give a step another step's batch.")
        options.setdefault("persistent_workers", options.get("num_workers", 0) > 0)
        self._wanted = iter(cast(Sampler, sampler))
        self._forecast = _Forecast()
        self._loader = torch.utils.data.DataLoader(dataset, batch_sampler=self._forecast, **options)
        self._expected: Iterator[list[int]] = iter(())
        self._loaded: Iterator[Any] = iter(())
        self._dealer.data_samples.append(functools.partial(sample, dataset, self._dealer.length, options))

    def __iter__(self) -> "DataLoader":
        return self

    def __next__(self) -> Any:
        try:
            if next(self._wanted) != next(self._expected, None):
                self._forecast.batches, self._expected = itertools.tee(self._dealer.forecast())
                next(self._expected)
                self._loaded = iter(self._loader)
            return next(self._loaded)
        except BaseException:
            # After a timeout or an interrupt, it is unknown which batch torch would give next.
            self._expected = iter(())
            raise
