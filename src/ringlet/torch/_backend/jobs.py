"""Runs one process group's collectives, in an order that is the same on every member.

A comm hook such as PowerSGD's starts further collectives from a future's callback, while backward goes on
starting those of later buckets. Left to race, the two would interleave differently on each member. So
callbacks run within the job that they follow, and what they start runs at once. That is the very order that
results when a future is already done, and its callback runs on the caller's thread.
"""

import asyncio
import math
import time
from collections.abc import Callable

from ringlet._group.dispatcher import Dispatcher
from ringlet.torch._backend.timeouts import as_gloo_says
from ringlet.torch._backend.work import Work

POLL = 0.25


class Jobs:
    """Puts torch's calls on the group's queue. Past `limit` seconds in one, this member leaves the group."""

    def __init__(self, dispatcher: Dispatcher, limit: float) -> None:
        self.limit, self.run = limit, dispatcher.run
        self._dispatcher, self._runner = dispatcher, dispatcher.runner("torch.distributed")
        self._running: tuple[float, float] = (math.inf, limit)
        self.submitted = 0
        self._expired = False
        dispatcher.node.thread.post(lambda: dispatcher.node.tasks.start(self._keep_time()))

    def submit(self, job: Callable[[], object], work: Work, *, blocking: bool, limit: float | None) -> None:
        queue = self._dispatcher.queue
        self.submitted += 1
        if work.tied and not (queue.in_job() or self._runner.stopped):
            # DDP waits in C++, where the copy to the device cannot be left to the waiting thread.
            queue.finish_jobs()
        # A forked child has no worker. Its runner is stopped, so the job fails at once.
        if work.tied or queue.in_job() or (blocking and not queue.must_wait()) or self._runner.stopped:
            self._perform(job, work, limit)
        else:
            queue.submit(lambda: self._perform(job, work, limit))

    def _perform(self, job: Callable[[], object], work: Work, limit: float | None) -> None:
        failure = None
        try:
            self._running = (time.monotonic(), self.limit if limit is None else limit)
            job()
        except Exception as error:
            failure = error
        finally:
            self._running = (math.inf, self.limit)
        if self._expired:
            self._runner.leave()
        work.complete(failure)

    async def _keep_time(self) -> None:
        runner, engine = self._runner, self._dispatcher.engine
        while not runner.stopped:
            started, limit = self._running
            if time.monotonic() - started > limit:
                self._expired, others = True, list(runner.membership.others)
                late = engine.node.names(others if len(others) == 1 else engine.laggards(runner.membership))
                late = late or "the other members"
                runner.stop(f"timed out after {limit:g} s waiting for {late}. {as_gloo_says(limit)}")
            await asyncio.sleep(POLL)
