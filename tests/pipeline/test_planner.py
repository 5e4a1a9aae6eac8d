"""Plans for made-up machines, against a search of every cut and a simulation of the schedule."""

import dataclasses
import functools
import itertools
import random

import pytest

from ringlet._pipeline.planning import estimate
from ringlet._pipeline.planning.estimate import Cost, Machine, Size, Work
from ringlet._pipeline.planning.plan import in_flight
from ringlet._pipeline.planning.planner import DoesNotFit, Planner

GB = 10**9
LAYERS, MICRO_BATCHES = 12, 16


def work(trained=0.001):
    """Every unit has 1 GB of frozen weights, and this many GB that are trained."""
    sizes = GB + 4 * int(trained * GB), int(trained * GB), 3 * int(trained * GB), GB
    layers = [Size("", range(number, number + 1), *sizes) for number in range(LAYERS)]
    ends = [Size(role, range(0), *sizes) for role in ("embedding", "head")]
    return Work([ends[0], *layers, ends[1]], False, MICRO_BATCHES)


def machine(name, seconds=1.0, gigabytes=100, kept=0, disk=0):
    layer = Cost(seconds, seconds / 2, int(kept * GB), 10**6)
    costs = (Cost(output=10**6), *[layer] * (LAYERS + 1))
    return Machine(name, name, "cpu", 0, int(gigabytes * GB), costs, streaming_speed=disk * GB)


def plan(*machines, split="pipeline", mbit=1000, links=(), running=False, **options):
    speeds = dict.fromkeys(itertools.permutations([each.member for each in machines], 2), mbit * 1e6)
    return Planner(work(**options), machines, speeds | dict(links)).choose(split, running=running)


def simulated(seconds):
    """A step's time when each stage, with these seconds for a micro-batch, follows the schedule."""
    orders = []
    for place in range(len(seconds)):
        ahead = in_flight(len(seconds) - 1 - place, MICRO_BATCHES)
        passes = [((-1, n - ahead), (1, n)) for n in range(MICRO_BATCHES + ahead)]
        orders.append([(way, n) for pair in passes for way, n in pair if 0 <= n < MICRO_BATCHES])

    @functools.cache
    def end(place, index):
        way, number = orders[place][index]
        source = place - way
        given = end(source, orders[source].index((way, number))) if 0 <= source < len(seconds) else 0
        return max(given, end(place, index - 1) if index else 0) + seconds[place] / 2

    return end(0, len(orders[0]) - 1)


@pytest.mark.parametrize("seed", range(5))
def test_the_plan_is_within_a_tenth_of_the_best_order_and_cuts(seed):
    draw = random.Random(seed)
    speeds = {name: draw.uniform(1, 4) for name in "abc"}
    best = min(
        simulated([speeds[name] * (b - a) for name, (a, b) in zip(order, itertools.pairwise(cuts))])  # noqa: B905
        for order in itertools.permutations(speeds)
        for cuts in ((0, *inner, LAYERS + 1) for inner in itertools.combinations(range(1, LAYERS + 1), 2))
    )
    chosen = plan(*itertools.starmap(machine, speeds.items()))
    took = simulated([speeds[s.name] * len(set(s.units) - {0}) for s in chosen.working])
    assert took <= 1.1 * best
    assert chosen.seconds == pytest.approx(took, rel=0.1)


def test_memory_limits_a_fast_machine_and_a_hopeless_one_stands_by():
    chosen = plan(machine("fast", 0.1, gigabytes=4.5), machine("big"), machine("slow", 500, gigabytes=0.5))
    assert {s.name: len(s.units) for s in chosen.stages} == {"fast": 4, "big": 10, "slow": 0}
    assert "better without slow" in chosen.reason
    assert not plan(machine("a"), machine("b"), machine("slow", 500)).stage_of("slow").layers


def test_a_slow_link_is_kept_out_of_the_pipeline():
    chosen = plan(*map(machine, "abc"), links={("a", "b"): 1e5})
    assert [stage.name for stage in chosen.working][1] == "c"


def test_layers_move_only_if_the_steps_to_come_make_up_for_the_pause():
    even = plan(machine("a"), machine("b"))

    def improved(slowdown, mbit, steps):
        planner = Planner(work(trained=0.1), [machine("a"), machine("b", slowdown)], {("a", "b"): mbit * 1e6})
        return planner.improve(even, "pipeline", steps)

    # Moving two or three layers saves about a minute a step, and takes over ten minutes at 5 Mbit/s.
    assert improved(2, mbit=5, steps=3) is None
    for better in improved(2, mbit=5, steps=100), improved(2, mbit=1000, steps=3):
        assert len(better.units_of("b")) < len(even.units_of("b"))
    assert improved(1.01, mbit=1000, steps=10**6) is None


