"""The pipeline's `Host` on the simulated clock and network. Its snapshots are real files."""

import shutil

from greenlet import getcurrent, greenlet

from ringlet._pipeline.host import ENDLESS, Cancelled
from ringlet._pipeline.progress import Wish
from ringlet._pipeline.recovery.snapshots import Snapshots
from ringlet._training.loop.loop import Loop, LoopSchedule
from tests.simulator.network import SILENCE, Pipe


class Disk(Snapshots):
    """It tells its machine which files would outlast a power cut."""

    def __init__(self, machine, process, identity):
        self._machine, self._scratch = machine, machine.folder.with_name(f"temporary-{process}")
        super().__init__(machine.folder if machine.durable else None, identity)

    def sync(self, version):
        super().sync(version)
        self._machine.synced(version)

    def remove(self, version):
        super().remove(version)
        self._machine.pruned()

    def _temporary_folder(self):
        """A real one is locked by its process, and all of these are in one."""
        self._remove = lambda: shutil.rmtree(self._scratch)
        return self._scratch


class Background:
    """A greenlet for a thread. It starts after a while, as a thread may."""

    def __init__(self, node, name, work, delay):
        self._node, self.name, self._error, self._cancelled = node, name, None, False

        def run():
            try:
                node.sleep(delay)
                work(self._check)
            except Cancelled:
                pass
            except AssertionError:
                raise
            except Exception as error:
                self._error = error
            node.world.clock.after(0, node.wake)

        self.thread = greenlet(run)

    def resume(self):
        self.thread.parent = getcurrent()
        self.thread.switch()

    def done(self, patience=0.0):
        self._join(patience)
        if self._error:
            raise self._error
        return self.thread.dead

    def wait(self):
        self._join(None)

    def cancel(self, patience=None):
        self._cancelled = True
        self._join(patience)

    def _join(self, patience):
        node = self._node
        if patience and not self.thread.dead:
            node.world.clock.after(patience, node.wake)
        until = node.local_time + (float("inf") if patience is None else patience)
        node.wait(lambda: self.thread.dead or node.local_time >= until - 1e-9)

    def _check(self):
        if self._cancelled:
            raise Cancelled


class Courier:
    def __init__(self, node, snapshots, seconds):
        """`seconds` is what a unit takes to arrive."""
        self._node, self._snapshots, self._seconds = node, snapshots, seconds
        self._offered = {}

    def offer(self, version, units, written):
        self._offered = {(version, unit): self._snapshots.path(version, unit) for unit in units}

    def withdraw(self):
        self._offered = {}

    def fetch(self, version, units, holders, check):
        sources = {}
        for unit in units:
            if not (file := self._snapshots.path(version, unit)).exists():
                holder = next((m for m, held in holders.items() if unit in held and m != self._node.id), None)
                if holder is None:
                    raise ConnectionError(f"no member has unit {unit} of step {version.step}")
                content = self._download(self._node.world[holder], version, unit, check)
                with self._snapshots.creating(file) as temporary:
                    temporary.write_bytes(content)
                sources[unit] = holder
        return sources

    def _download(self, holder, version, unit, check):
        node, left, moved = self._node, self._seconds, self._node.local_time
        theirs = holder.program.host
        while left > 0 or theirs.is_saving():
            node.sleep(stretch := min(left if left > 0 else self._seconds, SILENCE / 4))
            check()
            if node.reaches(holder):
                left, moved = left - stretch, node.local_time
            elif not holder.alive or node.local_time >= moved + SILENCE:
                raise ConnectionError(f"{holder.id} does not answer")
        if not (file := theirs.courier._offered.get((version, unit))):
            raise ConnectionError(f"{holder.id} no longer serves step {version.step}")
        return file.read_bytes()


class Brake:
    """The real one has a thread, which gives up on a hand-over that nothing needs."""

    def __init__(self, node):
        self._node, self.wish, self.at_stake, self.gave_up = node, Wish.STAY, None, False

    def pull(self, wish):
        first, self.wish = not self.wish, max(self.wish, wish)
        if first and self.at_stake is None:
            self._node.world.clock.after(0, self._give_up)

    def _give_up(self):
        node = self._node
        for other in node.membership().others if node.membership() and self.wish is Wish.STOP else ():
            if node.reaches(node.world[other]):
                node.world[other].program.host.brake.pull(Wish.STOP)
        node.world.interrupt(node.id)


class Host:
    def __init__(self, node, program, identity):
        self._node, self._replica, self.peers = node, program.replica, program.peers
        self.machine, self.sleep = program.job.machine, node.sleep
        self.snapshots, self.brake = Disk(self.machine, node.id, identity), Brake(node)
        self.courier = Courier(node, self.snapshots, program.job.copying)
        self.threads, self._writing = [], program.job.writing
        # By sender. As the real mailbox's links, these lose nothing in a reset.
        self._inbox = {}

    def now(self):
        return self._node.local_time

    def background(self, name, work):
        delay = self._node.world.network.latency() + self._writing * (name == "ringlet-save")
        self.threads.append(Background(self._node, name, work, delay))
        self._node.world.clock.after(0, self._node.wake)
        return self.threads[-1]

    def is_saving(self):
        return any(each.name == "ringlet-save" and not each.thread.dead for each in self.threads)

    def shield(self, work):
        return work()

    def close(self):
        return True

    def steps(self, identity):
        self._node.set_repeatable(True)
        return iter(Loop(self.peers, self._replica, LoopSchedule(ENDLESS, None, None)))

    def measure_link(self, member):
        return 10**8

    def drop_messages(self):
        for pipe in self._inbox.values():
            pipe.landed.clear()

    def show(self, holds, step, course):
        pass

    # For the stage.

    def send(self, attempt, member, label, value):
        attempt.check()
        world = self._node.world
        world.network.send(world[member].program.host._pipe_from(attempt.me), ((attempt.tag, label), value))

    def receive(self, attempt, member, label):
        landed, key = self._pipe_from(member).landed, (attempt.tag, label)
        self._node.wait(lambda: key in dict(landed), attempt.while_awaiting(member))
        return dict(landed)[key]

    def _pipe_from(self, sender):
        if sender not in self._inbox:
            self._inbox[sender] = Pipe(sender, self._node.id)
        return self._inbox[sender]
