"""One epoch's links, and the running of operations over them."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, Protocol

from ringlet import _kernels
from ringlet._collectives.errors import LinkBroken, SignatureDiffers
from ringlet._collectives.plan import (
    AWAITED,
    SEGMENT,
    TRAFFIC,
    WAITED,
    WINDOW,
    Builder,
    Place,
    Plan,
    new_counters,
    table,
)
from ringlet._collectives.python_executor import PythonExecutor
from ringlet._collectives.workspace import Workspace
from ringlet._dtypes import Array
from ringlet._network.security.session import Session

CACHED_PLANS = 512
CACHED_PLAN_BYTES = 8 << 20

Check = Callable[[int, float], None]


class Runnable(Protocol):
    signature: int

    def run(self, comm: "Communicator") -> int: ...


class NativeExecutor:
    """The executor in C. It runs the same plans as the one in Python, and speaks the same bytes."""

    def __init__(self, native: ModuleType, counters: "array[int]", encrypt: bool, check: Check) -> None:
        state = native.new_executor(counters, encrypt, LinkBroken, SignatureDiffers)
        self.run: Callable[..., int] = partial(native.run_plan, state, check)
        self._add_link = partial(native.add_link, state)
        self._sessions: list[Session] = []  # a collected socket would close the descriptor that C has

    def link(self, rank: int, session: Session) -> None:
        self._sessions.append(session)
        self._add_link(rank, session.for_c())


def executor_name() -> str:
    """Which executor runs: "c", or "python" if there is no extension."""
    return "python" if _kernels.native is None else "c"


class Communicator:
    """Runs one operation at a time, on the calling thread. After any exception it must not be used again.

    `connect(ranks)` supplies sessions the first time that a plan needs them. They stay the caller's: it
    closes them, but only once no run is in progress. `check(rank, idle_seconds)` is called every 50 ms of a
    run, with the rank being waited for (or -1) and the time since a byte moved; it raises to stop the run.
    Beside a busy Python thread, and only while bytes move, the calls may be up to 250 ms apart.
    `interface(rank)` names the interface that a connection leaves by, or is empty. Members on one
    machine give the same `machine`, unless it is empty.
    """

    def __init__(
        self,
        members: Sequence[str],
        rank: int,
        order: Sequence[int],
        workspace: Workspace,
        *,
        encrypt: bool,
        connect: Callable[[Sequence[int]], Sequence[Session]],
        check: Check,
        interface: Callable[[int], str] = lambda rank: "",
        machine: str = "",
        segment: int = SEGMENT,
        window: int = WINDOW,
        native: bool = True,
    ) -> None:
        self.members = tuple(members)
        self.rank = rank
        self.size = len(self.members)
        self.workspace = workspace
        self.machine = machine or self.members[rank]
        self.place = Place(rank, tuple(order), segment, window)
        # The memory that all members map: empty until it is needed, and None if they can have none.
        self.common: memoryview | None = None
        self._connect, self._interface = connect, interface
        self._counters = new_counters(self.size)
        self._executor = (
            NativeExecutor(_kernels.native, self._counters, encrypt, check)
            if native and _kernels.native
            else PythonExecutor(self._counters, encrypt, check)
        )
        self._linked: set[int] = set()
        self._plans: dict[Hashable, Plan] = {}
        self._plan_bytes = 0
        self._number = self._signature = self._flags = 0
        self._first = True

    def execute(self, operation: Runnable, number: int, flags: int) -> tuple[int, int]:
        """Returns the length of the result in the workspace, and the OR of all members' flags.

        Raises `LinkBroken`, `SignatureDiffers`, or whatever `connect` or `check` raises.
        """
        self._number = number
        self._signature = operation.signature
        self._flags = flags
        self._first = True
        return operation.run(self), self._flags

    def sent(self, rank: int) -> int:
        """Bytes written to the link of `rank`. Like the three below, safe from any thread at any time."""
        return self._counters[TRAFFIC + 2 * rank]

    def received(self, rank: int) -> int:
        return self._counters[TRAFFIC + 2 * rank + 1]

    def awaited(self) -> int:
        """The rank whose bytes are awaited now, or -1."""
        return self._counters[AWAITED]

    @property
    def waited(self) -> float:
        """Seconds spent so far waiting for the first record of operations: for peers, not for the network."""
        return self._counters[WAITED] / 1e9

    def interfaces(self, ranks: Sequence[int]) -> list[str]:
        """For operations: where the links to `ranks` leave. Those members must be opening theirs too."""
        if unlinked := set(ranks) - self._linked:
            self._link(sorted(unlinked))
        return list(map(self._interface, ranks))

    def settle(self, both_ways: bool, machines: tuple[tuple[int, ...], ...]) -> None:
        self.place = replace(self.place, both_ways=both_ways, machines=machines)
        self._plans, self._plan_bytes = {}, 0

    def plan(self, schedule: Callable[..., None], *arguments: Any) -> Plan:
        """For operations: the plan that `schedule(builder, *arguments)` writes, cached by those arguments."""
        key = (schedule, arguments)
        plan = self._plans.get(key)
        if plan is None:
            builder = Builder(self.place)
            schedule(builder, *arguments)
            plan = builder.finish()
            self._plan_bytes += _footprint(plan)
            while self._plans and (len(self._plans) >= CACHED_PLANS or self._plan_bytes > CACHED_PLAN_BYTES):
                self._plan_bytes -= _footprint(self._plans.pop(next(iter(self._plans))))
            self._plans[key] = plan
        return plan

    def run(
        self,
        plan: Plan,
        inputs: Sequence[Array] = (),
        extras: tuple[memoryview, ...] = (),
        weights: Sequence[float] | None = None,
    ) -> int:
        """For operations: run one plan, and return how much of RESULT the plan covers.

        `extras` are contiguous. `weights`, by rank, replace the equal ones behind the plan's `Merge` rows.
        """
        if not plan.peers <= self._linked:
            self._link(sorted(plan.peers - self._linked))
        coefficients = plan.coefficients if weights is None else table(plan.rows, weights)
        buffers = [*self.workspace.reserve(plan.result_bytes, plan.staging_bytes), *extras]
        self._flags = self._executor.run(
            plan, coefficients, buffers, inputs, self._number, self._signature, self._flags, self._first
        )
        self._first = False
        return plan.result_bytes

    def bind(self, plan: Plan) -> Callable[..., int] | None:
        """The executor, lacking only what differs between runs of `plan`. None unless its links are open."""
        buffers = self.workspace.reserve(plan.result_bytes, plan.staging_bytes)
        bound = partial(self._executor.run, plan, plan.coefficients, buffers)
        return bound if plan.peers <= self._linked else None

    def _link(self, ranks: Sequence[int]) -> None:
        for rank, session in zip(ranks, self._connect(ranks), strict=True):
            if session.sock.fileno() < 0:
                raise LinkBroken(rank, "the connection was closed")
            self._executor.link(rank, session)
            self._linked.add(rank)


def _footprint(plan: Plan) -> int:
    return len(plan.outbound) + len(plan.inbound)
