"""The quick share of the search. `python -m tests.simulator` runs the rest."""

import pytest

from tests.simulator.search import KINDS, MODES, Setup, explore, sample


@pytest.mark.parametrize("mode", MODES)
def test_two_members_with_any_one_fault_at_any_event(mode):
    assert sum(1 for _ in explore(Setup(mode, 2), KINDS)) > 100


def test_three_elastic_members_with_any_one_fault_at_any_event():
    assert sum(1 for _ in explore(Setup("elastic", 3), KINDS)) > 500


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "elastic"])
def test_three_members_with_a_crash_or_an_interrupt_at_any_event(mode):
    assert sum(1 for _ in explore(Setup(mode, 3), ["crash", "interrupt"])) > 50


def test_two_members_with_a_crash_at_any_event_after_a_reset_at_any_event():
    assert sum(1 for _ in explore(Setup("elastic", 2), ["reset"], ["crash"])) > 1000


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_four_to_eight_members_with_random_faults(first):
    outcomes = {outcome for seed in range(first, first + 50) for outcome in sample(seed)[1]}
    assert {"finished", "crashed"} <= outcomes


def test_a_seed_always_gives_the_same_run():
    (first, _), (second, _) = sample(3), sample(3)
    assert first.trace == second.trace
    assert first.monitor.sent == second.monitor.sent
