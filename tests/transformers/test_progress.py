"""The arithmetic of epochs and schedules, under random losses and joins."""

import math
import random

from lab import needs_module


def test_examples_are_used_once_and_the_schedule_ends_with_the_data():
    needs_module("transformers")
    for seed in range(300):
        check(random.Random(seed))


def check(generator):
    import ringlet
    from ringlet.transformers._progress import DataProgress

    length, epochs = generator.randint(1, 40), generator.choice([0.3, 1, 1.5, 3])
    progress, sampler = DataProgress(length, -1, epochs), ringlet.Sampler(length, 1, shuffle=False)
    progress.planned_batch = batch = generator.randint(1, 12)
    used, steps, forecast = [[]], 0, None
    while True:
        if forecast is None or generator.random() < 0.2:
            progress.sizes = {member: generator.randint(1, 5) for member in "abc"[: generator.randint(1, 3)]}
            forecast = steps + progress.steps_left(steps)
        assert steps + progress.steps_left(steps) == forecast
        if steps == forecast:
            break
        if progress.epoch_over:
            progress.start_epoch(progress.epoch + 1)
            used.append([])
        assert progress.schedule_step(steps) < progress.planned_steps()
        members = list(progress.sizes)
        contributors = [member for member in members if generator.random() < 0.9]
        for member in contributors or members[:1]:
            mine, horizon = progress.deal(sampler, members, member)
            if mine and contributors:
                assert progress.oldest <= min(sampler.batch()) <= max(sampler.batch()) < horizon
                used[-1] += sampler.batch().tolist()
        progress.advance(sampler, contributors)
        steps, forecast = steps + 1, forecast if contributors == members else None

    epoch_steps = math.ceil(length / batch)
    whole, rest = divmod(math.ceil(epochs * epoch_steps), epoch_steps)
    assert list(map(sorted, used)) == [list(range(length))] * whole + [list(range(rest * batch))] * bool(rest)
    assert progress.schedule_step(steps) == progress.planned_steps()
