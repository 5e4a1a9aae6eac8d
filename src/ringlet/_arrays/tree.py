"""The arrays of one operation, as a flat list of host arrays."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ringlet._arrays.adapter import NUMPY, Adapter
from ringlet._arrays.containers import MAX_DEPTH, children, with_children
from ringlet._arrays.frameworks import adapter_for
from ringlet._dtypes import Array
from ringlet._text import printable

if TYPE_CHECKING:
    from ringlet._arrays.staging import Staging


class Tree:
    """Host arrays for the leaves of a value. Its methods may run on any one thread.

    Write `targets` only once all `sources` have been read, since they are mostly the same memory. A leaf
    that appears twice, as tied weights do, is then simply given its result twice.

    This class serves a lone array whose memory is used as it is.
    """

    __slots__ = ("_adapter", "_value", "sources", "targets")

    sources: list[Array]
    targets: list[Array]  # Empty unless `write` was asked for.
    _value: Any
    _adapter: Any

    @property
    def layout(self) -> tuple[str, ...]:
        """The path of each leaf, such as `['layer'][0]`."""
        return ("",)

    @property
    def tied(self) -> bool:
        """Whether `finish` and `rebuild` are unsafe while another thread computes on a leaf's device."""
        return False

    def finish(self) -> Any:
        """The result, once `targets` are written: the value itself, unless a leaf is immutable."""
        if self._adapter is not NUMPY and self.targets:
            self._adapter.mark_written(self._value)
        return self._value

    def rebuild(self, arrays: Sequence[Array]) -> Any:
        """A value of the same structure, frameworks and devices, which takes over `arrays` as its leaves."""
        (array,) = arrays
        return self._adapter.wrap(array, self._value)

    def release(self) -> None:
        """Give staging back, after which `sources` and `targets` must not be used. May be repeated."""


class _Branch(NamedTuple):
    """A container as it was found. A child is another branch, or None for a leaf."""

    node: Any
    keys: Sequence[Any]
    children: list["_Branch | None"]


class Structure:
    """The leaves of a value, with their paths and adapters, in an order that ignores a dict's own.

    No array is read. Raises TypeError or ValueError, naming the path, for a leaf that is no array.
    """

    def __init__(self, value: Any) -> None:
        self.leaves: list[Any] = []
        self.adapters: list[Adapter] = []
        self.paths: list[str] = []
        self._root = self._collect(value, "", 0)

    def assemble(self, leaves: Iterable[Any]) -> Any:
        """New containers like the value's, with other leaves."""
        return _assemble(self._root, iter(leaves))

    def _collect(self, node: Any, path: str, depth: int) -> _Branch | None:
        if (adapter := adapter_for(node)) is not None:
            self.leaves.append(node)
            self.adapters.append(adapter)
            self.paths.append(path)
            return None
        try:
            if depth == MAX_DEPTH:
                raise ValueError(f"is nested more than {MAX_DEPTH} deep, or contains itself")
            if (parts := children(node)) is None:
                raise TypeError(_why_no_array(node))
        except (TypeError, ValueError) as error:
            raise _at(path, error) from None
        below = [
            self._collect(child, f"{path}[{key!r}]", depth + 1) for key, child in zip(*parts, strict=True)
        ]
        return _Branch(node, parts[0], below)


def _assemble(branch: _Branch | None, leaves: Iterator[Any]) -> Any:
    if branch is None:
        return next(leaves)
    return with_children(branch.node, branch.keys, [_assemble(child, leaves) for child in branch.children])


