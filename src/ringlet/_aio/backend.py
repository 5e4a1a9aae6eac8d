"""What both backends share: one ring, formed once, and its operations as coroutines."""

import array
import asyncio
import concurrent.futures
import contextlib
import functools
import mmap
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from types import TracebackType
from typing import Any, Self, SupportsFloat, TypeVar

import numpy as np

from ringlet._api import Group, new_loop
from ringlet._collectives.compression import Compression
from ringlet._dtypes import Array
from ringlet._errors import RingletError
from ringlet._group.collectives import dispatcher_of
from ringlet._group.engine import Engine
from ringlet._group.future import Future
from ringlet._membership.view import Terms
from ringlet._network.tasks import in_thread
from ringlet._node.formation import form
from ringlet._node.member import Member
from ringlet._node.node import NodeOptions
from ringlet._settings import Settings
from ringlet._telemetry.stats import Metrics
from ringlet._topology.cluster import ClusterTopology
from ringlet._training.loop.loop import Step

T = TypeVar("T")
B = TypeVar("B", bound="Backend")


class Backend:
    """Owns an engine, and the group that is formed on it. Its methods run on the program's event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._group: Group | None = None
        self._forming: concurrent.futures.Future[None] | None = None
        self._closing: concurrent.futures.Future[None] | None = None
        self._lock = threading.Lock()
        # It is fair, so operations that had to wait for the ring start in call order.
        self._order = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._engine.hurry_on_interrupt():
            await asyncio.wrap_future(self._close(error))

    @property
    def is_ring_ready(self) -> bool:
        """Whether the ring has formed with this node in it, and can still run operations."""
        if not (self._group and self._group.admitted):
            return False
        runner = dispatcher_of(self._group).runner("is_ring_ready")
        if runner.stopped or runner.membership.ended:
            return False
        return runner.membership.terms.elastic or not runner.membership.leavers

    @property
    def rank(self) -> int:
        """Until the ring has formed, this and `world_size` are what the present peers would give."""
        return self._group.rank if self._group and self._group.admitted else self.topology.local_rank

    @property
    def world_size(self) -> int:
        return len(self.members)

    @property
    def members(self) -> tuple[Member, ...]:
        """In rank order, as of the last completed operation."""
        return self._group.members if self._group and self._group.admitted else tuple(self.topology.nodes)

    @property
    def topology(self) -> ClusterTopology:
        return self._engine.topology()

    async def establish_ring(self) -> None:
        """Form the ring, or a new one if a fixed ring has lost a member. Raises `JoinTimeout`.

        Tasks that call it together share one attempt, which goes on if one of them is cancelled.
        """
        await self._ring(again=True)

    async def all_reduce(
        self,
        buffer: T,
        op: str = "sum",
        *,
        weight: SupportsFloat | None = None,
        compression: Compression | None = None,
    ) -> T:
        """As `Group.all_reduce`. A writable byte buffer is read as float32.

        Cancelling an operation leaves the group, and returns once `buffer` is wholly old or wholly new.
        """
        floats = as_array(buffer)
        x: Any = buffer if floats is None else floats
        result: T = await self._run(
            lambda g: g.all_reduce_async(x, op, weight=weight, compression=compression)
        )
        return result if floats is None else buffer

    async def barrier(self) -> None:
        await self._run(Group.barrier_async)

    async def steps(
        self,
        count: int,
        state: Mapping[str, Any] | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 100,
        drift_every: int | None = 100,
        save_frozen: bool = True,
    ) -> AsyncIterator[Step]:
        """As `Group.steps`, for `async for`. Cancelling it between two steps closes the backend."""
        group = await self._ring()
        loop = new_loop(group, count, state, checkpoint, checkpoint_every, drift_every, save_frozen)
        try:
            step = await finished(in_thread(loop.enter), self._close)
            while step is not None:
                yield step
                step = await finished(in_thread(functools.partial(loop.finish, step)), self._close)
        finally:
            loop.close()

    def metrics_snapshot(self) -> Metrics:
        return self._engine.stats.snapshot()

    async def close(self) -> None:
        """As `Group.close`. It may be called again."""
        await self.__aexit__(None, None, None)

    def _terms(self) -> Terms:
        raise NotImplementedError

    def _check_formation(self) -> None:
        """Called now and then while the ring forms. Raises to give up."""

    def _closed(self) -> None:
        """Called once the node has closed."""

    def _require_open(self) -> None:
        if self._closing is not None:
            raise RingletError("the backend is closed")

    async def _ring(self, *, again: bool = False) -> Group:
        with self._lock:
            self._require_open()
            idle = self._forming is None or self._forming.done()
            broken = again and not self.is_ring_ready and not self._engine.node.settings.elastic
            if idle and (self._group is None or broken):
                self._forming = in_thread(functools.partial(self._form, self._terms()))
            forming = self._forming
        assert forming is not None
        if not forming.done():
            await asyncio.wrap_future(forming)
        forming.result()
        assert self._group is not None
        return self._group

    def _form(self, terms: Terms) -> None:
        engine = self._engine
        if (group := self._group) is not None:
            self._group = None
            dispatcher_of(group).leave(0.0)
            engine.leave(engine.node.memberships(), engine.node.settings.timeout)
            dispatcher_of(group).attach(None)

        def check() -> None:
            self._require_open()
            self._check_formation()

        form(engine.node, terms, engine.node.settings.timeout, check)
        self._group = Group(engine)

    async def _run(self, start: Callable[[Group], Future[T]]) -> T:
        async with self._order:
            group = await self._ring()
            future = start(group)
        return await finished(future, dispatcher_of(group).runner("an operation").abandon)

    def _close(self, error: BaseException | None) -> concurrent.futures.Future[None]:
        hurry = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)

        def close() -> None:
            if self._forming is not None:
                concurrent.futures.wait([self._forming])
            try:
                if self._group is None:
                    self._engine.close(hurry=hurry)
                else:
                    dispatcher_of(self._group).close(error, finish=error is None)
            finally:
                self._closed()

        if hurry:
            self._engine.hurry()
        with self._lock:
            self._closing = self._closing or in_thread(close)
            return self._closing


async def started(settings: Settings, options: NodeOptions, make: Callable[[Engine], B]) -> B:
    """Start a backend's engine off the event loop. If the caller is cancelled, it is closed again."""
    made: list[B] = []
    try:
        starting = in_thread(lambda: Engine(settings, options, lambda engine: made.append(make(engine))))
        await finished(starting, lambda cause: None)
    except asyncio.CancelledError:
        for backend in made:
            backend._engine.close(hurry=True)
        raise
    return made[0]