def test_activations_are_recomputed_only_where_they_would_not_fit():
    chosen = plan(machine("a", gigabytes=9, kept=0.5), machine("b", kept=0.5))
    assert {stage.name: stage.recompute for stage in chosen.stages}["b"] == 0
    (stage,) = plan(machine("a", gigabytes=16, kept=0.5)).stages
    assert stage.recompute and stage.memory <= stage.limit


def test_only_as_much_is_streamed_as_memory_demands():
    stages = [plan(machine("a", gigabytes=size, disk=1)).stages[0] for size in (15, 13.9, 8.9, 2.9)]
    assert [stage.streamed for stage in stages] == [0, 1, 8, 14]
    assert all(stage.memory <= stage.limit for stage in stages)
    assert stages[0].seconds == stages[1].seconds < stages[2].seconds < stages[3].seconds
    assert "7 streamed (40% of the time)" in stages[2].savings
    with pytest.raises(DoesNotFit):
        plan(machine("a", gigabytes=1.9, disk=1))


def test_the_disk_decides_between_streaming_and_recomputing():
    fast, slow = (plan(machine("a", gigabytes=16, kept=0.5, disk=disk)).stages[0] for disk in (20, 0.1))
    assert (fast.recompute, slow.streamed) == (0, 1) and fast.streamed > 1 and slow.recompute


@pytest.mark.parametrize(
    ("gigabytes", "options", "split", "reason"),
    [
        (100, {}, "data", "Data parallel, as a step takes about"),
        (10, {}, "pipeline", "the whole model needs 14.1 GB on a"),
        (100, {"trained": 1, "mbit": 100}, "pipeline", "14.0 GB of gradients at 100 Mbit/s"),
    ],
)
def test_auto_says_why(gigabytes, options, split, reason):
    chosen = plan(*(machine(name, gigabytes=gigabytes) for name in "ab"), split="auto", **options)
    assert chosen.split == split and reason in chosen.reason


@pytest.mark.parametrize("seed", range(30))
def test_more_machines_are_never_slower_than_the_best_one_alone(seed):
    draw = random.Random(seed)
    sizes = [
        (10 ** draw.uniform(-3, 0), draw.choice([4, 9, 30]), 0.1, 10 ** draw.uniform(-1, 2)) for _ in "abc"
    ]
    machines = [machine(name, *size) for name, size in zip("abc", sizes, strict=True)]
    together = plan(*machines, split="auto", mbit=10 ** draw.uniform(0, 3), trained=0.01)
    assert together.seconds <= 1.05 * min(plan(each, trained=0.01).seconds for each in machines)
    assert all(stage.memory <= stage.limit for stage in together.stages)


def test_a_strong_machine_streams_alone_and_4_bits_are_suggested_if_its_disk_holds_it_up():
    def reason(disk):
        machines = machine("pc", 0.1, gigabytes=8, disk=disk), machine("laptop", 50)
        return Planner(dataclasses.replace(work(), packable=True), machines, {}).choose("auto").reason

    assert reason(100).startswith("pc holds the whole model") and reason(100).endswith(
        "laptop, which stands by."
    )
    assert 'With quantize="nf4"' in reason(2)


def test_a_refusal_says_how_much_is_missing_and_a_small_newcomer_stops_nothing():
    with pytest.raises(DoesNotFit, match=r"these 2 machines\. 4\.\d GB of memory is missing"):
        plan(machine("a", gigabytes=5), machine("b", gigabytes=5))
    pair = machine("a"), machine("small", gigabytes=1)
    with pytest.raises(DoesNotFit, match="small would need"):
        plan(*pair, split="data")
    assert [stage.name for stage in plan(*pair, split="data", running=True).working] == ["a"]


def test_many_machines_hold_every_unit_once():
    chosen = plan(*(machine(str(number), 1 + number % 3, gigabytes=2.5) for number in range(20)))
    assert [unit for stage in chosen.stages for unit in stage.units] == list(range(LAYERS + 2))
    assert all(stage.memory <= stage.limit for stage in chosen.stages)


def test_faster_machines_are_dealt_more_micro_batches():
    assert sorted(estimate.deal([1] * 6, [1.0, 2.0])) == [0, 0, 0, 0, 1, 1]


def test_the_plan_counts_on_compression():
    def split(compression, bits_per_second):
        job = dataclasses.replace(work(trained=0.1), compression=compression)
        chosen = Planner(job, [machine("a"), machine("b")], {("a", "b"): bits_per_second}).choose("auto")
        return chosen.split if len(chosen.working) > 1 else "alone"

    assert [split(each, 300e6) for each in (None, "int8")] == ["pipeline", "data"]
    assert [split(each, 50e6) for each in ("int8", "auto")] == ["pipeline", "pipeline"]
    assert [split(each, 0.1e6) for each in ("int8", "auto")] == ["alone", "data"]
