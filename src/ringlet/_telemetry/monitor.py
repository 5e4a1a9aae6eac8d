"""The ways to see into a node: queries and advice always, a trace and Prometheus where asked for."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ringlet._collectives import Operation
from ringlet._extras import require
from ringlet._log import log
from ringlet._membership.actions import Installed
from ringlet._membership.view import SUBGROUP, Members
from ringlet._network.addresses import Endpoint, parse_ip
from ringlet._network.transport.transport import Connection
from ringlet._node.node import News, Node
from ringlet._telemetry import queries
from ringlet._telemetry.advice import Adviser
from ringlet._telemetry.exporter import Exporter
from ringlet._telemetry.report import Course, Journal, Report, changes
from ringlet._telemetry.stats import Stats
from ringlet._telemetry.trace import Trace
from ringlet._text import printable
from ringlet._topology.tracker import TopologyTracker

# A loop of so many steps is ended by something else than its count.
NO_END = 10**9


@dataclass(frozen=True)
class Outlets:
    trace: Path | None
    metrics: Endpoint | None

    @classmethod
    def from_environment(cls) -> Self:
        """Raises `ValueError` for a bad variable, and `ModuleNotFoundError` if it needs a missing extra."""
        trace, port, host = (
            os.environ.get(f"RINGLET_{name}", "").strip()
            for name in ("TRACE", "METRICS_PORT", "METRICS_ADDRESS")
        )
        endpoint = None
        if port:
            if not (port.isascii() and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
                raise ValueError(f"RINGLET_METRICS_PORT must be from 1 to 65535, not '{printable(port)}'")
            if (address := parse_ip(host.strip("[]") or "127.0.0.1")) is None:
                raise ValueError(
                    f"RINGLET_METRICS_ADDRESS must be an IP address, such as 0.0.0.0, not '{printable(host)}'"
                )
            require("prometheus_client", "prometheus")
            endpoint = Endpoint(str(address), int(port))
        return cls(Path(os.path.expanduser(trace)) if trace else None, endpoint)


class Monitor:
    """Owns the trace file and the servers that answer questions. `laggards` runs on the node's thread."""

    def __init__(
        self,
        node: Node,
        stats: Stats,
        tracker: TopologyTracker,
        laggards: Callable[[], list[str]],
        outlets: Outlets,
    ) -> None:
        self._node, self._stats, self._tracker, self._laggards = node, stats, tracker, laggards
        self._outlets = outlets
        self._journal = Journal(node)
        self._adviser = Adviser(node, stats)
        self._queries = queries.QueryServer(node.transport, self._describe, lambda: node.membership() is None)
        self._trace: Trace | None = None
        self._step: tuple[int, float] | None = None
        # Through the connector, a member that can only dial out is asked too. But other jobs may also ask.
        node.connector.serve(queries.KIND, self._answer)
        node.transport.handlers[queries.KIND] = self._answer

    def start(self) -> None:
        """An outlet that cannot be opened is warned of: it is no reason to fail a job."""
        if self._outlets.trace:
            self._start_trace(self._outlets.trace)
        self._node.call(self._serve)

    def close(self) -> None:
        if self._trace:
            self._trace.close()

    def step(self, index: int, count: int) -> None:
        """The group has completed `index` steps, and begins another unless those are all of its `count`."""
        if self._journal.stage is None:
            self._journal.course = Course(count if count < NO_END else None)
            self._journal.step(index)
        if self._trace:
            now = time.perf_counter()
            if self._step:
                self._trace.span("steps", "step", self._step[1], now, index=self._step[0])
            self._step = None if index >= count else (index, now)

    def stop_with(self, stop: Callable[[], object] | None, savers: Members = ()) -> None:
        """What `ringlet stop` calls, on the node's thread. Those who asked earlier hear of `savers`."""
        self._queries.on_stop = stop
        self._node.thread.post(self._queries.note_stopped, savers)

    def give_no_advice(self) -> None:
        """For a job that chooses its own compression, and says so when its steps wait for the link."""
        self._adviser.quiet = True

    def stage(self, text: str | None, trained: int, course: Course) -> None:
        """Say which part of a model this node holds, or with None that its pipeline is closed.

        A pipeline also spends steps of the loop on other work, so its own count is reported in their place.
        """
        self._journal.stage, self._journal.course = text, course
        self._journal.step(trained)

    def holdup(self) -> str:
        """What keeps this node from making new steps, as far as is known. Any thread may call it."""
        with self._node.lock:
            return self._journal.holdup()

    # On the node's thread.

    def _serve(self) -> None:
        node, endpoint = self._node, self._outlets.metrics
        node.tasks.keep_running(self._adviser.run, "measuring the load")
        if endpoint:
            try:
                Exporter(node.settings.name, self._report).start(endpoint, node.tasks)
                log.info("metrics are at http://%s/metrics", endpoint)
            except OSError as error:
                advice = "Give each process a free RINGLET_METRICS_PORT"
                log.warning("no metrics are served at %s: %s. %s", endpoint, error.strerror, advice)

    def _report(self) -> Report:
        with self._node.lock:
            topology, metrics = self._tracker.snapshot(), self._stats.snapshot()
            return self._journal.report(self._laggards(), topology, metrics, self._adviser.load)

    def _describe(self) -> queries.Description:
        return queries.Description(self._report(), [peer.contact for peer in self._node.mesh.linked()])

    async def _answer(self, connection: Connection) -> None:
        await self._queries.answer(connection)

    # Tracing.

    def _start_trace(self, path: Path) -> None:
        node, shown = self._node, printable(str(path))
        try:
            trace = Trace(path, f"{node.settings.name} on {node.transport.info.host}")
        except OSError as error:
            log.warning("no trace is written to %s: %s", shown, error.strerror)
            return
        level = logging.INFO if trace.path == path else logging.WARNING
        log.log(level, "the trace of this process goes to %s", printable(str(trace.path)))

        def operation(group: str, number: int, done: Operation, started: float, waited: float) -> None:
            track, now = " ".join(["operations", *group.split(SUBGROUP, 1)[1:]]), time.perf_counter()
            details = {"number": number, "call": done.call, "bytes": done.nbytes}
            trace.span(track, done.kind, started, now, waiting_us=round(waited * 1e6), **details)
            if waited >= 1e-6:
                trace.span(track, "waiting for peers", started, min(started + waited, now))

        def view_change(news: News) -> None:
            texts = changes(node, news)
            if isinstance(news, Installed) and SUBGROUP not in news.view.group:
                text = "; ".join(texts) or "same members"
                trace.mark("views", text, epoch=news.view.epoch, size=len(news.view.members))
            elif texts:
                trace.mark("views", texts[0])

        self._trace, self._stats.on_operation = trace, operation
        node.listeners.append(view_change)
