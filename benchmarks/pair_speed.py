"""How much faster two hosts fine-tune than one, with default options, on chats of uneven length.

    python -m benchmarks.pair_speed

Each host has one core. Every run measures the hosts and plans anew, and makes two steps that do not count.
Then one host and the pair take turns, a step each. Last, both hosts make a step of their own at once, which
shows the most that two could gain on this machine.
"""

import random
import time

import click

from benchmarks import harness, shapes
from benchmarks.harness import note, parse_rate, print_table
from benchmarks.training_links import PATIENCE, ask
from lab import Lab, listen, report, results
from lab.models import fetch


def trainer(folder, mean, split, **join):
    import torch

    import ringlet.torch

    def batches(index):
        chance, made = random.Random(index), []
        for _ in range(16):
            ids = torch.tensor([chance.choices(range(32_000), k=int(mean * chance.uniform(0.3, 1.7)))])
            prompt = torch.arange(ids.shape[1]) < 0.4 * ids.shape[1]
            made.append({"input_ids": ids, "labels": ids.masked_fill(prompt, -100)})
        return made

    with (
        ringlet.join(**join) as group,
        ringlet.torch.Pipeline(group, folder, batches, lora_rank=16, split=split, on_plan=print) as pipeline,
    ):
        for made in pipeline.train(50):  # Too few for either side to compile its layers.
            yield made.tokens, made.split


def host(folder, mean, split):
    trainers = {"one": trainer(folder, mean, "auto", size=1)}
    while name := listen(PATIENCE):
        if name not in trainers:
            for earlier in trainers.keys() - {"one"}:
                trainers.pop(earlier).close()
            trainers[name] = trainer(folder, mean, split, name=name, size=2, elastic=True)
        started = time.perf_counter()
        report("step", [*next(trainers[name]), time.perf_counter() - started])
    for each in trainers.values():
        each.close()


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@click.option("--rate", default="100mbit", show_default=True, type=parse_rate)
@click.option("--mean", type=click.IntRange(min=8), default=250, show_default=True, help="Tokens in a chat.")
@click.option("--split", type=click.Choice(["auto", "data", "pipeline"]), default="auto", show_default=True)
@click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--steps", type=click.IntRange(min=1), default=2, show_default=True, help="In each run.")
def main(rate, mean, split, runs, steps):
    folder, rows = fetch(shapes.TOKENIZER), []
    harness.enter_private_network()

    def speed(answers):
        return sum(tokens for tokens, _, _ in answers) / sum(seconds for _, _, seconds in answers)

    with Lab() as lab:
        hosts = [lab.hosts(1, rate=rate, core=core)[0] for core in harness.cores()[:2]]
        pair = [each.start(host, folder, mean, split) for each in hosts]
        ask(pair, "one", "step")
        for run in (f"run{number}" for number in range(runs)):
            for _ in range(2):
                ask(pair, run, "step")
            turns = [(ask(pair[:1], "one", "step")[0], ask(pair, run, "step")[0]) for _ in range(steps)]
            one, two = zip(*turns, strict=True)
            ratios = speed(two) / speed(one), 2 * speed(ask(pair, "one", "step")) / speed(one)
            rows.append([two[-1][1], f"{speed(one):.0f}", f"{speed(two):.0f}", *(f"{r:.2f}" for r in ratios)])
            note(str(rows[-1]))
        ask(pair, None)
        results(pair)
        note(pair[0].stdout)
    header = ["Split", "One host, tokens a second", "Two hosts", "Ratio", "Two that exchange nothing"]
    print_table(f"16 chats of {mean} tokens a step, {rate or 'unshaped'}; {harness.machine()}", header, rows)


if __name__ == "__main__":
    main()
