"""The operations of a group, as the user calls them."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat, TypeVar

from numpy import ndarray

from ringlet import _collectives
from ringlet._arrays import Tree, flatten, lone
from ringlet._collectives import Operation
from ringlet._collectives.compression import CompressedAllReduce, Compression
from ringlet._group.dispatcher import Dispatcher, Refit
from ringlet._group.future import Future
from ringlet._group.point_to_point import Transfer
from ringlet._node.member import Member
from ringlet._text import printable

T = TypeVar("T")


class ReduceOp(enum.StrEnum):
    """The reductions. Their names in lower case are accepted too."""

    SUM = "sum"
    MEAN = "mean"
    MIN = "min"
    MAX = "max"
    PROD = "prod"


class Collectives:
    """Every member must make the same collective calls in the same order.

    `x` is an array (NumPy, torch, MLX or JAX) or nested lists, tuples and dicts of arrays. When a call raises
    a `RingletError`, `x` is unchanged. Each call has an `_async` twin that returns a `Future`; `x` must be
    left alone until that is done.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    @property
    def rank(self) -> int:
        """This member's place in `members`. In an elastic group it can change with each operation."""
        return self._dispatcher.runner("rank").members.index(self._dispatcher.node.id)

    @property
    def size(self) -> int:
        return len(self._dispatcher.runner("size").members)

    @property
    def members(self) -> tuple[Member, ...]:
        """In rank order, as of the last completed operation: they are the ones who contributed to it."""
        return self._dispatcher.members()

    def all_reduce(
        self,
        x: T,
        op: str = "sum",
        *,
        weight: SupportsFloat | None = None,
        compression: Compression | None = None,
    ) -> T:
        """Combine `x` over all members by `sum`, `mean`, `min`, `max` or `prod`. All get the same bits.

        Works in place and returns `x`; immutable arrays come back as new ones. `weight` makes a mean
        weighted, and a zero total raises `ValueError` everywhere.
        """
        dispatcher, key = self._dispatcher, None
        if weight is None and compression is None and isinstance(op, str):
            array: Any = x
            tree = None
            # The usual array needs no tree, which would add much to a small call.
            if (type(x) is ndarray and array.flags.carray) or (tree := lone(x, True)):
                array = tree.sources[0] if tree else array
                prepared = dispatcher.repeats.get(key := (op, array.shape, array.dtype))
                if prepared is not None and dispatcher.repeat(prepared, array):
                    return tree.finish() if tree else x
        operation, tree = prepare_all_reduce(x, op, weight, compression)
        operation.repeat_key = key
        result: T = dispatcher.run(operation, tree)
        return result

    def all_reduce_async(
        self,
        x: T,
        op: str = "sum",
        *,
        weight: SupportsFloat | None = None,
        compression: Compression | None = None,
    ) -> Future[T]:
        return self._dispatcher.submit(*prepare_all_reduce(x, op, weight, compression))

    def broadcast(self, x: T, root: int = 0) -> T:
        """Give every member the `x` of rank `root`, in place. Raises `PeerLost` if the root is lost first."""
        result: T = self._dispatcher.run(*_prepare(x, True, _collectives.Broadcast, root))
        return result

    def broadcast_async(self, x: T, root: int = 0) -> Future[T]:
        return self._dispatcher.submit(*_prepare(x, True, _collectives.Broadcast, root))

    def all_gather(self, x: T) -> T:
        """Every member's `x`, stacked on a new first axis in rank order."""
        result: T = self._dispatcher.run(*_prepare(x, False, _collectives.AllGather))
        return result

    def all_gather_async(self, x: T) -> Future[T]:
        return self._dispatcher.submit(*_prepare(x, False, _collectives.AllGather))

    def barrier(self) -> None:
        """Return once every member has called it."""
        self._dispatcher.run(_collectives.Barrier())

    def barrier_async(self) -> Future[None]:
        return self._dispatcher.submit(_collectives.Barrier())

    def reduce_scatter(self, x: T, op: str = "sum") -> T:
        """Cut `x` into `size` equal parts on its first axis, and return the reduction of part `rank`.

        Raises `PeerLost` on all members if one is lost, in an elastic group too.
        """
        result: T = self._dispatcher.run(*self._split(x, _collectives.ReduceScatter, op))
        return result

    def reduce_scatter_async(self, x: T, op: str = "sum") -> Future[T]:
        return self._dispatcher.submit(*self._split(x, _collectives.ReduceScatter, op))

    def all_to_all(self, x: T) -> T:
        """Cut `x` into `size` equal parts on its first axis, and send part r to rank r.

        Returns the parts received, in rank order. Raises `PeerLost` on all members if one is lost.
        """
        result: T = self._dispatcher.run(*self._split(x, _collectives.AllToAll))
        return result

    def all_to_all_async(self, x: T) -> Future[T]:
        return self._dispatcher.submit(*self._split(x, _collectives.AllToAll))

    def send(self, x: object, dst: int, *, tag: int = 0) -> None:
        """Send `x` to rank `dst`, and return once that process has it. Raises `PeerLost` if it is lost.

        Messages with one tag arrive in order, and apart from the order of the collectives.
        """
        Transfer(self._dispatcher, "send", x, dst, tag).run()

    def send_async(self, x: object, dst: int, *, tag: int = 0) -> Future[None]:
        return Transfer(self._dispatcher, "send", x, dst, tag).start()

    def recv(self, x: T, src: int | None, *, tag: int = 0) -> T:
        """Fill `x` with the next message from rank `src`, or from anyone if that is None.

        Raises `MismatchError` if it has other shapes or dtypes, and `PeerLost` if the sender is lost.
        """
        result: T = Transfer(self._dispatcher, "recv", x, src, tag).run()
        return result

    def recv_async(self, x: T, src: int | None, *, tag: int = 0) -> Future[T]:
        """The future's `members` holds the sender."""
        return Transfer(self._dispatcher, "recv", x, src, tag).start()

    def _split(
        self, x: object, collective: Callable[..., Operation], *arguments: object
    ) -> tuple[Operation, Tree, Refit]:
        """Cut `x` for the size when the operation runs. At the call, members can be at different sizes."""
        size = self.size
        operation, tree = _prepare(x, False, collective, *arguments, size)

        def refit() -> Operation:
            if self.size == size:
                return operation
            return collective(tree.sources, tree.layout, *arguments, self.size)

        return operation, tree, refit


def dispatcher_of(group: Collectives) -> Dispatcher:
    """For ringlet's own layers: a public class can have no attribute that programs should not use."""
    return group._dispatcher


def prepare_all_reduce(
    x: object, op: str, weight: SupportsFloat | None, compression: Compression | None
) -> tuple[Operation, Tree]:
    if not isinstance(op, str):
        raise TypeError(f"op must be a ReduceOp or a name such as 'sum', not {printable(repr(op))}")
    if compression is None:
        return _prepare(x, True, _collectives.AllReduce, op, weight)
    return _prepare(x, True, partial(CompressedAllReduce, compression), op, weight)


def _prepare(
    x: object, in_place: bool, collective: Callable[..., Operation], *arguments: object
) -> tuple[Operation, Tree]:
    """A collective that is not `in_place` takes no targets, and returns new arrays."""
    tree = flatten(x, write=in_place)
    try:
        if in_place:
            return collective(tree.sources, tree.targets, tree.layout, *arguments), tree
        return collective(tree.sources, tree.layout, *arguments), tree
    except BaseException:
        tree.release()
        raise
