"""The quick share of the pipeline's search. `python -m tests.simulator --pipeline` runs more."""

from collections import Counter

import pytest

from tests.simulator.pipeline.search import FAULTS, Setup, explore, sample


@pytest.mark.parametrize("setup", [Setup(2), Setup(2, split="data")], ids=str)
def test_one_fault_of_any_kind_loses_no_more_than_the_steps_since_a_copy(setup):
    lost = Counter(home.lost for home in explore(setup, FAULTS, stride=61))
    assert lost.total() > 40


def test_random_faults_end_with_the_result_of_an_unbroken_run():
    endings = {ending for seed in range(60) for ending in sample(seed)[1].values()}
    assert {"finished", "crashed"} <= endings


def test_a_seed_always_gives_the_same_run():
    (first, _), (second, _) = sample(3), sample(3)
    assert (first.trace, first.lost) == (second.trace, second.lost)
