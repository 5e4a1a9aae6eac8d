"""Objects that hold state of their own, behind one interface."""

import operator
import random
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any

from ringlet._arrays.frameworks import adapter_for, is_instance
from ringlet._participant import participant_of
from ringlet._state.manifest import Keys, notes_in, path_text, walk

#: Gives the name that a tensor has elsewhere in the state, if any.
Namer = Callable[[Any], str | None]


class Stateful:
    """Anything with `state_dict` and `load_state_dict`, for one reading. A path is keys within its state."""

    #: Whether `read` needs the names of tensors, and so must wait until the rest of the state is walked.
    needs_names = False
    #: Whether its tensors name the parameters of optimisers.
    is_module = False
    #: Where a DiLoCo has its outer state.
    _OUTER: Keys = ()

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self, namer: Namer | None) -> Any:
        """The state. Without a `namer`, an optimiser's parameters all go by position."""
        return self.owner.state_dict()

    def write(self, state: Any) -> None:
        """Load a state in the form that `read` gave."""
        self.owner.load_state_dict(state)

    def replace(self, path: Keys, array: Any, state: Any) -> None:
        """Put one array in place ahead of `write`, in the object and in the `state` that `read` gave."""

    def facts(self, tree: Any) -> dict[str, str]:
        """What never changes in training, given the tree of its state. Names continue the object's path."""
        if participant := participant_of(self.owner):
            return {f".{name}": str(fact) for name, fact in participant.facts.items()}
        # A user may rename a class between runs, but one optimiser or schedule cannot load another's state.
        for kind in type(self.owner).__mro__:
            if kind.__module__.startswith(("torch.optim", "mlx.optimizers")):
                return {".__class__": kind.__name__}
        return {}

    def outer_path(self) -> Keys | None:
        """The path of the outer state, if this is a DiLoCo."""
        participant = participant_of(self.owner)
        return self._OUTER if participant and participant.outer_state() is not None else None

    def own_path(self, path: Keys) -> Keys:
        """The path that an array has in the object's own `state_dict`."""
        return path

    def settings(self) -> dict[Keys, Any]:
        """The hyperparameters that the user chose, by path."""
        return {}

    def owns(self, array: Any) -> bool:
        """Whether `array` is known to be the object's own memory, which may be loaded in place."""
        return False

    def is_buffer(self, path: Keys, array_id: int) -> bool:
        """Whether this is something like a running mean, which differs among members on purpose."""
        return False

    def is_frozen(self, path: Keys, array: Any) -> bool:
        return is_instance(array, "torch.nn", "Parameter") and not array.requires_grad


class _Module(Stateful):
    def facts(self, tree: Any) -> dict[str, str]:
        notes = notes_in(tree).items()
        return {path_text(path): str(note) for path, note in notes if "_extra_state" not in str(path[0])}


def _put(tree: Any, path: Keys, value: Any) -> None:
    parent = reduce(operator.getitem, path[:-1], tree)
    if isinstance(parent, dict | list):
        parent[path[-1]] = value


class TorchModule(_Module):
    is_module = True

    def read(self, namer: Namer | None) -> Any:
        try:
            state = self.owner.state_dict(keep_vars=True)
        except TypeError:
            state = self.owner.state_dict()
        # torch keeps the version of each layer's format in an attribute of the dict.
        self._metadata = getattr(state, "_metadata", None)
        return {name: state[name] for name in sorted(state)}

    def write(self, state: Any) -> None:
        state = OrderedDict(state)
        state._metadata = self._metadata
        super().write(state)

    def owns(self, array: Any) -> bool:
        return id(array) in self._parameters or id(array) in self._buffer_keys

    def is_buffer(self, path: Keys, array_id: int) -> bool:
        return array_id in self._buffer_keys or path[0] in self._buffer_keys

    @cached_property
    def _parameters(self) -> set[int]:
        return set(map(id, self.owner.parameters()))

    @cached_property
    def _buffer_keys(self) -> set[int | str]:
        """By id and by name, since a wrapper may rename or detach entries."""
        named = self.owner.named_buffers(remove_duplicate=False)
        return {mark for name, buffer in named for mark in (name, id(buffer))}


class MlxModule(_Module):
    def read(self, namer: Namer | None) -> Any:
        return self.owner.parameters()

    def write(self, state: Any) -> None:
        self.owner.update(state)

    def replace(self, path: Keys, array: Any, state: Any) -> None:
        _put(self.owner, path, array)
        _put(state, path, array)

    def is_buffer(self, path: Keys, array_id: int) -> bool:
        return path[-1] in ("running_mean", "running_var")  # MLX keeps these as frozen parameters.

    def is_frozen(self, path: Keys, array: Any) -> bool:
        return path not in self._trainable and not self.is_buffer(path, id(array))

    @cached_property
    def _trainable(self) -> set[Keys]:
        return {path for path, node in walk(self.owner.trainable_parameters()) if adapter_for(node)}


class MlxOptimizer(Stateful):
    def read(self, namer: Namer | None) -> Any:
        return self.owner.state

    def write(self, state: Any) -> None:
        if is_instance(self.owner, "mlx.optimizers", "MultiOptimizer"):
            for optimizer, part in zip(self.owner.optimizers, state["states"], strict=True):
                MlxOptimizer(optimizer).write(part)
            return
        # A compiled step holds on to this very dict. Assigning it makes the optimiser fill in what it lacks.
        kept = self.owner.state
        kept.clear()
        kept.update(state)
        self.owner.state = kept

    def replace(self, path: Keys, array: Any, state: Any) -> None:
        _put(state, path, array)

    def settings(self) -> dict[Keys, Any]:
        rate = self.owner.state.get("learning_rate")
        if rate is None or "learning_rate" in self.owner._schedulers:
            return {}
        return {("learning_rate",): float(f"{rate.item():.7g}")}


# How to read and how to write the state of each kind of random generator. None has a `state_dict`.
_GENERATORS: dict[tuple[str, str], tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    ("random", "Random"): (random.Random.getstate, random.Random.setstate),
    ("numpy.random", "Generator"): (
        lambda it: it.bit_generator.state,
        lambda it, state: setattr(it.bit_generator, "state", state),
    ),
    ("numpy.random", "RandomState"): (lambda it: it.get_state(legacy=False), lambda it, s: it.set_state(s)),
    ("torch", "Generator"): (lambda it: it.get_state(), lambda it, state: it.set_state(state)),
}


class Generator(Stateful):
    def __init__(self, owner: Any, kind: tuple[str, str]) -> None:
        self.owner, (self._read, self._write) = owner, _GENERATORS[kind]

    def read(self, namer: Namer | None) -> Any:
        return self._read(self.owner)

    def write(self, state: Any) -> None:
        self._write(self.owner, state)

    def facts(self, tree: Any) -> dict[str, str]:
        return {".__class__": type(getattr(self.owner, "bit_generator", self.owner)).__name__}


def generator(value: Any) -> Generator | None:
    return next((Generator(value, kind) for kind in _GENERATORS if is_instance(value, *kind)), None)
