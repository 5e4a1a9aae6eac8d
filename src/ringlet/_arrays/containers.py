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


def children(node: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """The keys and values of a list, tuple, mapping or registered JAX pytree; None for anything else."""
    if isinstance(node, list | tuple):
        return range(len(node)), tuple(node)
    if isinstance(node, Mapping):
        keys = sorted_keys(node)
        return keys, [node[key] for key in keys]
    trees = sys.modules.get("jax.tree_util")
    if trees is not None and node is not None and not trees.all_leaves([node]):
        leaves = trees.tree_leaves(node)
        return range(len(leaves)), leaves
    return None


def with_children(node: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    """A new container like `node`, given the keys that `children` returned and other values."""
    if isinstance(node, list):
        return list(values)
    if isinstance(node, tuple):
        return node._make(values) if hasattr(node, "_make") else tuple(values)
    if not isinstance(node, Mapping):
        return sys.modules["jax.tree_util"].tree_structure(node).unflatten(values)
    items = dict(zip(keys, values, strict=True))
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
