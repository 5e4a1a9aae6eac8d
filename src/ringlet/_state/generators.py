"""Random generators, which have a state but no `state_dict`."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

from ringlet._arrays.frameworks import is_instance
from ringlet._state.stateful import Namer, Stateful


class _Access(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


_ACCESS = {
    ("random", "Random"): _Access(random.Random.getstate, random.Random.setstate),
    ("numpy.random", "Generator"): _Access(
        lambda it: it.bit_generator.state, lambda it, s: setattr(it.bit_generator, "state", s)
    ),
    ("numpy.random", "RandomState"): _Access(
        lambda it: it.get_state(legacy=False), lambda it, s: it.set_state(s)
    ),
    ("torch", "Generator"): _Access(lambda it: it.get_state(), lambda it, state: it.set_state(state)),
}


class Generator(Stateful):
    def __init__(self, owner: Any, access: _Access) -> None:
        self.owner, self._access = owner, access

    def read(self, namer: Namer | None) -> Any:
        return self._access.read(self.owner)

    def write(self, state: Any) -> None:
        self._access.write(self.owner, state)

    def facts(self, tree: Any) -> dict[str, str]:
        return {".__class__": type(getattr(self.owner, "bit_generator", self.owner)).__name__}


def generator(value: Any) -> Generator | None:
    return next((Generator(value, how) for kind, how in _ACCESS.items() if is_instance(value, *kind)), None)
