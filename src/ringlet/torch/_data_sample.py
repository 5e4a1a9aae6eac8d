"""A few examples of a data set, in a form that is equal on machines that hold the same data.

Each example is read twice with the random generators seeded, so that augmentation repeats. A field that still
varies is left out. Afterwards the generators are as they were.
"""

import contextlib
import functools
import hashlib
import random
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch.utils.data

from ringlet._training.loop.fingerprint import portable

EXAMPLES = 16
# How far to look into an example for fields, and into a data set for generators.
_DEPTH, _WIDTH = 6, 32
_WORKER_OPTIONS = ("worker_init_fn", "multiprocessing_context", "timeout")


def sample(dataset: Any, length: int, options: Mapping[str, Any]) -> dict[str, bytes]:
    """A digest for each field. `options` are the loader's. An error is left for training to meet."""
    indices = sorted({(length - 1) * number // (EXAMPLES - 1) for number in range(EXAMPLES)})
    try:
        if not options.get("num_workers"):
            return _read(dataset, indices)
        # A file that the data set opened here on first use would be shared by all the workers forked later.
        passed = {name: options[name] for name in _WORKER_OPTIONS if name in options}
        read = functools.partial(_read_in_worker, indices)
        (fields,) = torch.utils.data.DataLoader(
            dataset, batch_sampler=[[]], num_workers=1, collate_fn=read, generator=torch.Generator(), **passed
        )
        return dict(fields)
    except Exception:
        return {}


def _read_in_worker(indices: list[int], empty_batch: object) -> dict[str, bytes]:
    worker = torch.utils.data.get_worker_info()
    assert worker is not None
    return _read(worker.dataset, indices)


def _read(dataset: Any, indices: list[int]) -> dict[str, bytes]:
    first, second = _read_once(dataset, indices), _read_once(dataset, indices)
    return {name: digest for name, digest in first.items() if second.get(name) == digest}


def _read_once(dataset: Any, indices: list[int]) -> dict[str, bytes]:
    fields: dict[str, bytes] = {}
    with contextlib.ExitStack() as restore:
        for generator in (random, np.random, torch.default_generator, *_generators(dataset, _DEPTH, set())):
            _seed(generator, restore)
        for index in indices:
            for name, data in _named_bytes(dataset[index], "", _DEPTH):
                fields[name] = hashlib.sha256(fields.get(name, b"") + data).digest()
    return fields


def _seed(generator: Any, restore: contextlib.ExitStack) -> None:
    if isinstance(generator, torch.Generator):
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(0)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        restore.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(0).state
    elif hasattr(generator, "getstate"):
        restore.callback(generator.setstate, generator.getstate())
        generator.seed(0)
    else:
        restore.callback(generator.set_state, generator.get_state())
        generator.seed(0)


def _generators(owner: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """Those that a data set or its transforms keep."""
    if id(owner) in seen or isinstance(owner, type | ModuleType):
        return
    seen.add(id(owner))
    if type(owner) in (random.Random, np.random.RandomState, np.random.Generator, torch.Generator):
        yield owner
    elif depth:
        held = owner if isinstance(owner, list | tuple | dict) else getattr(owner, "__dict__", ())
        if held is not owner or len(held) <= _WIDTH:
            for child in held.values() if isinstance(held, dict) else held:
                yield from _generators(child, depth - 1, seen)


def _named_bytes(value: Any, name: str, depth: int) -> Iterator[tuple[str, bytes]]:
    if isinstance(value, str):
        yield name, (value if len(value.split()) > 1 else portable(value)).encode(errors="replace")
    elif isinstance(value, bytes):
        yield name, value
    elif isinstance(value, torch.Tensor):
        wide = value.detach().cpu().to_dense()
        yield name, _summary((wide.double() if wide.is_floating_point() else wide).numpy())
    elif isinstance(value, int | float) or hasattr(value, "__array_interface__"):
        yield name, _summary(np.asarray(value))
    elif depth and isinstance(value, list):  # Such as tokens, whose number varies: they are one field.
        for child in value:
            yield from _named_bytes(child, name, depth - 1)
    elif depth:
        parts = dict(enumerate(value)) if isinstance(value, tuple) else getattr(value, "__dict__", {})
        for key, child in list((value if isinstance(value, Mapping) else parts).items())[:_WIDTH]:
            yield from _named_bytes(child, f"{name}[{key!r}]", depth - 1)


def _summary(array: np.ndarray[Any, Any]) -> bytes:
    if array.dtype.kind not in "fc":
        return b"" if array.dtype.hasobject else array.tobytes()
    # Processors round a transform's last bit differently. These sums cannot cancel, so four digits hold.
    values = np.nan_to_num(array.real.astype(np.float64).ravel(), posinf=0, neginf=0)
    total = (np.abs(values) * np.where(values < 0, 0.5, 1)) @ (1 + np.arange(values.size) % 7)
    return f"{array.shape} {total:.3e}".encode()