class _Nested(Tree):
    __slots__ = ("_adapters", "_by_adapter", "_leaves", "_staging", "_structure")

    _staging: "Staging | None"

    def __init__(self, value: Any, write: bool) -> None:
        self._value = value
        self._structure = structure = Structure(value)
        self._leaves, self._adapters = structure.leaves, structure.adapters
        self._staging = None
        self._by_adapter: dict[Adapter, list[Any]] = {}
        for adapter, leaf in zip(self._adapters, self._leaves, strict=True):
            self._by_adapter.setdefault(adapter, []).append(leaf)
        immutable = [adapter for adapter in self._by_adapter if not adapter.mutable]
        for adapter in immutable:
            # Whatever is wrong with a leaf comes up again below, where its path is known.
            with contextlib.suppress(TypeError, ValueError):
                adapter.evaluate(self._by_adapter[adapter])
        views: list[Any] = []
        try:
            for adapter, leaf in zip(self._adapters, self._leaves, strict=True):
                views.append(adapter.view(leaf, write))
        except (TypeError, ValueError) as error:
            raise _at(structure.paths[len(views)], error) from None
        if staged := [index for index, view in enumerate(views) if view is None]:
            from ringlet._arrays.staging import Staging

            self._staging = Staging([self._leaves[index] for index in staged])
            for index, array in zip(staged, self._staging.arrays, strict=True):
                views[index] = array
        self.sources = views
        self.targets = views if write else []
        if write and immutable:
            self.targets = [
                view if adapter.mutable else np.empty(view.shape, view.dtype)
                for adapter, view in zip(self._adapters, views, strict=True)
            ]

    @property
    def layout(self) -> tuple[str, ...]:
        return tuple(self._structure.paths)

    @property
    def tied(self) -> bool:
        return self._staging is not None and any(map(is_tied_to_thread, self._leaves))

    def finish(self) -> Any:
        try:
            if not self.targets:
                return self._value
            if self._staging is not None:
                self._staging.copy_back()
            for adapter in self._by_adapter:
                adapter.mark_written(self._by_adapter[adapter])
            if all(adapter.mutable for adapter in self._by_adapter):
                return self._value
            results = (
                leaf if adapter.mutable else adapter.wrap(target, leaf)
                for adapter, leaf, target in zip(self._adapters, self._leaves, self.targets, strict=True)
            )
            return self._structure.assemble(results)
        finally:
            self.release()

    def rebuild(self, arrays: Sequence[Array]) -> Any:
        try:
            with contextlib.nullcontext() if self._staging is None else self._staging.on_streams():
                results = [
                    adapter.wrap(array, leaf)
                    for adapter, leaf, array in zip(self._adapters, self._leaves, arrays, strict=True)
                ]
            return self._structure.assemble(results)
        finally:
            self.release()

    def release(self) -> None:
        staging, self._staging = self._staging, None
        if staging is not None:
            staging.release()


def is_tied_to_thread(x: Any) -> bool:
    """Whether `x` is an array that only the threads of the program may touch, such as a tensor on MPS."""
    return (adapter := adapter_for(x)) is not None and adapter.is_tied_to_thread(x)


def _why_no_array(value: object) -> str:
    if isinstance(value, int | float | complex | np.generic):
        return "is a number, not an array. Wrap it in one, as in numpy.array(number)"
    if value is None:
        return "is None, not an array. Leave it out, or pass zeros in its place"
    return (
        f"is of type {type(value).__name__}. "
        "Pass a dense NumPy, torch, MLX or JAX array, or lists, tuples and dicts of them"
    )


def _at(path: str, error: Exception) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"x{printable(path)} {error}.")


def flatten(x: Any, *, write: bool) -> Tree:
    """Find the arrays in `x`, evaluate them and, if they are on a GPU, copy them to the host.

    Raises TypeError or ValueError, naming the leaf, for what is no dense array or, with `write`, cannot hold
    a result. `x` is then unchanged.
    """
    return lone(x, write) or _Nested(x, write)


def lone(x: Any, write: bool) -> Tree | None:
    """`flatten`, if `x` is one mutable array in host memory."""
    adapter = adapter_for(x)
    try:
        view = adapter.view(x, write) if adapter and adapter.mutable else None
    except (TypeError, ValueError) as error:
        raise _at("", error) from None
    if view is None:
        return None
    tree = Tree()
    tree._value, tree._adapter = x, adapter
    tree.sources = views = [view]
    tree.targets = views if write else []
    return tree
