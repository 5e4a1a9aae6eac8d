"""Put `ringlet finetune` through a random fault, again and again, on two or three hosts.

Whatever is left runs to its end. If the desk has no result then, the same commands are run once more.
Exits with an error on a hang, on an adapter that is not the unbroken run's, or if an orderly stop repeats
a step.
"""

import random
import signal
import time
from collections import Counter

import click

from benchmarks import harness
from lab import Lab
from tests.finetune import tiny
from tests.finetune.household import PACE, Household, distance

STEPS = 12
ORDERLY = ("ctrl-c", "sigterm", "ringlet stop")
FAULTS = (*ORDERLY, "ctrl-c twice", "kill", "kill all", "kill in the gather", "lid")
# A skipped or doubled step moves a weight by about the rate, which is ten times this.
TOLERANCE = 2e-4


def start(home, job, size, dying=None, pace=PACE):
    hosts = (home.desk, home.laptop, home.mini)[:size]
    words = [[*job, "--size", size], *[["--join"]] * (size - 1)]
    return {
        host: home.finetune(host, *own, pace=pace, dies_in_gather=number == dying)
        for number, (host, own) in enumerate(zip(hosts, words, strict=True))
    }


def strike(home, commands, fault, chance):
    """At any moment from the first meeting on."""
    step, (host, victim) = chance.randint(0, STEPS), chance.choice(list(commands.items()))
    for command in commands.values():
        command.say("Measuring this machine")
    victim.reach(step)
    time.sleep(chance.uniform(0, 0.1 if step else 3))
    match fault:
        case "ctrl-c":
            for command in chance.sample(list(commands.values()), chance.randint(1, len(commands))):
                command.signal()
                time.sleep(chance.choice((0, 0.02, 0.2, 1)))
        case "sigterm" | "kill":
            victim.signal(signal.SIGTERM if fault == "sigterm" else signal.SIGKILL)
        case "ringlet stop":
            home.mini.start(["ringlet", "stop"]).wait()
        case "ctrl-c twice":
            victim.signal()
            time.sleep(0.01)
            victim.signal()
        case "kill all":
            for command in commands.values():
                command.signal(signal.SIGKILL)
        case "lid":
            with home.closed_lid(host, victim):
                time.sleep(4)


def run(home, job, output, fault, chance):
    """Returns whether the commands had to be run again."""
    size, job = chance.choice((2, 3)), [*job, "--output", output]
    dying = chance.randrange(size) if fault == "kill in the gather" else None
    # `ringlet stop` takes a second or two to find the job.
    commands = start(home, job, size, dying, 0.5 if fault == "ringlet stop" else PACE)
    if fault != "kill in the gather":
        strike(home, commands, fault, chance)
    for command in commands.values():
        command.wait()
    steps = commands[home.desk].steps
    if again := not commands[home.desk].events("done"):
        second = start(home, job, size)
        assert second[home.desk].wait() == 0
        steps += second[home.desk].steps
    if fault in ORDERLY:
        assert steps == sorted(set(steps)), f"the desk made steps {steps}"
        assert not any("going back" in command.said for command in home.commands), "a step was replayed"
    return again


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(1), default=200, show_default=True)
@click.option("--cpu-seconds", type=float, default=float("inf"), help="Begin no run after using this much.")
@click.option("--seed", type=int, default=0, show_default=True, help="Of the first run. Each has the next.")
def main(runs, cpu_seconds, seed):
    harness.enter_private_network()
    with Lab() as lab:
        # A machine whose job has ended without it gives up sooner.
        home, folder = Household(lab, RINGLET_TIMEOUT="20", RINGLET_STALL_TIMEOUT="20"), lab.directory
        job = [tiny.save_model(folder / "model"), tiny.save_chats(folder / "chats.jsonl"), "--steps", STEPS]
        job += ["--batch-size", 4, "--lr", 0.002, "--lora-rank", 4, "--split", "pipeline"]
        assert home.finetune(home.desk, *job, "--size", 1, "--output", folder / "unbroken").wait() == 0
        made, again, worst = Counter(), Counter(), 0.0
        for number in range(seed, seed + runs):
            home.clear()
            if home.cpu_seconds >= cpu_seconds:
                break
            fault, output = FAULTS[number % len(FAULTS)], folder / f"run-{number}"
            try:
                again[fault] += run(home, job, output, fault, random.Random(number))
                worst = max(worst, distance(output, folder / "unbroken"))
                assert worst <= TOLERANCE, f"the adapter is off by {worst:g}"
            except AssertionError as error:
                raise click.ClickException(f"{home.clear()}Seed {number}, {fault}: {error}") from None
            made[fault] += 1
            harness.note(f"seed {number}: {fault}")
    title = (
        f"{made.total()} runs in {home.cpu_seconds:.0f} s of CPU. No weight is off by more than {worst:.1g}"
    )
    harness.print_table(
        title, ["fault", "runs", "run again"], [[each, made[each], again[each]] for each in made]
    )


if __name__ == "__main__":
    main()
