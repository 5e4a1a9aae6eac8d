"""A model whose weights are their own history, so that a wrong version or a mixed replay shows.

A unit's weights list the steps that it has had, each as its index and the attempt that made it. A forward
pass collects the weights of every unit, and the last stage judges them.
"""

import json
import zlib

from ringlet._pipeline.stage import Part
from tests.simulator.invariants import require


def loss_of(indices):
    """As a real loss, it depends on every step so far."""
    return zlib.crc32(bytes(indices)) / 2**32


class Shard:
    def __init__(self, host, job):
        self._host, self._job = host, job
        self.version, self.weights, self._frozen = None, {}, set()

    @property
    def units(self):
        return sorted(self.weights)

    def fetch(self, units, *, initial):
        if set(units) - self._frozen:
            self._host.sleep(self._job.loading)

    def keep(self, units, version):
        self._frozen &= set(units)
        kept = self._frozen if version == self.version else ()
        self.version, self.weights = version, {u: past for u, past in self.weights.items() if u in kept}

    def load_frozen(self, units, streamed):
        self._frozen |= set(units)
        require(17, len(self._frozen) <= self._host.machine.room, "a machine holds more than it has room for")

    def load_state(self, unit, file):
        try:
            owner, past = json.loads(file.read_bytes()) if file else (unit, [])
        except ValueError as error:
            raise OSError(error) from None
        require(17, owner == unit and unit in self._frozen, f"unit {unit} is loaded from that of {owner}")
        self.weights[unit] = tuple(map(tuple, past))

    def capture(self, unit, *, copy):
        weights = dict(self.weights) if copy else self.weights
        return lambda file: file.write_text(json.dumps([unit, weights[unit]]))


class Stage:
    def __init__(self, host, job, home):
        self._host, self._job, self._home = host, job, home
        self.shard = Shard(host, job)

    def begin_step(self, attempt, plan, index):
        self._index, self._tag, self._working = index, attempt.tag, bool(plan.units_of(attempt.me))

    def accumulate(self, attempt, plan):
        past = self._pass(attempt, plan)
        if past is not None:
            indices = [index for index, _ in past]
            require(17, indices == list(range(self._index)), f"step {self._index} follows steps {indices}")
        loss = loss_of(indices) if past is not None and attempt.me == plan.working[-1].member else 0.0
        return Part({}, 1, loss, 1.0, self._computing(plan.units_of(attempt.me)), int(self._working))

    def combine(self, attempt, plan, parts):
        self._seconds = (max if plan.split == "data" else sum)(part.seconds for part in parts.values())
        if plan.split == "data":
            pasts = attempt.gather(repr(sorted(self.shard.weights.items())) * self._working, str)
            require(17, len(set(pasts.values()) - {""}) == 1, "machines add gradients of different weights")
        return 1.0

    def undo_step(self):
        pass

    def update(self, version, norm):
        self._home.made(self._host.machine, version.step, self._seconds)
        if self._working:
            for unit in set(self.shard.weights) & set(self._job.trained):
                self.shard.weights[unit] += ((self._index, self._tag),)
            self.shard.version = version

    def align(self, attempt, plan):
        pass

    def evaluate(self, attempt, plan):
        past = self._pass(attempt, plan)
        return loss_of(index for index, _ in past) if attempt.me == plan.working[-1].member else 0.0

    def gather(self, attempt, plan, taken, write):
        for place, unit in enumerate(self._job.trained):
            holder = next(stage.member for stage in plan.stages if unit in stage.units)
            takers = [member for member, count in taken.items() if count <= place]
            for member in takers if attempt.me == holder else ():
                self._host.send(attempt, member, unit, self.shard.weights[unit])
            if attempt.me in takers:
                write(unit, self._host.receive(attempt, holder, unit))

    def _computing(self, units):
        return self._job.pace * self._host.machine.slowness * len(units) / self._job.units

    def _pass(self, attempt, plan):
        """Returns the steps that all of the trained units have had, or None on a spare."""
        host, units = self._host, plan.units_of(attempt.me)
        if not units:
            return None
        require(17, self.shard.units == units, f"a stage of units {units} holds {self.shard.units}")
        chain = [attempt.me] if plan.split == "data" else [stage.member for stage in plan.working]
        place = chain.index(attempt.me)
        seen = (host.receive(attempt, chain[place - 1], "forward") if place else {}) | self.shard.weights
        host.sleep(self._computing(units))
        if attempt.me != chain[-1]:
            host.send(attempt, chain[place + 1], "forward", seen)
            seen = host.receive(attempt, chain[place + 1], "backward")
        if place:
            host.send(attempt, chain[place - 1], "backward", seen)
        pasts = {seen.get(unit) for unit in self._job.trained}
        require(17, len(pasts) == 1, f"a pass mixes weights: {seen}")
        return pasts.pop()
