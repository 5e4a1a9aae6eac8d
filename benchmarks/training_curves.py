"""Learning curves: every trial of every method on the tuning seed, then each method's best on more seeds.

A curve of loss against tokens does not depend on the link, so these runs use the loopback interface.
"""

import itertools
import time

from benchmarks.harness import note
from benchmarks.training_methods import METHODS, TUNING_SEED, tuned
from lab import Local, results

POINTS = 30


def missing_runs(runs, names, seeds):
    """Method by method, so that an interruption leaves whole results."""
    wanted = []
    for name in names:
        wanted += [(name, trial, TUNING_SEED) for trial in METHODS[name].trials]
        wanted += [(name, best, seed) for seed in seeds if (best := tuned(runs, name))]
    done = [(run["method"], run["settings"], run["seed"]) for run in runs]
    return [run for run in wanted if run not in done]


def fill_in(record, save, *, names, seeds, text, device, jobs):
    """Add to `record` the runs that it lacks, `jobs` at a time, and call `save` after each."""
    from benchmarks.training_host import run_curves

    runs, numbers = record["runs"], itertools.count()
    with Local() as local:
        env = {"GLOO_SOCKET_IFNAME": "lo"}
        pairs = [
            [
                local.start(run_curves, rank, local.directory / f"gloo-{job}", text, device, env=env)
                for rank in range(2)
            ]
            for job in range(jobs)
        ]
        busy = {}
        while (waiting := missing_runs(runs, names, seeds)) or busy:
            waiting = [run for run in waiting if run not in busy.values()]
            for job, pair in enumerate(pairs):
                results([process for process in pair if not process.running])  # Raises why it ended.
                if job in busy and (curves := pair[0].drain("curve")):
                    name, settings, seed = busy.pop(job)
                    curve = [[tokens, loss] for tokens, loss, _ in curves[0]]
                    runs.append({"method": name, "settings": settings, "seed": seed, "curve": curve})
                    save()
                    note(f"{name} {settings} seed {seed}: {curve[-1][1]} in {curves[0][-1][2]:.0f} s")
                elif job not in busy and waiting:
                    name, settings, seed = busy[job] = waiting.pop(0)
                    order = {"name": name, "settings": settings, "seed": seed, "steps": record["steps"]}
                    order |= {"points": POINTS, "group_name": f"{local.env['RINGLET_NAME']}-{next(numbers)}"}
                    for process in pair[: METHODS[name].hosts]:
                        process.tell(order)
            time.sleep(0.1)