async def finished(future: concurrent.futures.Future[T], on_cancel: Callable[[BaseException], object]) -> T:
    """If the caller is cancelled, `on_cancel` must end the work. The cancellation goes on after that."""
    try:
        return await _awaitable(future)
    except asyncio.CancelledError as cancellation:
        if not future.done():
            on_cancel(cancellation)
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError, Exception):
                await _awaitable(future)
        raise


def _awaitable(future: concurrent.futures.Future[T]) -> Awaitable[T]:
    return future if isinstance(future, Future) else asyncio.wrap_future(future)


def as_array(buffer: object) -> Array | None:
    """A view of `buffer` if it is raw memory, or None if it should be an array already."""
    if not isinstance(buffer, bytes | bytearray | memoryview | mmap.mmap | array.array):
        return None
    view = memoryview(buffer)
    if view.readonly:
        raise TypeError(f"all_reduce works in place, and this {type(buffer).__name__} is read-only")
    if view.format not in ("B", "b", "c"):
        return np.asarray(view)
    if not view.c_contiguous:
        raise ValueError("a byte buffer is read as float32, so it must be contiguous")
    if view.nbytes % 4:
        raise ValueError(
            f"a byte buffer is read as float32, but its length, {view.nbytes}, is no multiple of 4"
        )
    floats = np.frombuffer(view, np.float32)
    if not floats.flags.aligned:
        raise ValueError("a byte buffer is read as float32, but this one is misaligned (not aligned to 4)")
    return floats
