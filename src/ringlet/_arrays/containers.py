"""Takes apart, and puts together again, the containers that trees are made of."""

import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ringlet._arrays.frameworks import is_instance

MAX_DEPTH = 64


def is_portable_key(key: object) -> bool:
    """Whether `key` reads the same in every process."""
    if isinstance(key, tuple):
        return all(map(is_portable_key, key))
    return key is None or isinstance(key, str | int | float | bytes)


def sorted_keys(keys: Iterable[Any]) -> list[Any]:
    """An order that does not depend on the order of insertion."""
    listed = list(keys)
    if set(map(type, listed)) not in ({str}, {int}):
        for key in listed:
            if not is_portable_key(key):
                raise TypeError(f"has a key of type {type(key).__name__}. Use strings or integers as keys")
        return sorted(listed, key=repr)
    return sorted(listed)


def is_custom_pytree(node: Any) -> bool:
    trees = sys.modules.get("jax.tree_util")
    if trees is None or node is None or isinstance(node, list | tuple | Mapping):
        return False
    return not trees.all_leaves([node])


def _leaves_by_name(node: Any, named: dict[str, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Adds a pytree's leaves to `named`, in JAX's order and under their dotted paths."""
    trees = sys.modules["jax.tree_util"]
    if trees.all_leaves([node]):
        name = ".".join(path)
        while name in named:
            name += "#"
        named[name] = node
        return named
    below, structure = trees.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    keys = [key for (key,), _ in below]
    names = [str(getattr(key, "name", getattr(key, "key", getattr(key, "idx", key)))) for key in keys]
    if len(keys) > 1 and isinstance(keys[0], trees.FlattenedIndexKey):
        # A class that was registered without keys mostly keeps its children's names as its static data.
        static = structure.node_data()[1]
        if isinstance(static, list | tuple) and list(map(type, static)) == [str] * len(keys):
            names = list(static) if len(set(static)) == len(keys) else names
    for name, (_, child) in zip(names, below, strict=True):
        _leaves_by_name(child, named, (*path, name))
    return named


def children(node: Any, *, by_name: bool = True) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """The keys and values of a list, tuple, mapping or registered JAX pytree; None for anything else.

    A custom pytree's values are its leaves. Without `by_name`, their keys are positions.
    """
    if isinstance(node, list | tuple):
        return range(len(node)), tuple(node)
    if isinstance(node, Mapping):
        keys = sorted_keys(node)
        return keys, [node[key] for key in keys]
    if is_custom_pytree(node):
        leaves = _leaves_by_name(node, {})
        return children(leaves if by_name else list(leaves.values()))
    return None


def with_children(node: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    """A new container like `node`, given the keys that `children` returned and other values."""
    if isinstance(node, list):
        return list(values)
    if isinstance(node, tuple):
        return node._make(values) if hasattr(node, "_make") else tuple(values)
    items = dict(zip(keys, values, strict=True))
    if not isinstance(node, Mapping):
        ordered = values if 0 in items else [items[name] for name in _leaves_by_name(node, {})]
        return sys.modules["jax.tree_util"].tree_structure(node).unflatten(ordered)
    if isinstance(node, dict):
        # A copy keeps the class, the order and attributes such as a default factory.
        result = dict(node) if is_instance(node, "mlx.nn", "Module") else copy.copy(node)
        for key, value in items.items():
            result[key] = value
        return result
    try:
        return type(node)(items)  # type: ignore[call-arg]
    except TypeError:
        return items
