"""torch's own training tools on three hosts, against one process that takes the whole batch."""

import os
import signal
import time

import pytest

from lab import Lab, listen, needs_module, needs_namespaces, report, results

STEPS = 4


def new_model(seed=0, device="cpu"):
    import torch
    from torch import nn

    torch.manual_seed(seed)
    # No width divides by three, so shards are uneven.
    layers = [nn.Linear(10, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 5)]
    return nn.Sequential(*layers).to(device)


def sgd(model):
    import torch

    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimizer, rank=None, steps=range(STEPS)):
    """On a third of each batch, or without `rank` on all of it."""
    import torch

    part = slice(None) if rank is None else slice(rank, None, 3)
    for step in steps:
        data = torch.randn(12, 15, generator=torch.Generator().manual_seed(step))[part]
        data = data.to(next(model.parameters()).device)
        optimizer.zero_grad()
        (model(data[:, :10]) - data[:, 10:]).square().mean().backward()
        optimizer.step()
    return model


def flat(model):
    import torch

    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([weights.detach().flatten() for weights in whole])


def wrap(model, **options):
    from torch.nn.parallel import DistributedDataParallel

    return DistributedDataParallel(model, bucket_cap_mb=0.001, **options)


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(next(model.parameters()).device.type, (3,))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return model


def distances(rank, directory, device="cpu"):
    """How far each way of training ends from where it should."""
    import torch.distributed as dist
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = new_model(0, device)
    alone = flat(train(model, sgd(model)))
    ends = {"untrained": flat(new_model(0, device))}

    for name, options in {"ddp": {}, "ddp finding unused": {"find_unused_parameters": True}}.items():
        model = wrap(new_model(rank, device), **options)
        ends[name] = flat(train(model, sgd(model), rank))

    model = wrap(new_model(0, device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), type(sgd(model)), lr=0.1, momentum=0.9)
    ends["zero"] = flat(train(model, optimizer, rank))
    optimizer.consolidate_state_dict()
    assert rank or len(optimizer.state_dict()["state"]) == 6

    model = shard(new_model(0, device))
    optimizer = sgd(model)
    train(model, optimizer, rank, range(2))
    state = dict(enumerate(get_state_dict(model, optimizer)))
    checkpoint.save(state, checkpoint_id=f"{directory}/now")
    checkpoint.async_save(state, checkpoint_id=f"{directory}/later").result()
    ends["fsdp2"] = flat(train(model, optimizer, rank, range(2, STEPS)))
    for name, folder in {"checkpoint": "now", "async checkpoint": "later"}.items():
        model = shard(new_model(1, device))
        optimizer = sgd(model)
        state = dict(enumerate(get_state_dict(model, optimizer)))
        checkpoint.load(state, checkpoint_id=f"{directory}/{folder}")
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        ends[name] = flat(train(model, optimizer, rank, range(2, STEPS)))

    model = wrap(new_model(0, device))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    ends["fp16 hook"] = flat(train(model, sgd(model), rank))
    found = {name: (end - alone).abs().max().item() for name, end in ends.items()}

    def power_sgd(hook):
        model = wrap(new_model(0, device))
        state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, hook)
        end = flat(train(model, sgd(model), rank, range(8)))
        assert len(state.p_memory_dict) >= 2
        return end

    def racing(state, bucket):
        time.sleep(0.01 * (rank == bucket.index() % 3))
        return powerSGD_hook.powerSGD_hook(state, bucket)

    def one_at_a_time(state, bucket):
        (future := powerSGD_hook.powerSGD_hook(state, bucket)).wait()
        return future

    found["powersgd hook"] = (power_sgd(racing) - power_sgd(one_at_a_time)).abs().max().item()
    dist.barrier()
    return found


def member(directory):
    import torch.distributed as dist

    dist.init_process_group("ringlet")
    assert dist.group.WORLD.name() == dist.get_backend() == "ringlet"
    report("rank", dist.group.WORLD._group.rank)
    report("distances", distances(dist.get_rank(), directory))
    dist.destroy_process_group()

    listen()
    del os.environ["RANK"]
    dist.init_process_group("ringlet", init_method="ringlet://again")
    model = wrap(new_model())
    optimizer = sgd(model)
    train(model, optimizer, dist.get_rank())
    report("training")
    try:
        train(model, optimizer, dist.get_rank(), range(100_000))
    except RuntimeError as error:
        with pytest.raises(RuntimeError) as later:
            dist.barrier()
        return [str(error), type(later.value).__name__]  # The group is left for the exit to close.


@pytest.fixture(scope="module")
def run():
    needs_module("torch")
    needs_namespaces()
    with Lab() as lab:
        hosts, processes = lab.hosts(3), []
        for host, rank in zip(hosts, (2, 0, 1), strict=True):
            host.firewall("udp dport 5353 drop")
            env = {
                "RANK": str(rank),
                "WORLD_SIZE": "3",
                "MASTER_ADDR": hosts[1].address,
                "MASTER_PORT": "29500",
            }
            processes.append(host.start(member, str(lab.directory), env=env))
        try:
            seen = {event: [p.expect(event, 150) for p in processes] for event in ("rank", "distances")}
            for host, process in zip(hosts, processes, strict=True):
                host.firewall()
                process.tell(None)
            for process in processes:
                process.expect("training", 60)
            processes[2].kill()
            yield seen | {"killed": processes[2].wait(), "errors": results(processes[:2], timeout=60)}
        except BaseException:
            print(lab.output())
            raise


def test_given_ranks_are_honoured_and_need_no_multicast(run):
    assert run["rank"] == [2, 0, 1]


@pytest.mark.parametrize(
    "name", ["ddp", "ddp finding unused", "zero", "fsdp2", "checkpoint", "async checkpoint"]
)
def test_matches_one_process(run, name):
    for found in run["distances"]:
        assert found[name] <= 1e-5 < 0.01 < found["untrained"]


def test_comm_hooks(run):
    for found in run["distances"]:
        assert 0 < found["fp16 hook"] < 1e-3
        assert found["powersgd hook"] == 0


def test_sigkill_under_ddp_raises_and_names_the_host(run):
    assert run["killed"] == -signal.SIGKILL
    for message, later in run["errors"]:
        assert "PeerLost" in message
        assert "host2" in message
        assert later == "PeerLost"
