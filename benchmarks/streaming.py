"""Large models in little memory: peaks against limits, streamed against resident, and plans against others.

    python -m benchmarks.streaming fit qwen3-8b 3
    python -m benchmarks.streaming fit qwen3-8b 4.5 4.5 --quantize nf4
    python -m benchmarks.streaming streamed
    python -m benchmarks.streaming plans
    python -m benchmarks.streaming quality
    python -m benchmarks.streaming paper

Models have published shapes and random bfloat16 weights, and are trained with rank-16 LoRA. Sizes are in GB.
A peak is the process's greatest resident size, with Python, the libraries and the pages of mapped files.
"""

import bisect
import contextlib
import functools
import itertools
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
from lab.models import fetch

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
    plans, reports, busy = [], [], []
    with (
        ringlet.join(size=size, elastic=size > 1, timeout=PATIENCE) as group,
        ringlet.torch.Pipeline(group, folder, batches, on_plan=plans.append, **settings) as pipeline,
    ):
        me = group.members[group.rank].id
        for step in pipeline.train(steps):
            reports.append(step)
            busy.append(time.process_time())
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
            "busy": (busy[-1] - busy[0]) / max(len(busy) - 1, 1),
            "results": [value for step in reports for value in (step.loss, step.grad_norm)],
        }


@contextlib.contextmanager
def model_and_lab(shape, kept, **changes):
    harness.enter_private_network()
    with tempfile.TemporaryDirectory() as scratch, Lab() as lab:
        (folder := Path(kept or scratch, "model").resolve()).mkdir(parents=True, exist_ok=True)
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
            *(f"{each['predicted']:.1f}", f"{each['seconds']:.1f}", f"{each['busy']:.1f}"),
        ]
        for name, each in runs
    ]
    columns = [
        "Run",
        "Holds",
        "Micro-batch",
        "Plan (GB)",
        "Peak (GB)",
        "Predicted (s)",
        "Step (s)",
        "CPU (s)",
    ]
    print_table(f"{title}; {harness.machine()}", columns, rows)


options = harness.shared_options(
    click.option("--kept", metavar="DIR", help="Keep the model and its 4-bit form here for other runs."),
    click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True),
    click.option("--examples", type=click.IntRange(min=1), default=4, show_default=True),
    click.option("--tokens", type=click.IntRange(min=2), default=128, show_default=True, help="In each."),
)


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


# Each host's slowdown and memory, and the link.
HOMES = {
    "equal hosts, 1 Gbit/s": ([1, 1], [None, None], "1gbit"),
    "one 4 times slower, 20 Mbit/s": ([1, 4], [None, None], "20mbit"),
    "one twice slower, the other small, 100 Mbit/s": ([1, 2], [0.9, None], "100mbit"),
}


@main.command()
@options
@click.option(
    "--home", "homes", type=click.IntRange(0, len(HOMES) - 1), multiple=True, help="By default all."
)
def plans(homes, kept, **job):
    """The planner's choice, each split that can be forced, and the first host alone. A core for each host."""
    runs = []
    with model_and_lab("tinyllama", kept, num_hidden_layers=4) as start:
        for name in (list(HOMES)[number] for number in homes or range(len(HOMES))):
            slowdowns, limits, rate = HOMES[name]
            own = [{"slowdown": each} for each in slowdowns]
            runs.append((f"{name}: alone", start(limits[:1], **job)[0].result(PATIENCE)))
            for split in "data", "pipeline", "auto":
                first, _ = results(start(limits, rate, own, split=split, **job), PATIENCE)
                runs.append((f"{name}: {split} -> {first['split']}", first))
    show("The first host of each run", runs)


def validation_losses(folder, steps):
    import torch
    from transformers import AutoTokenizer

    import ringlet.torch
    from examples.gpt import read_text

    text = " ".join(read_text()[:400_000].decode().split())
    windows = torch.tensor(AutoTokenizer.from_pretrained(folder)(text).input_ids).unfold(0, 64, 64)
    order, rows = torch.randperm(len(windows), generator=torch.Generator().manual_seed(1)), []
    examples = [{"input_ids": window[None]} for window in windows[order]]
    for quantize in None, "nf4":
        data = lambda index: examples[32 + 4 * index :][:4], examples[:32]
        with (
            ringlet.join(size=1) as group,
            ringlet.torch.Pipeline(
                group, folder, *data, lora_rank=16, lr=1e-3, quantize=quantize
            ) as pipeline,
        ):
            before, _ = pipeline.evaluate(), list(pipeline.train(steps))
            rows.append([quantize or "bfloat16", f"{before:.4f}", f"{pipeline.evaluate():.4f}"])
    return rows


