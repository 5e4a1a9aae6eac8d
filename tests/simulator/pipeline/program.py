"""A fine-tune on the shipped `Run`: it trains, validates halfway, and gathers the result."""

import contextlib
from dataclasses import dataclass

from greenlet import getcurrent

from ringlet._errors import RingletError
from ringlet._pipeline.planning import estimate
from ringlet._pipeline.run import Run
from tests.simulator import program
from tests.simulator.invariants import require
from tests.simulator.network import STALL
from tests.simulator.pipeline.host import Host
from tests.simulator.pipeline.stage import Stage, loss_of

UNIT_BYTES = 1 << 30


@dataclass(frozen=True)
class Job(program.Job):
    steps: int = 8
    calls: tuple = ()
    pace: float = 0.1
    # Unit 0 is frozen, as an embedding under LoRA is.
    units: int = 4
    split: str = "pipeline"
    every: int | None = 2
    # The seconds that a unit's trained state takes to cross a link, and that frozen weights take to arrive.
    copying: float = 0.005
    loading: float = 0.01
    # The seconds that a save takes to begin.
    writing: float = 0.0
    # The `Machine` of the process that is given this job.
    machine: object = None

    @property
    def trained(self):
        return range(1, self.units)

    def program(self, node):
        return Program(node, self)


class Program(program.Program):
    def __init__(self, node, job):
        super().__init__(node, job)
        object.__setattr__(self.peers.settings, "stall_timeout", STALL)
        self.host = Host(node, self, {"model": "m"})
        self.stage = Stage(self.host, job, node.world)
        self.run = self.error = None
        # The steps that it was told of, and the trained units once it has them all.
        self.reported, self.result = [], None

    def resume(self):
        for background in self.host.threads:
            background.resume()
        self.host.threads = [each for each in self.host.threads if not each.thread.dead]
        super().resume()

    def discard(self):
        for background in self.host.threads:
            background.thread.parent = getcurrent()
            background.thread.throw()
        with contextlib.suppress(RingletError):  # It tries to save, and its folder is gone.
            super().discard()

    def _run(self):
        node = self._node
        try:
            self.in_step = True  # `World.form` holds it here.
            node.wait(lambda: not self.held_in_step)
            self.in_step = False
            self.peers.attach(node.search().entered)
            self.run = self._start()
            try:
                self._fine_tune()
            finally:
                if not node.discarded:
                    self.run.close()
            self.outcome = "finished"
        except (RingletError, KeyboardInterrupt) as error:
            self.outcome, self.error = type(error).__name__, error
        self._close()

    def _start(self):
        job, machine = self.job, self.job.machine
        sizes = [
            estimate.Size("", range(unit, unit + 1), UNIT_BYTES, 1 << 20, (unit in job.trained) << 20)
            for unit in range(job.units)
        ]
        costs = (estimate.Cost(job.pace / job.units, job.pace / job.units / 3),) * job.units
        limit = int((machine.room + 0.5) * UNIT_BYTES)
        own = estimate.Machine(self._node.id, machine.name, "cpu", 0, limit, costs)
        work = estimate.Work(sizes, False, 1, job.split)
        return Run(self.host, self.stage, own, work, {}, job.every, lambda _: 0)

    def _fine_tune(self):
        run, count = self.run, self.job.steps
        for report in run.train(count):
            require(18, report.step > max(self.reported, default=0), f"step {report.step} is reported again")
            require(18, report.loss == loss_of(range(report.step - 1)), "a report has another step's loss")
            self.reported.append(report.step)
            if report.step == count // 2:
                wanted = None, loss_of(range(report.step))
                require(18, run.evaluate() in wanted, "a validation is of another step's weights")
        unbroken = [loss_of(range(step)) for step in range(count)]
        require(18, run.progress.losses == unbroken, "the losses are not those of an unbroken run")
        for process in run.deliver(self._write, wanted=self.job.machine.starts):
            require(21, self._node.world[process].program.result, f"done, and {process} has no result")

    def _write(self):
        job, tensors = self.job, {}
        if not self.run.gather(tensors.__setitem__):
            return ""
        steps = {unit: tuple(index for index, _ in past) for unit, past in tensors.items()}
        require(18, steps == dict.fromkeys(job.trained, tuple(range(job.steps))), f"gathered {steps}")
        self._node.sleep(job.loading)
        self.result = tensors
        return job.machine.name
