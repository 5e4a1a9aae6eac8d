"""Writes in the background, frozen weights, and the `Local` values of members who share a directory."""

import random
import sys
import threading

import numpy as np
import pytest

import ringlet
from lab import needs_module
from ringlet import Local, MismatchError
from ringlet._checkpoints import file as checkpoint_file
from ringlet._checkpoints import local_files, spare_memory
from ringlet._checkpoints.checkpoints import Checkpoints
from ringlet._checkpoints.file import Label
from ringlet._state.state import State

RUN = {"group": "g", "epoch": 1, "run": "r"}


@pytest.fixture
def slow_disk(monkeypatch):
    """A write in the background waits for this event."""
    go, write = threading.Event(), checkpoint_file.write

    def held(*args, **keywords):
        assert threading.current_thread() is threading.main_thread() or go.wait(30)
        write(*args, **keywords)

    monkeypatch.setattr(checkpoint_file, "write", held)
    return go


def test_training_goes_on_during_a_write_and_does_not_reach_the_file(directory, slow_disk):
    mapping = {"w": np.ones(1 << 18), "b": np.ones(1), "log": [1]}
    state, checkpoints = State(mapping), Checkpoints(directory)
    expected = state.snapshot()
    expected = expected.manifest, expected.entries
    checkpoints.save(state, Label(1, **RUN))
    mapping["w"] += 1
    mapping["b"] += 1
    mapping["log"].append(2)
    checkpoints.mark(state, Label(2, **RUN))
    assert not list(directory.glob("*.safetensors"))
    slow_disk.set()
    saved = checkpoints.newest()
    assert (saved.manifest, saved.entries) == expected


def test_without_spare_memory_the_file_is_written_before_training_goes_on(directory, slow_disk, monkeypatch):
    monkeypatch.setattr(spare_memory, "available", lambda: 40 << 20)
    Checkpoints(directory).save(State({"w": np.ones(17 << 20, "B")}), Label(1, **RUN))
    assert len(list(directory.glob("*.safetensors"))) == 1


def test_an_error_in_the_background_is_raised_by_the_next_call(directory, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "write", lambda *args, **keywords: 1 / 0)
    state, checkpoints = State({"w": np.ones(1 << 18)}), Checkpoints(directory)
    checkpoints.save(state, Label(1, **RUN))
    with pytest.raises(ZeroDivisionError):
        checkpoints.save(state, Label(2, **RUN))
    assert not list(directory.iterdir())


def load_file(path):
    needs_module("safetensors")
    from safetensors.numpy import load_file

    return load_file(path)


def adapted(torch, base, head=0):
    torch.manual_seed(base)
    layers = [torch.nn.Linear(512, 512, bias=False).requires_grad_(False) for _ in range(2)]
    layers[1].weight = layers[0].weight
    torch.manual_seed(head)
    return torch.nn.Sequential(*layers, torch.nn.Linear(512, 1))


def test_a_file_without_frozen_weights_resumes_only_on_the_same_base(torch, directory):
    model, same, other = adapted(torch, 0), adapted(torch, 0, head=1), adapted(torch, 1, head=1)
    Checkpoints(directory, save_frozen=False).save(State({"model": model}), Label(1, **RUN))
    saved = Checkpoints(directory).newest()
    assert set(load_file(saved.path)) == {"model.2.weight", "model.2.bias"}
    with pytest.raises(MismatchError, match=r"save_frozen=False.*state\['model'\]\['0.weight'\]"):
        saved.load(State({"model": other}))
    assert torch.equal(other[2].weight, same[2].weight)
    saved.load(State({"model": same}))
    assert torch.equal(same[2].weight, model[2].weight)


def test_a_default_file_has_every_name_that_torch_uses(torch, directory):
    model = adapted(torch, 0)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(512)).backward()
    optimizer.step()
    checkpoints = Checkpoints(directory)
    checkpoints.save(State({"model": model, "optimizer": optimizer}), Label(1, **RUN))
    expected = {f"model.{name}": value for name, value in model.state_dict().items()}
    for index, moments in optimizer.state_dict()["state"].items():
        expected[f"optimizer.state.{index}.momentum_buffer"] = moments["momentum_buffer"]
    found = load_file(checkpoints.newest().path)
    assert found.keys() == expected.keys() and all(np.array_equal(found[n], expected[n]) for n in found)


