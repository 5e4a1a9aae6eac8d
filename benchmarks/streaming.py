"""Large models in little memory: peaks against limits, streamed against resident, and plans against others.

    python -m benchmarks.streaming fit qwen3-8b 3
    python -m benchmarks.streaming fit qwen3-8b 4.5 4.5 --quantize nf4
    python -m benchmarks.streaming streamed
    python -m benchmarks.streaming plans
    python -m benchmarks.streaming paper

Models have published shapes and random bfloat16 weights, and are trained with rank-16 LoRA. Sizes are in GB.
A peak is the process's greatest resident size, with Python, the libraries and the pages of mapped files.
"""

import contextlib
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import click

from benchmarks import harness, shapes
from benchmarks.harness import print_table
from lab import Lab, report, results

PATIENCE = 1800


def member(folder, size, gigabytes, steps, examples, tokens, slowdown=1, cold=False, **settings):
    """With a `slowdown` it sleeps after each product. If `cold`, the system caches no streamed tensor."""
    import torch

    import ringlet.torch
    from ringlet._models.store import Store
    from ringlet.torch._stage.hf import head, lora

    def batches(index):
        ids = torch.randint(32_000, (examples, 1, tokens), generator=torch.Generator().manual_seed(index))
        return [{"input_ids": row} for row in ids]

    def slowly(rows, weight, product=lora.product):
        started, output = time.thread_time(), product(rows, weight)
        pause = (slowdown - 1) * (time.thread_time() - started)
        if output.requires_grad:
            output.register_hook(lambda _: time.sleep(pause))
        time.sleep(pause)
        return output

    def evicting(store, tensor, read=Store.read, **options):
        with Path(folder, tensor.shard).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return read(store, tensor, **options)

    if slowdown > 1:
        lora.product = head.product = slowly
    if cold:
        Store.read = evicting
    settings |= {"lora_rank": 16, "memory": gigabytes and int(gigabytes * 1e9)}
    plans, reports = [], []
    with (
        ringlet.join(size=size, elastic=size > 1, timeout=PATIENCE) as group,
        ringlet.torch.Pipeline(group, folder, batches, on_plan=plans.append, **settings) as pipeline,
    ):
        me = group.members[group.rank].id
        for step in pipeline.train(steps):
            reports.append(step)
            report("step", step.step)
        stage, plan = pipeline.plan.stage_of(me), pipeline.plan
        return {
            "holds": stage.holds + stage.savings,
            "split": plan.split if len(plan.working) > 1 else "alone",
            "capacity": plan.capacity,
            "plan": max(each.stage_of(me).memory for each in plans) / 1e9,
            "peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9,
            "predicted": plan.seconds,
            "seconds": statistics.median(step.seconds for step in reports[-2:]),
            "results": [value for step in reports for value in (step.loss, step.grad_norm)],
        }


@contextlib.contextmanager
def model_and_lab(shape, kept, **changes):
    harness.enter_private_network()
    with tempfile.TemporaryDirectory() as scratch, Lab() as lab:
        (folder := Path(kept or scratch, "model")).mkdir(parents=True, exist_ok=True)
        if not (folder / "config.json").exists():
            lab.host().start(shapes.write_model, str(folder), shape, **changes).result(PATIENCE)

        def start(limits, rate="1gbit", own=({},) * 9, **job):
            env = {"RINGLET_HOME": str(folder.with_name("home"))}
            return [
                host.start(member, str(folder), len(limits), limit, env=env, **job | each)
                for host, limit, each in zip(lab.hosts(len(limits), rate=rate), limits, own, strict=False)
            ]

        yield start


def show(title, runs):
    rows = [
        [
            *(name, each["holds"], each["capacity"], f"{each['plan']:.2f}", f"{each['peak']:.2f}"),
            *(f"{each['predicted']:.1f}", f"{each['seconds']:.1f}"),
        ]
        for name, each in runs
    ]
    columns = ["Run", "Holds", "Micro-batch", "Plan (GB)", "Peak (GB)", "Predicted (s)", "Step (s)"]
    print_table(f"{title}; {harness.machine()}", columns, rows)


def options(command):
    for option in (
        click.option("--kept", metavar="DIR", help="Keep the model and its 4-bit form here for other runs."),
        click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True),
        click.option("--examples", type=click.IntRange(min=1), default=4, show_default=True),
        click.option("--tokens", type=click.IntRange(min=2), default=128, show_default=True, help="In each."),
    ):
        command = option(command)
    return command


@click.group(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
def main():
    pass


@main.command()
@options
@click.argument("shape", type=click.Choice(shapes.SHAPES))
@click.argument("limits", type=float, nargs=-1, required=True)
@click.option("--quantize", type=click.Choice(["nf4"]))
def fit(shape, limits, kept, **job):
    """A pipeline of a host for each limit."""
    with model_and_lab(shape, kept) as start:
        outcomes = results(start(limits, split="pipeline", **job), PATIENCE)
    show(shape, [(f"{limit:g} GB", each) for limit, each in zip(limits, outcomes, strict=True)])


@main.command()
@options
@click.option("--limit", default=1.7, show_default=True, help="Half of the model's size, by default.")
@click.option("--only", type=click.Choice(["cached", "cold", "killed"]), multiple=True)
def streamed(limit, only, kept, **job):
    """From the system's cache, from the disk, and on two hosts of which one is killed after two steps."""
    with model_and_lab("qwen3-1.7b", kept) as start:
        runs = {"resident": start([None], **job)[0].result(PATIENCE)}
        for name in only or ("cached", "cold", "killed"):
            limits = [limit] * (1 + (name == "killed"))
            survivor, *victims = start(limits, cold=name == "cold", split="pipeline", **job)
            for victim in victims:
                while victim.expect("step", PATIENCE) < 2:
                    pass
                victim.kill()
            runs[name] = survivor.result(PATIENCE)
    pairs = (zip(each["results"], runs["resident"]["results"], strict=True) for each in runs.values())
    errors = [max(abs(found / expected - 1) for found, expected in each) for each in pairs]
    title = "Losses and gradients' norms differ by " + ", ".join(f"{error:.0e}" for error in errors[1:])
    show(title, runs.items())


if __name__ == "__main__":
    main()
