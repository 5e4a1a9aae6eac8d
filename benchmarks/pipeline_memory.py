"""Peak memory of a large model on three hosts and on one, and the time to go on after a stage is killed.

    python -m benchmarks.pipeline_memory memory
    python -m benchmarks.pipeline_memory recovery

The model has TinyLlama's shape and random weights, stored as bfloat16, and is trained with LoRA. A peak is
the process's greatest resident size, with Python and the libraries. The hosts share the cores that there are.
"""

import contextlib
import logging
import re
import resource
import tempfile
import time

import click

from benchmarks import harness, shapes
from benchmarks.harness import note, parse_rate, print_table
from lab import Lab, report, results

PATIENCE = 1800
SHAPE = shapes.SHAPES["tinyllama"]


def member(folder, size, steps, dtype, micro_batches, tokens, **settings):
    import torch

    import ringlet.torch

    class Events(logging.Handler):
        def emit(self, record):
            if record.msg == "step %d begins":
                report("begins", [time.time(), len(pipeline.plan.stages)])
            elif loaded := re.fullmatch(r"loaded this machine's part in (\S+) s", record.getMessage()):
                report("loaded", float(loaded[1]))

    def batches(index):
        random = torch.Generator().manual_seed(index)
        ids = torch.randint(SHAPE["vocab_size"], (micro_batches, 1, tokens), generator=random)
        return [{"input_ids": row} for row in ids]

    logging.getLogger("ringlet").addHandler(Events())
    logging.getLogger("ringlet").setLevel(logging.DEBUG)
    settings |= {"lora_rank": 16, "dtype": getattr(torch, dtype)}
    planned = []
    with (
        ringlet.join(size=size, elastic=True, timeout=PATIENCE) as group,
        ringlet.torch.Pipeline(
            group, folder, batches, split="pipeline", on_plan=planned.append, **settings
        ) as pipeline,
    ):
        me = group.members[group.rank].id
        report("place", [stage.member for stage in pipeline.plan.stages].index(me))
        for step in pipeline.train(steps):
            report("step", step.seconds)
        stage = max((plan.stage_of(me) for plan in planned), key=lambda stage: stage.memory)
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {"holds": stage.holds, "plan": stage.memory, "peak": peak, "losses": pipeline.losses}


@contextlib.contextmanager
def model_and_lab(layers):
    harness.enter_private_network()
    with tempfile.TemporaryDirectory() as folder, Lab() as lab:
        parameters = (
            lab.host()
            .start(shapes.write_model, folder, "tinyllama", num_hidden_layers=layers)
            .result(PATIENCE)
        )
        yield folder, f"{parameters / 1e9:.2f}B parameters", lab


options = harness.shared_options(
    click.option("--layers", type=click.IntRange(min=3), default=22, show_default=True),
    click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32"),
    click.option("--micro-batches", type=click.IntRange(min=1), default=4, show_default=True),
    click.option("--tokens", type=click.IntRange(min=2), default=64, show_default=True, help="In each."),
    click.option("--rate", default="100mbit", show_default=True, type=parse_rate),
)


@click.group(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
def main():
    pass


@main.command()
@options
@click.option("--steps", type=click.IntRange(min=1), default=2, show_default=True)
@click.option("--share", default=0.45, show_default=True, help="Of one host's peak, that each of three has.")
def memory(layers, rate, steps, share, **job):
    """Each host's peak, against its plan and against one host's peak."""
    with model_and_lab(layers) as (folder, size, lab):
        hosts = lab.hosts(3, rate=rate)
        alone = hosts[0].start(member, folder, 1, steps, **job).result(PATIENCE)
        job["memory"] = int(share * alone["peak"])
        stages = results([host.start(member, folder, 3, steps, **job) for host in hosts], PATIENCE)
    error = max(abs(loss - alone["losses"][step]) for step, loss in stages[0]["losses"].items())
    rows = [
        [
            *(each["holds"], f"{each['plan'] / 1e9:.2f}", f"{each['peak'] / 1e9:.2f}"),
            *(f"{each['peak'] / each['plan']:.2f}", f"{each['peak'] / alone['peak']:.2f}"),
        ]
        for each in (alone, *stages)
    ]
    title = f"{size} in {job['dtype']}; the losses on three hosts and on one differ by {error:.0e}"
    print_table(title, ["Holds", "Plan (GB)", "Peak (GB)", "Peak / plan", "Peak / one host"], rows)


@main.command()
@options
@click.option("--stage", type=click.IntRange(0, 2), default=1, show_default=True, help="The one to kill.")
def recovery(layers, rate, stage, **job):
    """From a SIGKILL in the middle of a step to the start of the next step on the other two."""
    with model_and_lab(layers) as (folder, size, lab):
        members = [
            host.start(member, folder, 3, 4, checkpoint_every=1, **job) for host in lab.hosts(3, rate=rate)
        ]
        victim = members.pop([process.expect("place", PATIENCE) for process in members].index(stage))
        *_, seconds = (victim.expect("step", PATIENCE) for _ in range(3))
        time.sleep(seconds / 2)
        killed = time.time()
        victim.kill()
        note("killed")
        holds = [outcome["holds"] for outcome in results(members, PATIENCE)]
        rows = []
        for process, held in zip(members, holds, strict=True):
            began = next(when for when, stages in process.drain("begins") if stages == 2)
            rows.append([held, f"{began - killed:.1f}", process.drain("loaded")[-1]])
    title = f"{size} in {job['dtype']}, after stage {stage} is killed; {harness.machine()}"
    print_table(title, ["Survivor holds", "Next step starts after (s)", "Of which loading (s)"], rows)


if __name__ == "__main__":
    main()