@main.command()
@click.option("--steps", type=click.IntRange(min=1), default=20, show_default=True)
def quality(steps):
    """SmolLM2-135M's validation loss on the Bible, in 16 and in 4 bits."""
    folder = fetch("HuggingFaceTB/SmolLM2-135M")
    harness.enter_private_network()
    with Lab() as lab:
        rows = lab.host().start(validation_losses, str(folder), steps).result(PATIENCE)
    print_table(f"{steps} steps of 4 x 64 tokens", ["Layers", "Before", "After"], rows)


def on_paper(shape, cards, in_4_bits):
    """The plan for cards of these sizes, each of 50 TFLOPS on a bus of 12 GB/s, with links of 1 Gbit/s."""
    from ringlet._pipeline.planning import packing
    from ringlet._pipeline.planning.estimate import Cost, Machine, Size, Tokens, Work
    from ringlet._pipeline.planning.planner import DoesNotFit, Planner

    config = shapes.SHAPES[shape]
    width, inner, count = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    queries, keys = 128 * config["num_attention_heads"], 128 * config["num_key_value_heads"]
    maps = [(width, queries), (width, keys), (width, inner)] * 2 + [(width, inner)]
    values, trained = sum(a * b for a, b in maps), 4 * 16 * sum(map(sum, maps))
    frozen, table = int(values * (0.516 if in_4_bits else 2)), 2 * config["vocab_size"] * width
    sizes = [
        Size("", range(n, n + 1), frozen + 4 * trained, trained, 3 * trained, frozen) for n in range(count)
    ]
    units = [
        Size("embedding", range(0), table, 0, 0, table),
        *sizes,
        Size("head", range(0), table, 0, 0, table),
    ]
    # What autograd keeps of a token: the inputs of the maps, norms and attention, and the activation's.
    kept = 2 * (6 * width + 4 * queries + 4 * keys + 3 * inner)
    decoding = 2 * 2.5 * values / 400e9 * in_4_bits
    layer = Cost(4 * values / 50e12, 2 * values / 50e12, kept, 2 * width, 2 * values * in_4_bits, decoding)
    last = Cost(2 * table / 50e12, 0, 16 * width, 2 * width, 530 << 20, readings=2 / 660)
    costs, names = (Cost(output=2 * width), *[layer] * count, last), list(map(str, range(len(cards))))
    machines = [
        Machine(n, n, "cuda", 0, int(0.85e9 * c), costs, None, "", 12e9)
        for n, c in zip(names, cards, strict=True)
    ]
    work = Work(units, False, 16, bits=16, tokens=Tokens(8192, 16, 1024, packing.capacities(8192)))
    with contextlib.suppress(DoesNotFit):
        return Planner(work, machines, dict.fromkeys(itertools.permutations(names, 2), 1e9)).choose("auto")


@main.command()
def paper():
    """No card is used, and 85% of one counts. A step has 16 examples of 512 tokens, and at most 1,024."""
    rows = []
    for shape, several in ("qwen3-8b", [8]), ("qwen3-32b", [8] * 3), ("llama-70b", [24] * 2):
        for in_4_bits in False, True:
            plan_for = functools.cache(lambda size, job=(shape, in_4_bits): on_paper(job[0], [size], job[1]))
            least = next(size for size in range(2, 200) if plan_for(size))
            resident = bisect.bisect(
                range(200), False, least, key=lambda n: plan_for(n).stages[0].streamed <= 1
            )
            rows.append([shape, 4 if in_4_bits else 16, least, resident])
            print(f"{shape} in {rows[-1][1]} bits on {several} GB:", on_paper(shape, several, in_4_bits))
    print_table("The smallest single card", ["Shape", "Bits", "Streamed (GB)", "Streams no layer (GB)"], rows)


if __name__ == "__main__":
    main()
