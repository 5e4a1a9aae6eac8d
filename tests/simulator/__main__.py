"""The long search: `python -m tests.simulator --help`. It stops at a counterexample."""

import argparse
import gc
import logging
import math
import time
from collections import Counter
from itertools import count, product

from tests.simulator.pipeline import search as pipeline
from tests.simulator.search import KINDS, MODES, Setup, explore, sample


def exhaust(deadline, seed, kinds):
    for faults, size, mode in product((1, 2), (2, 3), MODES):
        label, runs = f"{mode}, {size} members, {'one fault' if faults == 1 else 'two faults'}", 0
        for _ in explore(Setup(mode, size, seed), *[kinds] * faults):
            runs += 1
            if time.process_time() >= deadline:
                print(f"{label}: stopped after {runs} runs")
                return
        print(f"{label}: all {runs} runs", flush=True)


def draw(deadline, seeds):
    outcomes, runs, views = Counter(), 0, 0
    for seed in seeds:
        world, ended = sample(seed)
        outcomes += ended
        runs += 1
        views += len(world.monitor.epochs)
        if time.process_time() >= deadline:
            break
    print(f"4 to 8 members: {runs} runs with {views} views; processes ended as {dict(outcomes)}", flush=True)


def fine_tune(deadline, seeds):
    outcomes, runs, made, lost = Counter(), 0, 0, 0
    for seed in seeds:
        home, ended = pipeline.sample(seed)
        outcomes.update(ended.values())
        runs, made, lost = runs + 1, made + home.step, lost + home.lost
        if time.process_time() >= deadline:
            break
    print(f"{runs} fine-tunes of {made} steps made {lost} again; machines ended as {dict(outcomes)}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--seconds", type=float, default=math.inf, help="of CPU time (default: until done)")
    parser.add_argument("--seed", type=int, default=0, help="picks the schedules and the random faults")
    parser.add_argument("--faults", nargs="+", choices=KINDS, default=KINDS, help="to place at every event")
    parser.add_argument("--pipeline", type=int, metavar="RUNS", help="sample fine-tunes, and nothing else")
    arguments = parser.parse_args()
    start, first = time.process_time(), arguments.seed * 1_000_000
    if arguments.pipeline:
        logging.disable()
        gc.set_threshold(100_000)
        return fine_tune(start + arguments.seconds, range(first, first + arguments.pipeline))
    draw(start + min(arguments.seconds / 3, 600), count(first))
    exhaust(start + arguments.seconds, arguments.seed, arguments.faults)


if __name__ == "__main__":
    main()
