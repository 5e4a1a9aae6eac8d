"""Machines that train one job after another. Each job is a fork, as importing transformers takes seconds."""

import logging
import math
import os
import random
import signal
import sys
import threading
import time
import traceback

import psutil
import torch

import ringlet
from lab import listen, report
from ringlet.torch._stage.units import digest_of
from tests.pipeline import jobs, modules
from tests.training.dictated import dictate


def serve():
    """Reports how each job `ended`: with its result, its error's text, or None if it was killed."""
    import torch._dynamo  # noqa: F401
    import transformers

    from ringlet.torch._stage import gradient_sum

    gradient_sum.LEAST_BUCKET = 1024  # So that a tiny model's gradients too travel beside its backward pass.
    for kind in jobs.SETTINGS:
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    while job := listen(3600):
        if not (child := os.fork()):
            report("pid", os.getpid())
            try:
                report("ended", run(**job))
            except BaseException as error:
                traceback.print_exc()
                report("ended", f"{type(error).__name__}: {error}")
            sys.stderr.flush()
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            report("ended", None)


def open_pipeline(group, model, room=None, **settings):
    """`room` is the memory that the process may use beyond what it holds now."""
    if room:
        settings["memory"] = psutil.Process().memory_info().rss + room
    if model == "infinite":  # in one micro-batch of the second step
        settings["batches"] = lambda index: [
            (x * (math.inf if (index, len(x)) == (1, 3) else 1), y) for x, y in modules.batches(index)
        ]
        model = "mixed"
    if model in ("mixed", "slow"):
        return modules.pipeline(group, getattr(modules, model)(), **settings)
    if model.endswith("tables"):
        with torch.device("meta"):
            empty = modules.tables(streams=model != "tables")
        return modules.pipeline(group, empty, **settings)
    return jobs.pipeline(group, model, **settings)


def bytes_sent():
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent


def run(model, steps, join, kills=(), sizes=(), slowdown=1, places=(), copied=(), starved=None, **settings):
    """After each step in `kills`, the stage at that place dies within about a step.

    After each step in `sizes`, training waits until the plan has that many stages. Once the first plan is
    made, a `Slow` module takes `slowdown` times as long. `places` has each step's rung under "auto".
    After each step in `copied`, training waits until there is a whole copy of some step.
    After the step `starved`, a `Table` fails to allocate.
    """
    kills, sizes, timer, plans, reports = dict(kills), dict(sizes), None, [], []

    if places:
        dictate(lambda: places[pipe.step])

    def note(plan):
        plans.append({"split": plan.split, "reason": plan.reason, "holds": [s.holds for s in plan.stages]})
        plans[-1]["streamed"] = [stage.streamed for stage in plan.stages]
        plans[-1]["own layers"] = len(plan.stage_of(group.members[group.rank].id).layers)

    with ringlet.join(**join) as group, open_pipeline(group, model, on_plan=note, **settings) as pipe:
        started, before = pipe.step, pipe.evaluate()
        modules.Slow.seconds *= slowdown
        sent = -bytes_sent()
        for step in pipe.train(steps):
            reports.append([step.step, step.loss, step.members, step.split])
            report("step", step.step)
            modules.Table.failures += step.step == starved
            if step.step in sizes and timer:
                timer.join()
            while step.step in sizes and len(pipe.plan.stages) != sizes[step.step]:
                time.sleep(0.1)
                pipe.evaluate()
            while step.step in copied and not pipe._run._replication.whole.step:
                time.sleep(0.1)
                pipe.evaluate()
            me = group.members[group.rank].id
            if step.step in kills and step.step > started and pipe.plan.stages[kills[step.step]].member == me:
                delay = random.SystemRandom().uniform(0, 1.5 * step.seconds)
                timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
                timer.start()
        sent += bytes_sent()
        validation, tensors = pipe.evaluate(), jobs.gathered(pipe)
        sample = pipe.generate(jobs.PROMPT, 4) if os.path.isdir(model) else None
        return {
            "started": started,
            "before": before,
            "sent": sent,
            "held": digest_of(pipe._stage.shard.weights()),
            "plans": plans,
            "reports": reports,
            "losses": list(pipe.losses.values()),
            "validation": validation,
            "sample": sample,
            "tensors": {name: tensor.flatten()[:8] for name, tensor in tensors.items()},
        }
