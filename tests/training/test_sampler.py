import random
from collections import Counter

import numpy as np
import pytest

from lab import needs_module
from ringlet import MismatchError, Sampler
from ringlet._state.state import State
from ringlet._training.data.permutation import permute
from ringlet._training.data.sampler import dealer_of
from tests.state.states import load


def take(sampler, members=("a",), me="a", contributors=None):
    dealer_of(sampler).begin_step(members, me)
    batch = sampler.batch().tolist()
    dealer_of(sampler).end_step(members if contributors is None else contributors)
    return batch


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 16, 17, 100, 4097])
def test_each_pass_is_a_permutation(length):
    sampler = Sampler(length, length, seed=-3)
    passes = [take(sampler) for _ in range(3)]
    assert all(sorted(order) == list(range(length)) for order in passes)
    assert sampler.pass_index == 3
    assert length < 16 or len({tuple(order) for order in passes}) == 3


def test_the_order_never_changes():
    """Checkpoints, and members on other platforms, depend on these very numbers."""
    assert take(Sampler(10, 12)) == [2, 9, 5, 7, 1, 6, 0, 4, 8, 3, 7, 1]
    assert take(Sampler(2**62, 2, seed=7)) == [544855915005200945, 4283552837850912140]
    assert take(Sampler(3, 7, shuffle=False)) == [0, 1, 2, 0, 1, 2, 0]


def test_the_shuffle_is_even():
    orders = Counter(tuple(permute(np.arange(4), 4, bytes([a, b]))) for a in range(40) for b in range(30))
    # Chi-squared with 23 degrees of freedom exceeds 50 one time in a thousand. The keys are fixed.
    assert len(orders) == 24 and sum((count - 50) ** 2 / 50 for count in orders.values()) < 50
    order = permute(np.arange(10_000), 10_000, b"")
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.04
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.04


@pytest.mark.parametrize("seed", range(6))
def test_each_sample_is_used_once_per_pass_through_joins_and_crashes(seed):
    rng = random.Random(seed)
    length, size = rng.choice([37, 64, 101]), rng.randint(1, 5)
    group = {"founder": Sampler(length, size, seed=seed)}
    used, sizes = Counter(), {}
    for step in range(80):
        donor = next(iter(group.values()))
        while len(group) < 6 and rng.random() < 0.4:
            newcomer = group[f"{rng.random()}"] = Sampler(length, size, seed=seed)
            load(State({"sampler": newcomer}), State({"sampler": donor}).snapshot())
        members = sorted(group)
        if step % 20 == 10:
            sizes = {member: rng.randint(1, 6) for member in members}
            for sampler in group.values():
                dealer_of(sampler).batch_sizes = dict(sizes)
        contributors = rng.sample(members, rng.randint(1, len(members))) if rng.random() < 0.3 else members
        for member in members:
            batch = take(group[member], members, member, contributors)
            assert len(batch) == sizes.get(member, size)
            if member in contributors:
                used.update(batch)
            else:
                del group[member]
        (state,) = {repr(sampler.state_dict()) for sampler in group.values()}
        assert len(state) < 400
        assert min(used[index] for index in range(length)) >= group[contributors[0]].pass_index

    # Once the lost batches are made up, the work done equals that of one machine that never failed.
    survivor = group[contributors[0]]
    while survivor.state_dict()["unused"]:
        used.update(take(survivor))
    assert used == Counter(take(Sampler(length, used.total(), seed=seed)))
    assert survivor.pass_index == used.total() // length > 0


def test_a_lost_batch_comes_first_and_holds_the_pass_open():
    sampler = Sampler(6, 2, shuffle=False)
    assert take(sampler, "abc", "c", contributors="ac") == [4, 5]
    assert sampler.pass_index == 0
    assert take(sampler, "ac", "a") == [2, 3]
    assert sampler.pass_index == 1


def test_a_batch_exists_only_in_a_step_and_an_aborted_step_costs_nothing():
    sampler = Sampler(10, 3)
    with pytest.raises(RuntimeError, match="only inside a step"):
        sampler.batch()
    dealer_of(sampler).begin_step("ab", "a")
    first = sampler.batch().tolist()
    sampler.batch()[:] = 0
    assert sampler.batch().tolist() == first and sampler.batch().dtype == np.int64
    assert take(sampler) == first
    with pytest.raises(RuntimeError, match="only inside a step"):
        sampler.batch()


def test_bad_arguments_and_states_are_refused():
    for arguments, error in [((0, 1), ValueError), ((1, -1), ValueError), ((2.0, 1), TypeError)]:
        with pytest.raises(error, match=r"length|batch_size"):
            Sampler(*arguments)
    sampler = Sampler(np.int64(10), 2)
    for state in [{}, {"position": 2, "unused": [(1, 3)], "batch_sizes": {}}]:
        with pytest.raises(ValueError, match="not the state of a Sampler"):
            sampler.load_state_dict(state)
    with pytest.raises(MismatchError, match=r"state\['data'\]\.length is 10 here and 11 in"):
        load(State({"data": sampler}), State({"data": Sampler(11, 2)}).snapshot())


@pytest.fixture
def data():
    needs_module("torch")
    import torch.utils.data

    return torch.utils.data


@pytest.mark.filterwarnings("ignore:os.fork")
def test_torchs_loader_follows_the_steps_and_may_not_read_ahead(data):
    sampler = Sampler(50, 4)
    batches = iter(data.DataLoader(range(50), batch_sampler=sampler))
    for members in ["a", "ba", "a"]:
        dealer_of(sampler).begin_step(members, "a")
        assert next(batches).tolist() == sampler.batch().tolist()
        with pytest.raises(RuntimeError, match="one batch per step"):
            next(batches)
        dealer_of(sampler).end_step("a")

    ahead = data.DataLoader(range(50), batch_sampler=sampler, num_workers=1, prefetch_factor=1)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        iter(ahead)
    dealer_of(sampler).begin_step("a", "a")
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(iter(ahead))


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("workers", [0, 2])
def test_our_loader_reads_ahead_and_starts_over_only_on_a_change(data, workers, monkeypatch):
    from ringlet.torch._loader import DataLoader

    sampler = Sampler(50, 4)
    loader = DataLoader(range(50), sampler, num_workers=workers)
    starts, forecast = [], dealer_of(sampler).forecast
    monkeypatch.setattr(dealer_of(sampler), "forecast", lambda: starts.append(step) or forecast())
    story = [("ab", "ab")] * 4 + [("ab", "b")] + [("b", "b")] * 3 + [("cab", "cab")] * 4
    for step, (members, contributors) in enumerate(story):
        dealer_of(sampler).begin_step(members, "b")
        if step != 9:
            assert next(loader).tolist() == sampler.batch().tolist()
        dealer_of(sampler).end_step(contributors)
    assert starts == [0, 5, 8, 10]
    with pytest.raises(RuntimeError, match="only inside a step"):
        next(loader)
