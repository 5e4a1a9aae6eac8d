"""Machines with disks, on which a fine-tune's processes come and go."""

import json
import os
import string
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from ringlet._pipeline.progress import FOLDER, INITIAL, Wish
from tests.simulator.invariants import require
from tests.simulator.network import SILENCE
from tests.simulator.pipeline.program import Job
from tests.simulator.world import BOUND, World

# A search makes many small files, and syncs them.
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def _is_unit(file):
    return file.suffix == ".safetensors"


class Machine:
    """It has `room` for so many units, and a checkpoint folder if it is `durable`."""

    def __init__(self, name, room=4, *, durable=True, slowness=1.0):
        self.name, self.room, self.durable, self.slowness = name, room, durable, slowness
        self.folder = self.units = self.node = self.starts = None
        # The files that would outlast a power cut, and the latest step that they have ever held all of.
        self._safe, self.saved = set(), 0
        # Each that it has taken part in.
        self.steps = []

    @property
    def program(self):
        return self.node.program

    def synced(self, version):
        if self.durable:
            files = list((self.folder / version.folder).glob("*"))
            contents = [file.read_bytes() for file in filter(_is_unit, files)]
            pasts = {tuple(map(tuple, json.loads(content)[1])) for content in contents if content}
            require(19, [*map(len, pasts)] in ([], [version.step]), f"{version.folder} holds {pasts}")
            self._safe.update(files)
            self.saved = max(self.saved, self.whole_step())

    def pruned(self):
        self._safe = {file for file in self._safe if file.exists()}
        require(19, self.whole_step() >= self.saved, f"{self.name} has removed its step {self.saved}")

    def whole_step(self, *others):
        """Of the files that would outlast a power cut, here or on the `others`."""
        names = {
            (file.parent.name, file.name) for each in (self, *others) for file in filter(_is_unit, each._safe)
        }
        whole = [
            name for name, count in Counter(folder for folder, _ in names).items() if count == self.units
        ]
        return max((int(FOLDER.fullmatch(name)[1]) for name in whole), default=0)

    def damage(self, step, unit):
        file = next(self.folder.glob(f"step-{step:08d}-*/unit-{unit:04d}.*"))
        file.write_bytes(b"")
        self._safe.remove(file)
        self.saved = self.whole_step()

    def lose_power(self):
        """A file that was not synced keeps its name, and not its bytes."""
        for file in set(self.folder.glob("*/*")) - self._safe:
            file.write_bytes(b"")


class Home(World):
    """The first machine starts the job. The faults here befall a machine's present process."""

    def __init__(self, *machines, job=None, seed=0, jitter=0.0):
        previous = World._latest
        super().__init__(seed, jitter=jitter)
        if isinstance(previous, Home):
            previous._root.cleanup()
        self._root = tempfile.TemporaryDirectory(prefix="simulator-", dir=IN_MEMORY)
        self.job, self.machines = job or Job(), {machine.name: machine for machine in machines}
        for machine in machines:
            machine.folder, machine.units = Path(self._root.name, machine.name), len(self.job.trained)
            machine.starts = machine is machines[0]
        self._ids = iter(string.ascii_letters)
        #: The furthest step, and the most that any one machine has made again before there was a result.
        self.step = self.lost = 0
        # What each step took when it was last made.
        self._seconds = {}

    def made(self, machine, step, seconds):
        machine.steps.append(step)
        self.step, self._seconds[step] = max(self.step, step), seconds
        if not any(node.program.result for node in self.nodes.values()):
            self.lost = max(self.lost, len(machine.steps) - len(set(machine.steps)))

    def begin(self, *names):
        """Start the program on machines that have already found each other. By default on all."""
        jobs = self._jobs(names, len(names or self.machines))
        self.form("".join(jobs), group=f"g{len(self.nodes)}", **jobs)
        for process, job in jobs.items():
            job.machine.node = self[process]
        return self

    def launch(self, *names, size=2):
        """Start the program, which then looks for the others."""
        for process, job in self._jobs(names, size).items():
            job.machine.node = self.start(process, job)[process]
        return self

    def _jobs(self, names, size):
        jobs = {}
        for machine in map(self.machines.get, names or self.machines):
            terms = structs.replace(self.job.terms, least=size, stand_in=machine.starts)
            jobs[next(self._ids)] = replace(self.job, machine=machine, terms=terms)
        return jobs

    def process(self, name):
        return self.machines[name].node.id

    def kill(self, name, flush=True):
        self.crash(self.process(name), flush)
        return self

    def cut_power(self, name):
        """Its peers hear nothing more until it is back."""
        self.isolate(self.process(name), 3 * SILENCE)
        self.kill(name, flush=False).machines[name].lose_power()
        return self

    def cut_all_power(self):
        machines = list(self.machines.values())
        running = [each for each in machines if each.node and each.node.alive]
        if all(each.durable for each in machines):
            latest = max((each.program.stage.shard.version or INITIAL).step for each in running)
            unsaved = range(Machine.whole_step(*machines) + 1, latest + 1)
            require(22, sum(map(self._seconds.get, unsaved)) <= 120, f"a power cut costs steps {unsaved}")
        for machine in running:
            self.cut_power(machine.name)
        return self

    def press_ctrl_c(self, name):
        """On the starter it stops the job, and elsewhere it takes that machine out."""
        return self.ask(name, Wish.STOP if self.machines[name].starts else Wish.LEAVE)

    def ask(self, name, wish):
        self._fault()
        self.machines[name].program.host.brake.pull(wish)
        return self

    def leave_at_once(self, name):
        self.interrupt(self.process(name))
        return self

    def close_lid(self, name, seconds):
        self.isolate(self.process(name), seconds)
        self.pause(self.process(name), seconds)
        return self

    def reach(self, step):
        return self.run_until(lambda: self.step >= step)

    def finish(self):
        """Run until all processes have exited. Says how each machine's last one ended."""
        outcomes = self.run()
        return {name: outcomes[each.node.id] for name, each in self.machines.items() if each.node}

    def _overdue(self):
        job = self.job
        return self.clock.now > self.last_fault + BOUND + job.steps * (4 * job.pace + job.units * job.copying)

    def has_result(self, name):
        return self.machines[name].program.result is not None
