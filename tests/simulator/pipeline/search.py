"""Looking for a fault that makes a fine-tune wrong, hang, or lose more steps than it should."""

from dataclasses import dataclass
from random import Random

from ringlet._pipeline.progress import Wish
from tests.simulator.invariants import require
from tests.simulator.network import SILENCE, STALL
from tests.simulator.pipeline.home import Home, Machine
from tests.simulator.pipeline.program import Job

NAMES = ("desk", "laptop", "mini", "attic")
FAULTS = {
    "kill": lambda home, name: home.kill(name),
    "kill unsent": lambda home, name: home.kill(name, flush=False),
    "power cut": lambda home, name: home.cut_power(name),
    "power cut on all": lambda home, name: home.cut_all_power(),
    "ctrl-c": lambda home, name: home.press_ctrl_c(name),
    "sigterm": lambda home, name: home.ask(name, Wish.LEAVE),
    "ringlet stop": lambda home, name: home.ask(name, Wish.STOP),
    "ctrl-c twice": lambda home, name: home.leave_at_once(name),
    "lid": lambda home, name: home.close_lid(name, 3 * SILENCE),
    "dropout": lambda home, name: home.isolate(home.process(name), 3 * SILENCE),
    "sigstop": lambda home, name: home.pause(home.process(name), 1.5 * STALL),
    "reset": lambda home, name: [home.reset(home.process(name), other) for other in list(home.nodes)],
}
ORDERLY = "ctrl-c", "sigterm", "ringlet stop"
# How a process may end. The last two say that the machines that are left cannot hold the model.
ENDINGS = {"finished", "KeyboardInterrupt", "Stopped", "QuorumLost", "JoinTimeout", "Evicted"}
ENDINGS |= {"DoesNotFit", "RingletError"}


def conclude(home):
    """Let the processes end. If the desk has no result then, a second start must give it one."""
    ended = home.finish()
    for node in home.nodes.values():
        require(13, node.outcome in (None, *ENDINGS), f"a needless error: {node.program.error!r}")
    if not home.has_result("desk"):
        saved, desk = Machine.whole_step(*home.machines.values()), home.machines["desk"]
        before = len(desk.steps)
        again = home.begin().finish()
        require(13, set(again.values()) == {"finished"} and home.has_result("desk"), f"a resume ends {again}")
        require(
            19,
            min(desk.steps[before:], default=saved + 1) > saved,
            f"a resume passes over the checkpoint of {saved}",
        )
    return ended


@dataclass(frozen=True)
class Setup:
    """Each machine has `room` for so many of the four units."""

    size: int
    room: int = 4
    split: str = "pipeline"
    durable: bool = True

    def build(self):
        machines = [Machine(name, self.room, durable=self.durable) for name in NAMES]
        return Home(*machines[: self.size], job=Job(steps=6, split=self.split)).begin()


def play(setup, event, kind, name):
    """One fault costs no more than the steps between two copies, and one in which a copy is under way."""
    home = setup.build()
    try:
        home.run_until(lambda: len(home.trace) > event)
        FAULTS[kind](home, name)
        conclude(home)
        most = (
            0 if kind in ORDERLY else 1 if setup.split == "data" and "all" not in kind else home.job.every + 1
        )
        require(20, home.lost <= most, f"{home.lost} steps were lost")
    except Exception as error:
        error.add_note(f"to replay: play({setup}, {event}, {kind!r}, {name!r})")
        raise
    return home


def explore(setup, kinds, stride=1):
    """Yield the runs with a fault after every `stride`th event, on the machine where that took place."""
    unbroken = setup.build()
    unbroken.finish()
    names = {machine.node.id: name for name, machine in unbroken.machines.items()}
    for event in range(0, len(unbroken.trace), stride):
        for kind in kinds:
            yield play(setup, event, kind, names[unbroken.trace[event]])


def sample(seed):
    """Two to four machines of any room and speed, slow copies, latecomers, and up to five faults."""
    random = Random(seed)
    names, split = NAMES[: random.choice((2, 2, 3, 3, 4))], random.choice(("pipeline", "pipeline", "data"))
    # The command gives every machine a folder, and a program may not.
    folders, kinds = random.random() < 0.7, ORDERLY if random.random() < 0.25 else list(FAULTS)
    machines = [
        Machine(
            name,
            4 if split == "data" else random.choice((2, 3, 4, 4, 4)),
            durable=name == "desk" or folders or random.random() < 0.5,
            slowness=random.choice((1, 1, 3)),
        )
        for name in names
    ]
    job = Job(
        steps=random.randint(3, 10),
        split=split,
        pace=random.choices((0.05, 1, 15), (15, 4, 1))[0],
        every=random.choice((None, 1, 3)),
        copying=random.choices((0.005, 0.1, 2), (6, 3, 1))[0],
        writing=random.choice((0, 0, 0.3)),
        loading=random.choice((0.01, 2)),
    )
    home = Home(*machines, job=job, seed=seed, jitter=random.choice((0, 0, 0.02)))
    allowed = 0
    try:
        home.begin(*names[: random.randint(2, len(names))])
        for _ in range(random.randint(1, 5)):
            _advance(home, random)
            absent = [each.name for each in machines if not (each.node and each.node.alive)]
            if absent and (len(absent) == len(names) or random.random() < 0.6):
                home.launch(random.choice(absent))
            else:
                name, kind = random.choice([n for n in names if n not in absent]), random.choice(kinds)
                FAULTS[kind](home, name)
                if not (folders and kind in (*ORDERLY, "reset")):
                    allowed += home.step + 1 - min(each.saved for each in machines)
        ended = conclude(home)
        require(20, home.lost <= allowed, f"{home.lost} steps were lost")
        return home, ended
    except Exception as error:
        error.add_note(f"to replay: sample({seed})")
        raise


def _advance(home, random):
    target, until = len(home.trace) + random.randint(0, random.choice((20, 300))), home.clock.now + STALL
    while len(home.trace) < target and home.clock.now < until and home.clock.step():
        pass
