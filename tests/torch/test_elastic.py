"""`ringlet.torch.Averager` on hosts in namespaces, against one process that does all the work."""

import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from lab import needs_module, needs_tool, report, results, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/elastic_gpt.py"
# Each member's batch sizes in each step. Several are accumulated, and none means no batch.
BATCHES = [[[5], [2], [1]], [[3, 2], [4], [1, 1, 2]], [[2], [], [6]], [[1], [7], [3]]]


@pytest.fixture(autouse=True)
def _torch():
    needs_module("torch")


def branched_model(seed):
    import torch
    from torch import nn

    torch.manual_seed(seed)
    layers = nn.ModuleDict({name: nn.Linear(6, 6) for name in ("trunk", "even", "odd", "never", "thawed")})
    layers["tied"] = layers["trunk"]
    layers["thawed"].requires_grad_(False)
    # With decay, a zero gradient moves a weight where a missing one does not.
    return layers, torch.optim.SGD(layers.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def summed_loss(model, step, rank, part, size):
    import torch

    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(100 * step + 10 * rank + part))
    hidden = model["thawed"](model["trunk"](x).tanh())
    return model["tied"](model["odd" if rank % 2 else "even"](hidden)).square().sum()


def flat(model):
    return np.concatenate([parameter.detach().numpy().ravel() for parameter in model.parameters()])


def unequal_member():
    import torch

    import ringlet.torch

    with ringlet.join(size=3) as group:
        rank = group.rank
        model, optimizer = branched_model(seed=rank)
        averager = ringlet.torch.Averager(model, group, bucket_bytes=100)
        for step, batches in enumerate(BATCHES):
            model["thawed"].requires_grad_(step >= 2)
            optimizer.zero_grad()
            sizes, loss = batches[rank], None
            for part, size in enumerate(sizes):
                if loss is not None:
                    loss.backward()
                loss = summed_loss(model, step, rank, part, size) / sum(sizes)
            averager.backward(loss, weight=sum(sizes))
            optimizer.step()

        norm = torch.nn.BatchNorm1d(1, momentum=1.0)
        norm.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
        norm.register_buffer("cache", torch.zeros(rank + 1), persistent=False)
        averager = ringlet.torch.Averager(norm, group)
        norm.register_buffer("late", torch.tensor(rank))
        x = torch.full((rank + 2, 1), 10.0 * rank)
        averager.backward(norm(x).sum(), weight=len(x))
        assert norm.running_mean.item() == pytest.approx((3 * 10 + 4 * 20) / 9)
        assert norm.num_batches_tracked == 1 and norm.late == 2
        assert torch.equal(norm.mask, torch.tensor([0.1, -torch.inf]))

        with pytest.raises(ValueError, match="weight is 0"):
            averager.backward(None, weight=0)
        with pytest.raises(ValueError, match="not negative"):
            averager.backward(None, weight=-1)
        with pytest.raises(TypeError, match=r"ringlet\.Compression"):
            ringlet.torch.Averager(norm, group, compression="int8")

        # What top-k leaves out of one step, each bucket sends in a later one.
        vectors = torch.nn.ParameterList(torch.zeros(100) for _ in range(2))
        topk = ringlet.Compression("topk", ratio=0.5)
        averager = ringlet.torch.Averager(vectors, group, compression=topk, bucket_bytes=1)
        slope, totals = torch.arange(1.0, 101), []
        for scale in (1, 0):
            vectors.zero_grad()
            averager.backward(scale * slope @ (vectors[0] - vectors[1]))
            totals.append(torch.stack([vector.grad for vector in vectors]))
        assert totals[0].count_nonzero() == 100
        torch.testing.assert_close(sum(totals), torch.stack([slope, -slope]), rtol=1e-2, atol=0)
        return flat(model)


def one_process():
    model, optimizer = branched_model(seed=0)
    for step, batches in enumerate(BATCHES):
        model["thawed"].requires_grad_(step >= 2)
        optimizer.zero_grad()
        parts = [(rank, *part) for rank, sizes in enumerate(batches) for part in enumerate(sizes)]
        (sum(summed_loss(model, step, *part) for part in parts) / sum(map(sum, batches))).backward()
        optimizer.step()
    return flat(model)


def test_unequal_batches_match_one_process(lab):
    first, *others = results([host.start(unequal_member) for host in lab.hosts(3)], timeout=150)
    assert others == [first, first]
    np.testing.assert_allclose(first, one_process(), rtol=0, atol=1e-5)


def troubled_member(value, fate=None, when=None):
    """Every gradient here is `value`. In step `when`, `fate` strikes after the first bucket."""
    import torch

    import ringlet.torch

    model = torch.nn.ParameterList(torch.zeros(1) for _ in range(2))
    sampler = ringlet.Sampler(1000, 2, shuffle=False)
    loader = ringlet.torch.DataLoader(torch.arange(1000), sampler)
    state = {"model": model, "sampler": sampler}
    with ringlet.join(size=4, elastic=True, silence_timeout=3, stall_timeout=6) as group:

        def between_buckets(_):
            group.barrier()  # Nobody passes it until all have the first bucket.
            if step.index == when:
                os.kill(os.getpid(), fate)

        averager = ringlet.torch.Averager(model, group, bucket_bytes=1)
        for step in group.steps(10**9, state):
            with step:
                batch = next(loader)
                model.zero_grad()
                early = value * model[0]
                early.register_hook(between_buckets)
                averager.backward((early + value * model[1]).sum(), weight=len(batch))
                for parameter in model:
                    parameter.data -= parameter.grad
                report("step", [step.index, group.size, [p.grad.item() for p in model]])
                if step.index > 2 and group.size == 3:
                    return flat(model)


def test_members_are_lost_and_evicted_between_buckets(lab):
    roles = [[1], [2], [20, signal.SIGKILL, 1], [9, signal.SIGSTOP, 2]]
    first, second, _, stopped = (
        host.start(troubled_member, *role) for host, role in zip(lab.hosts(4), roles, strict=True)
    )
    # The last parameter leaves first, and still has the share of the member who is lost.
    assert first.expect("step", 150) == [0, 4, pytest.approx([8, 8])]
    assert first.expect("step") == [1, 3, pytest.approx([4, 8])]
    assert first.expect("step") == [2, 2, pytest.approx([1.5, 4])]
    stopped.cont()
    weights = results([first, second, stopped])
    assert weights == [weights[0]] * 3
    *before, after = stopped.drain("step")
    assert [step[0] for step in before] == [0, 1] and after[0] > 2 and after[2] == pytest.approx([4, 4])


def test_the_gpt_example_loses_a_host_and_gains_one(lab):
    needs_tool("bible")
    command = [sys.executable, EXAMPLE, "--steps=60", "--width=32", "--layers=1", "--batch-size=4"]
    hosts = lab.hosts(3)
    # With a minimum of two, the survivor waits for the newcomer however fast it could have finished.
    env = {"RINGLET_MIN_SIZE": 2}
    hosts[1].interface.shape("5mbit")
    survivor, victim = (host.start(command, env=env) for host in hosts[:2])
    wait_until(lambda: "step 0: 2 members" in victim.stdout, 150)
    victim.kill()
    newcomer = hosts[2].start(command, env=env)
    outputs = results([survivor, newcomer], timeout=150)
    assert "step 0:" not in outputs[1] and "step 50: 2 members" in outputs[1]
    digests = [re.findall(r"weights: (\w+)", output) for output in outputs]
    assert digests[0] and digests[0] == digests[1]
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", outputs[0])]
    assert losses[-1] < losses[0] - 1
