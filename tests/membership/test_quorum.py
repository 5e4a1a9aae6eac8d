from itertools import combinations, product

import pytest

from ringlet._membership.election import is_quorum


def subsets(members):
    return [set(chosen) for size in range(len(members) + 1) for chosen in combinations(members, size)]


def naive_quorum(members, voters, dead):
    votes = len([member for member in members if member in voters])
    accounted_for = len([member for member in members if member in voters or member in dead])
    return votes > len(members) / 2 or (votes == len(members) / 2 and accounted_for == len(members))


@pytest.mark.parametrize("members", ["abcdef"[:size] for size in range(1, 7)])
def test_it_matches_a_naive_twin_and_ignores_outsiders(members):
    for voters, dead in product(subsets(members + "z"), repeat=2):
        assert is_quorum(members, voters, dead) == naive_quorum(members, voters, dead), (voters, dead)


@pytest.mark.parametrize("members", ["abcdef"[:size] for size in range(1, 7)])
def test_a_later_quorum_of_the_living_meets_every_earlier_one(members):
    for first, dead in product(subsets(members), repeat=2):
        if is_quorum(members, first, dead):
            # Even if all the others have died since.
            assert not is_quorum(members, set(members) - dead - first, members)
