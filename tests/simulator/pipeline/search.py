"""Looking for a fault that makes a fine-tune wrong, hang, or lose more steps than it should."""

from dataclasses import dataclass
from random import Random

from tests.simulator.invariants import require
from tests.simulator.network import SILENCE, STALL
from tests.simulator.pipeline.home import Home, Machine
from tests.simulator.pipeline.program import Job

NAMES = ("desk", "laptop", "mini", "attic")
FAULTS = {
    "kill": lambda home, name: home.kill(name),
    "kill unsent": lambda home, name: home.kill(name, flush=False),
    "power cut": lambda home, name: home.cut_power(name),
    "ctrl-c": lambda home, name: home.press_ctrl_c(name),
    "lid": lambda home, name: home.close_lid(name, 3 * SILENCE),
    "dropout": lambda home, name: home.isolate(home.process(name), 3 * SILENCE),
    "stop": lambda home, name: home.pause(home.process(name), 1.5 * STALL),
    "reset": lambda home, name: [home.reset(home.process(name), other) for other in list(home.nodes)],
}
# How a process may end. A `RingletError` says that the machines that are left cannot hold the model.
ENDINGS = {"finished", "crashed", "KeyboardInterrupt", "QuorumLost", "JoinTimeout", "Evicted", "RingletError"}
ENDINGS.add("DoesNotFit")


def conclude(home):
    """Let the processes end. If none has the result then, the job is started again, and must give one."""
    ended = home.finish()
    for node in home.nodes.values():
        require(13, node.outcome in (None, *ENDINGS), f"a needless error: {node.program.error!r}")
    if not any(node.program.result for node in home.nodes.values()):
        saved, reached = max(machine.saved for machine in home.machines.values()), home.step
        lost = home.lost
        again = home.begin().finish()
        require(13, set(again.values()) == {"finished"} and home.has_result("desk"), f"a resume ends {again}")
        require(19, home.lost - lost <= reached - saved, f"a resume passes over the checkpoint of {saved}")
    return ended


@dataclass(frozen=True)
class Setup:
    """Each machine has `room` for so many of the four units. Only the desk has a checkpoint folder."""

    size: int
    room: int = 4
    split: str = "pipeline"
    durable: bool = True

    def build(self):
        machines = [Machine(name, self.room, durable=self.durable and name == "desk") for name in NAMES]
        return Home(*machines[: self.size], job=Job(steps=6, split=self.split)).begin()


def play(setup, event, kind, name):
    """One fault costs no more than the steps between two copies, and one in which a copy is under way."""
    home = setup.build()
    try:
        home.run_until(lambda: len(home.trace) > event)
        FAULTS[kind](home, name)
        conclude(home)
        most = 1 if setup.split == "data" and name != "desk" else home.job.every + 1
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
    machines = [
        Machine(
            name,
            4 if split == "data" else random.choice((2, 3, 4, 4, 4)),
            durable=name == "desk" or random.random() < 0.5,
            slowness=random.choice((1, 1, 3)),
        )
        for name in names
    ]
    job = Job(
        steps=random.randint(3, 10),
        split=split,
        pace=random.choice((0.05, 0.05, 1, 15)),
        every=random.choice((None, 1, 3)),
        copying=random.choice((0.005, 0.005, 0.1, 2)),
        writing=random.choice((0, 0, 0.3)),
        loading=random.choice((0.01, 2)),
    )
    home = Home(*machines, job=job, seed=seed, jitter=random.choice((0, 0, 0.02)))
    try:
        home.begin(*names[: random.randint(2, len(names))])
        for _ in range(random.randint(1, 5)):
            _advance(home, random)
            absent = [each.name for each in machines if not (each.node and each.node.alive)]
            if absent and (len(absent) == len(names) or random.random() < 0.6):
                home.launch(random.choice(absent))
            else:
                name = random.choice([name for name in names if name not in absent])
                FAULTS[random.choice(list(FAULTS))](home, name)
        return home, conclude(home)
    except Exception as error:
        error.add_note(f"to replay: sample({seed})")
        raise


def _advance(home, random):
    target, until = len(home.trace) + random.randint(0, random.choice((20, 300))), home.clock.now + STALL
    while len(home.trace) < target and home.clock.now < until and home.clock.step():
        pass
