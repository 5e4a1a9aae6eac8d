"""Saying, once, that a job spends most of its time on the wire, and what would help."""

import asyncio
import contextlib
import statistics
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from ringlet._log import log
from ringlet._node.node import Node
from ringlet._telemetry import queries
from ringlet._telemetry.report import Load
from ringlet._telemetry.stats import Stats
from ringlet._wording import worded

_COMMAND_REMEDY = "`ringlet finetune` sends less with --compression auto, or with a larger --batch-size."

SAMPLE_EVERY = 2.0
# The load is that of this many periods, and advice needs at least as many.
RECENT = 5
# Advice looks this far back, to see the computing between bursts of traffic.
HISTORY = 64
MOST = 0.5
# Time in these is a job's start or its waiting, which no setting shortens.
UNAVOIDABLE = ("broadcast", "barrier")
SHARDED = ("all_gather", "reduce_scatter", "all_to_all")
# Those that send an eighth or more.
MILD = ("bf16", "fp16", "int8", "int4")
# Below this an operation costs its round trip rather than its bytes.
SMALL_BYTES = 16 << 10
# These measure the wire, or show it off.
EXEMPT = ("ringlet-bench", "ringlet-demo")


class Period(NamedTuple):
    """At least `SAMPLE_EVERY` seconds, and as many more as it took for an operation to complete."""

    seconds: float
    wire_seconds: float
    operations: int
    input_bytes: int
    sent_bytes: int
    retries: int
    seconds_by_method: Counter[str]

    def since(self, start: "Period") -> "Period":
        return Period(*(total - before for total, before in zip(self, start, strict=True)))  # type: ignore

    @property
    def method(self) -> str:
        return max(self.seconds_by_method, key=self.seconds_by_method.__getitem__, default="")


class Adviser:
    """Runs on the node's thread, so operations pay nothing for it."""

    def __init__(self, node: Node, stats: Stats) -> None:
        self._node, self._stats = node, stats
        self._periods: deque[Period] = deque(maxlen=HISTORY)
        self._start = self._totals()
        self.quiet = node.settings.name.startswith(EXEMPT)

    @property
    def load(self) -> Load:
        recent = list(self._periods)[-RECENT:]
        if (wire := sum(period.wire_seconds for period in recent)) <= 0:
            return Load()
        idle = max(time.monotonic() - self._start.seconds - SAMPLE_EVERY, 0.0)
        share = wire / (sum(period.seconds for period in recent) + idle)
        return Load(min(share, 1.0), round(8 * sum(period.sent_bytes for period in recent) / wire))

    async def run(self) -> None:
        pause = 0
        while True:
            await asyncio.sleep(SAMPLE_EVERY)
            totals = self._totals()
            if not totals.operations:  # The wait for a group is no part of the job.
                self._start = totals
            if totals.operations == self._start.operations:
                continue
            self._periods.append(totals.since(self._start))
            self._start, pause = totals, pause - 1
            if not self.quiet and pause <= 0 and (share := steady_share(self._periods)) > MOST:
                self.quiet, pause = await self._advise(share), RECENT

    def _totals(self) -> Period:
        now, tallies = self._stats.snapshot(), self._stats.by_method.copy()
        methods = Counter({method: tally.seconds for method, tally in tallies.items()})
        counts = now.operations, now.input_bytes, now.sent_bytes, now.retries
        return Period(time.monotonic(), now.wire_seconds, *counts, methods)

    async def _advise(self, share: float) -> bool:
        membership = self._node.membership()
        if membership is None or not membership.others:
            return False
        # A member that is not next to a late one cannot tell its wait from the wire's time. The late one can.
        for member in membership.others:
            if (share := min(share, await self._share_of(member))) <= MOST:
                return False
        advice = worded(program=remedy(_telling(self._periods)), command=_COMMAND_REMEDY)
        log.warning("this job spends %.0f%% of its time on the network. %s", 100 * share, advice)
        return True

    async def _share_of(self, member: str) -> float:
        with contextlib.suppress(OSError):
            with contextlib.closing(await self._node.connector.open(member, queries.KIND, "")) as connection:
                report = (await queries.ask(connection, queries.Describe(), queries.Description)).report
            return report.load.wire_share if report else 0.0
        return 0.0


def _telling(periods: Sequence[Period]) -> list[Period]:
    return [period for period in periods if not period.retries and period.method not in UNAVOIDABLE]


def steady_share(periods: Sequence[Period]) -> float:
    """The share of time on the wire, over all or in a typical period if less. An outage is not typical."""
    if len(periods := _telling(periods)) < RECENT:
        return 0.0
    overall = sum(period.wire_seconds for period in periods) / sum(period.seconds for period in periods)
    return min(overall, statistics.median_low(p.wire_seconds / p.seconds for p in periods), 1.0)


def remedy(periods: Sequence[Period]) -> str:
    method = statistics.mode(period.method for period in periods)
    predict = "`ringlet bench --model-size N --step-time T` predicts what each method gains."
    if method in SHARDED:
        return (
            f"Most of it goes to {method}, as with FSDP or ZeRO, which cannot be compressed. Accumulate more "
            "batches in a step, or if the model fits each machine, replicate it and compress its gradients."
        )
    if statistics.median(period.input_bytes / period.operations for period in periods) < SMALL_BYTES:
        return "Its calls are small, and each costs a round trip: pass a list or dict of arrays to one call."
    auto = (
        'give compression="auto" to ringlet.torch.Averager, with optimizer=, or ringlet.transformers.elastic'
    )
    if method == "all_reduce":
        return (
            f"To send only what the link can hide, {auto}. In other programs, send a quarter: pass "
            f'compression=ringlet.Compression("int8"), or give `ringlet run` --compression int8. {predict}'
        )
    if method in MILD:
        return (
            f"It already compresses with {method}. To send far less, {auto}; or wrap AdamW in "
            f"ringlet.torch.DiLoCo. {predict}"
        )
    return (
        f"It already compresses with {method}, so give each exchange more work to hide behind: accumulate "
        "more batches in a step, or use DiLoCo with overlap=1 and more local_steps and fragments."
    )
