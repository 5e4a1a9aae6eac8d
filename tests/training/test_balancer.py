"""The balancer. Its members' work is counted on a made-up clock, so that no result depends on timing."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest

import ringlet
from lab import results
from ringlet._group.future import waited
from ringlet._training.data import balancer as balancing


def test_shares_are_the_best_that_a_search_finds():
    random = np.random.default_rng(0)
    for _ in range(200):
        speeds, total = np.exp(2 * random.standard_normal(3)), int(random.integers(3, 20))
        shares = np.array(list(balancing.apportion(total, dict(zip("abc", speeds, strict=True))).values()))
        splits = [(a, b, total - a - b) for a, b in itertools.product(range(1, total), repeat=2)]
        best = min(max(split / speeds) for split in splits if min(split) > 0)
        assert shares.sum() == total and shares.min() >= 1 and max(shares / speeds) == best


def member(cost):
    clock = SimpleNamespace(now=0.0)
    balancing._busy_clock = lambda: clock.now
    with ringlet.join(size=2) as group:
        sampler, batches = ringlet.Sampler(1000, 9), []
        state = {"sampler": sampler, "balancer": ringlet.Balancer(group, sampler=sampler)}
        for step in group.steps(30, state, drift_every=1):
            batch = sampler.batch()
            # Halfway, the two trade speeds.
            clock.now += len(batch) * (cost if step.index < 10 else 3 - cost)
            group.all_reduce(np.array(batch.mean()), "mean", weight=len(batch))
            batches.append(batch)

        weights, sampler, rounds = np.zeros(1), ringlet.Sampler(1000, 6 * 4), []
        diloco = ringlet.DiLoCo(weights, group, local_steps=6, outer_lr=1, outer_momentum=0)
        balancer = ringlet.Balancer(group, sampler=sampler, diloco=diloco)
        for _ in group.steps(4, {"balancer": balancer, "diloco": diloco, "sampler": sampler}):
            before = weights[0]
            for _ in range(steps := diloco.local_steps):
                clock.now += cost
                weights += 1
                diloco.step(weights)
            rounds.append([steps, len(sampler.batch()), weights[0] - before])
        return batches, rounds


def test_batches_and_local_steps_follow_speed(local):
    processes = [local.start(member, cost) for cost in (1, 2)]
    (fast, fast_rounds), (slow, slow_rounds) = results(processes, timeout=150)
    sizes = [(len(a), len(b)) for a, b in zip(fast, slow, strict=True)]
    assert sizes[:10] == [(9, 9)] * 2 + [(12, 6)] * 8 and sizes[-1] == (6, 12)
    assert len({index for batch in fast + slow for index in batch}) == 30 * 18
    assert fast_rounds[0] == slow_rounds[0] == [6, 24, 6]
    mean = pytest.approx((8 * 8 + 4 * 4) / 12)
    assert fast_rounds[-1] == [8, 32, mean] and slow_rounds[-1] == [4, 16, mean]
    assert "drifted" not in processes[0].stderr


def waiter(late):
    """The seconds that counted as waiting, and those that passed, in a blocking call and on a future."""
    found = []
    with ringlet.join(size=2) as group:
        for call in (group.barrier, lambda: group.barrier_async().result()):
            time.sleep(0.3 * late)
            before, started = waited.seconds, time.perf_counter()
            call()
            found.append([waited.seconds - before, time.perf_counter() - started])
    return found


def test_waiting_for_the_group_is_counted_once(local):
    early, _ = results([local.start(waiter, late) for late in (False, True)], timeout=150)
    assert all(0 < counted <= passed for counted, passed in early)


def test_mistakes_are_named():
    with ringlet.join(size=1) as group:
        with pytest.raises(ValueError, match="something to share"):
            ringlet.Balancer(group)
        with pytest.raises(TypeError, match="sampler must be"):
            ringlet.Balancer(group, sampler=range(3))
        with pytest.raises(ValueError, match="multiple of local_steps"):
            diloco = ringlet.DiLoCo(np.zeros(1), group, local_steps=4)
            ringlet.Balancer(group, sampler=ringlet.Sampler(10, 6), diloco=diloco)
