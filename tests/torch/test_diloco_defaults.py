"""What DiLoCo and "auto" do when a program gives no settings, and what a stored run keeps."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from lab import needs_module

needs_module("torch")

import torch  # noqa: E402

import ringlet.torch  # noqa: E402
from ringlet._group.collectives import dispatcher_of  # noqa: E402
from tests.torch.test_auto import Dictated, build, flat, fork, loss_of  # noqa: E402, F401
from tests.training.dictated import SPARSE  # noqa: E402

# Release 0.1.0 wrote these: the checkpoint with `train(2)`, and weights.npy with `train(4)`.
RELEASED = Path(__file__).parents[1] / "fixtures/diloco-v1/no-settings"


def one_round(optimizer, weights):
    """How far the weights move for a change of 1 on every member. A sparse exchange carries it whole."""
    before = weights[0].item()
    weights.data[0] += 1
    for _ in range(optimizer.local_steps):
        optimizer.step()
    return weights[0].item() - before


def with_diloco(group, kind, share=20, **settings):
    weights = torch.zeros(40, requires_grad=True)
    optimizer = ringlet.torch.DiLoCo(kind([weights]), group, **settings)
    optimizer.synchronize()
    optimizer._participant.shares = {dispatcher_of(group).node.id: share}
    return one_round(optimizer, weights)


def with_auto(group, kind, state=None):
    model = torch.nn.Linear(40, 1, bias=False)
    optimizer = kind(model.parameters(), lr=0)
    averager = ringlet.torch.Averager(model, group, compression="auto", optimizer=optimizer)
    if state is not None:
        averager.load_state_dict(state)
        averager.load_state_dict(averager.state_dict())
    before = model.weight[0, 0].item()
    for step in range(5):
        averager.backward(model(torch.ones(40)).sum())
        model.weight.data[0, 0] += step == 0
        optimizer.step()
    averager.synchronize()
    return model.weight[0, 0].item() - before


def outer_steps():
    Dictated().place = SPARSE
    adam, sgd = torch.optim.AdamW, torch.optim.SGD
    with ringlet.join(size=3) as group:
        longer = [
            with_diloco(group, adam),
            with_diloco(group, adam, share=(1, 9, 50)[group.rank]),
            with_auto(group, adam),
        ]
        plain = [
            with_diloco(group, sgd),
            with_diloco(group, adam, compression=None),
            with_diloco(group, adam, local_steps=1),
            with_auto(group, sgd),
            with_auto(group, adam, state={}),  # As release 0.1.0 wrote it.
        ]
    return longer, plain


def test_only_adams_default_outer_step_grows_with_the_members(fork):  # noqa: F811
    for longer, plain in [end() for end in [fork(outer_steps) for _ in range(3)]]:
        np.testing.assert_allclose(longer, 3**0.5, rtol=1e-3)
        np.testing.assert_allclose(plain, 1, rtol=1e-3)


def lose_members(number):
    weights, moved = torch.zeros(40, requires_grad=True), []
    with ringlet.join(size=3, elastic=True, min_size=1) as group:
        optimizer = ringlet.torch.DiLoCo(torch.optim.AdamW([weights]), group)
        state = {"weights": weights, "optimizer": optimizer}
        for step in group.steps(2, state, drift_every=1):
            with step:
                if (number, step.index) == (2, 1):
                    os._exit(0)
                if step.index == 0:
                    optimizer.synchronize()
                moved.append(one_round(optimizer, weights))
    return moved


def test_the_outer_step_counts_the_members_that_contributed(fork):  # noqa: F811
    first, second, _ = (fork(lose_members, number) for number in range(3))
    np.testing.assert_allclose([first(), second()], [[3**0.5, 2**0.5]] * 2, rtol=1e-3)


def train(rounds, checkpoint=None, saved=None, **settings):
    """The weights, and the model's and optimiser's state as `torch.save` writes it."""
    model, inner = build()
    with ringlet.join(size=1) as group:
        optimizer = ringlet.torch.DiLoCo(inner, group, **settings)
        state = {"model": model, "optimizer": optimizer}
        for name, value in torch.load(io.BytesIO(saved)).items() if saved else ():
            state[name].load_state_dict(value)
        sampler = ringlet.Sampler(1000, optimizer.local_steps)
        for _ in group.steps(rounds, state | {"sampler": sampler}, checkpoint=checkpoint):
            for index in range(len(sampler.batch())):
                optimizer.zero_grad()
                loss_of(model, 0, index).backward()
                optimizer.step()
    torch.save({name: value.state_dict() for name, value in state.items()}, file := io.BytesIO())
    return flat(model.parameters()), file.getvalue()


def test_one_member_trains_as_without_diloco():
    model, optimizer = build()
    for index in [*range(20)] * 2:
        optimizer.zero_grad()
        loss_of(model, 0, index).backward()
        optimizer.step()
    np.testing.assert_allclose(train(2)[0], flat(model.parameters()), atol=1e-5)


def test_a_stored_run_keeps_its_settings(tmp_path):
    folder, named = (shutil.copytree(RELEASED / "checkpoint", tmp_path / name) for name in "ab")
    _, saved = train(3, folder)
    weights, _ = train(4, folder)
    # It may have run on a processor that rounds differently.
    np.testing.assert_allclose(weights, np.load(RELEASED / "weights.npy"), atol=1e-4)
    np.testing.assert_array_equal(train(1, saved=saved)[0], weights)
    with pytest.raises(ringlet.MismatchError, match=r"outer_lr is 1\.0 here and 0\.8"):
        train(4, named, outer_lr=1)
    np.testing.assert_array_equal(train(4, named, outer_lr=0.8, outer_momentum=0.6)[0], weights)
    assert np.abs(train(4)[0] - weights).max() > 0.01
