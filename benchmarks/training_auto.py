"""Tokens a second of `compression="auto"` beside each fixed method, and the time that it takes to settle.

    python -m benchmarks.training_auto --rate 100mbit

Two hosts with one core each train the model of `benchmarks.training`, inside `group.steps`. The same two
processes hold every run, and the runs take turns. A fixed method whose bytes alone need over 1 s a step is
left out. Settling is timed from the first step's start to the end of the step that last changed the method.
"""

import contextlib
import logging
import statistics
import time

import click

from benchmarks import harness
from benchmarks.harness import note, print_table
from benchmarks.training_links import PATIENCE, ask, two_hosts
from benchmarks.training_methods import BATCH, TOKENS
from lab import listen, report
from lab.host import bits_per_second
from ringlet._training.averaging.ladder import LADDER

VALUES = 3.3e6
AUTO = -1


class Choices(logging.Handler):
    def __init__(self):
        super().__init__()
        self.said = []
        logging.getLogger("ringlet").addHandler(self)
        logging.getLogger("ringlet").setLevel(logging.INFO)

    def emit(self, record):
        if 'compression "auto"' in record.getMessage():
            self.said.append(record.getMessage())


def train(group, windows, place):
    """Yields the updates made, after each step or round. Fixed rounds are `ringlet.torch.DiLoCo`."""
    import torch

    import ringlet.torch
    from examples.gpt import GPT

    torch.manual_seed(0)
    model, length = GPT(), 1 if place == AUTO else LADDER[place].steps
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    state = {"model": model, "sampler": ringlet.Sampler(len(windows), length * BATCH)}
    averager = None
    if place == AUTO:
        averager = ringlet.torch.Averager(model, group, compression="auto", optimizer=optimizer)
        state["averager"] = averager
    elif length == 1:
        averager = ringlet.torch.Averager(model, group, compression=LADDER[place].compression)
    else:
        options = {"outer_lr": 1, "outer_momentum": 0, "fragments": length - 1, "overlap": 1}
        optimizer = ringlet.torch.DiLoCo(
            optimizer, group, local_steps=length, compression=LADDER[place].compression, **options
        )
    state["optimizer"] = optimizer
    for step in group.steps(10**6, state):
        yield step.index * length
        for batch in windows[torch.from_numpy(state["sampler"].batch())].split(BATCH):
            averager.backward(model(batch), weight=len(batch)) if averager else model(batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def host(rank, store, text, places):
    import ringlet
    from benchmarks.training_tasks import from_scratch

    windows, choices, runs, done = (
        from_scratch(text, "cpu")["data"][0],
        Choices(),
        {},
        dict.fromkeys(places, 0),
    )
    with contextlib.ExitStack() as stack:
        for place in places:
            group = stack.enter_context(ringlet.join(f"rung-{place}", size=2, timeout=120))
            runs[place] = group, train(group, windows, place)
            next(runs[place][1])
        while (order := listen(PATIENCE)) is not None:
            place, steps = order
            (group, run), before, changes = runs[place], done[place], []
            group.barrier()
            started = time.perf_counter()
            while done[place] < before + steps:
                done[place] = next(run)
                changes += [[time.perf_counter() - started, text] for text in choices.said]
                choices.said.clear()
            report("turn", [done[place] - before, time.perf_counter() - started, changes])


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@click.option("--rate", default="100mbit", show_default=True, type=harness.parse_rate)
@click.option(
    "--rounds", type=click.IntRange(min=1), default=7, show_default=True, help="After one to warm up."
)
@click.option("--steps", type=click.IntRange(min=1), default=6, show_default=True, help="In a turn.")
@click.option("--then", type=harness.parse_rate, help="Change to this rate at the end, and settle again.")
@click.option("--text", type=click.Path(exists=True, dir_okay=False, resolve_path=True), help="[the Bible]")
def main(rate, rounds, steps, then, text):
    harness.enter_private_network()
    speed = bits_per_second(rate) if rate else float("inf")
    fixed = [n for n, rung in enumerate(LADDER) if VALUES * min(rung.bits, 32) / rung.steps < speed]
    fixed = fixed or [len(LADDER) - 1]
    speeds, clock = {place: [] for place in [AUTO, *fixed]}, 0.0

    def turn(place):
        nonlocal clock
        turns = ask(pair, [place, steps], "turn")
        seconds = max(each[1] for each in turns)
        for moment, choice in turns[0][2]:
            click.echo(f"After {clock + moment:.1f} s: {choice}")
        clock += seconds * (place == AUTO)
        return 2 * TOKENS * turns[0][0] / seconds, len(turns[0][2])

    with two_hosts(rate, host, text, list(speeds)) as (hosts, pair):
        for number in range(rounds + 1):
            note(f"round {number} of {rounds}")
            for place, samples in speeds.items():
                samples.append(turn(place)[0])
        if then:
            click.echo(f"The link changes to {then}.")
            for each in hosts:
                each.interface.shape(then)
            clock = 0.0
            while clock < 60 and not turn(AUTO)[1]:
                pass
    best = max(fixed, key=lambda place: statistics.median(speeds[place][1:]))
    rows = []
    for place, (_, *samples) in speeds.items():
        ratios = [own / other for own, other in zip(samples, speeds[best][1:], strict=True)]
        against = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        label = '"auto"' if place == AUTO else LADDER[place].sends
        rows.append([label, f"{statistics.median(samples):,.0f}", against])
    title = f"{rate or 'unshaped'}, {rounds} turns of {steps} steps; {harness.machine()}"
    print_table(title, ["", "Tokens a second", "Against the best fixed method"], rows)


if __name__ == "__main__":
    main()