def test_a_weight_that_is_thawed_during_a_write_moves_the_checkpoint_to_the_next_step(
    torch, directory, slow_disk
):
    model = adapted(torch, 0)
    state, checkpoints = State({"model": model}), Checkpoints(directory)
    checkpoints.save(state, Label(1, **RUN))
    model[0].weight.add_(1).requires_grad_()
    slow_disk.set()
    assert checkpoints.newest() is None
    checkpoints.mark(state, Label(2, **RUN))
    saved = checkpoints.newest()
    assert saved.step == 2 and np.array_equal(load_file(saved.path)["model.1.weight"], model[0].weight.data)


def test_an_unseen_write_to_a_frozen_weight_does_not_spoil_the_file(torch, directory):
    model = adapted(torch, 0)
    state, checkpoints = State({"model": model}), Checkpoints(directory)
    before = state.summary()
    model[0].weight.data[0, 1] = 7
    checkpoints.save(state, Label(1, **RUN))
    assert load_file(checkpoints.newest().path)["model.0.weight"][0, 1] == 7 and state.summary() != before


class Member:
    """A process that counts in a Local, as far as the directory can tell."""

    def __init__(self, directory, monkeypatch, machine="desk", arguments=(), first=0, rank=0):
        self.count, self.checkpoints = Local(first), Checkpoints(directory)
        self.state = State({"w": np.zeros(1), "count": self.count})
        self.who, self.rank = (monkeypatch, machine, ["train.py", *arguments]), rank

    def act(self):
        monkeypatch, machine, argv = self.who
        monkeypatch.setattr(local_files, "GRACE", 0)
        monkeypatch.setattr(local_files.socket, "gethostname", lambda: machine)
        monkeypatch.setattr(sys, "argv", argv)
        return f"{machine}-{id(self)}"

    def save(self, step, count):
        self.count.value = count
        self.checkpoints.save(self.state, Label(step, owner=self.act(), rank=self.rank, **RUN))

    def resume(self, step, run="r"):
        self.checkpoints.load_local(self.state, step, self.act(), run=run, rank=self.rank)
        return self.count.value


@pytest.mark.parametrize(
    ("differ", "follows_rank"),
    [
        (lambda n: {"machine": f"pc{n}"}, False),
        (lambda n: {"arguments": ["--shard", str(n)]}, False),
        (lambda n: {"first": n}, False),
        (lambda n: {}, True),
    ],
    ids=["machine", "arguments", "first value", "only the rank"],
)
def test_members_who_share_a_directory_get_their_own_locals_back(
    directory, monkeypatch, differ, follows_rank
):
    for n in range(3):
        member = Member(directory, monkeypatch, rank=n, **differ(n))
        member.save(10, 100 + n)
        member.checkpoints.close()
    ranks = [2, 0, 1]
    members = [Member(directory, monkeypatch, rank=ranks[n], **differ(n)) for n in range(3)]
    members.append(Member(directory, monkeypatch, rank=3, **differ(3)))
    members[1].who[2].append("--verbose")
    expected = [100 + n for n in (ranks if follows_rank else range(3))]
    assert [member.resume(10) for member in members] == [*expected, differ(3).get("first", 0)]


def test_locals_are_of_this_run_and_never_of_a_later_step(directory, monkeypatch, caplog):
    member = Member(directory, monkeypatch)
    for step in (10, 20, 30, 40):
        member.save(step, step)
    member.checkpoints.close()
    assert len(list(directory.glob("ringlet-local/*.safetensors"))) == 2
    assert Member(directory, monkeypatch).resume(0, run="fresh") == 0 and not caplog.text
    assert Member(directory, monkeypatch).resume(35) == 30 and "those of step 30" in caplog.text
    assert Member(directory, monkeypatch, "laptop").resume(40) == 0 and "no Local values" in caplog.text
    assert Member(directory, monkeypatch).resume(20) == 0 and "for step 20" in caplog.text


def test_random_generators_go_on_where_they_were(torch, directory):
    def draws(count, checkpoint):
        own = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()]
        with ringlet.join(size=1) as group:
            return [
                [own[0].gauss(), own[1].normal(), own[2].randn(), torch.randn(1, generator=own[3]).item()]
                for _ in group.steps(count, {"own": ringlet.Local(own)}, checkpoint=checkpoint)
            ]

    assert draws(3, directory) + draws(6, directory) == draws(6, None)
