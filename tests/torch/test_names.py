"""Members that built one model in different orders train as one process does. Other models are refused."""

import collections
import io

import numpy as np
import pytest

import ringlet
from lab import listen, needs_module, report, results

LAYERS = ["first", "second", "third"]
SGD = {"lr": 0.1, "momentum": 0.9}


@pytest.fixture(autouse=True)
def _torch():
    needs_module("torch")


def make_model(order, seed=0):
    """All layers have one shape, so only their names tell them apart."""
    import torch

    torch.manual_seed(seed)
    layers = {name: torch.nn.Linear(4, 4) for name in sorted(order)}
    for index, layer in enumerate(layers.values()):
        layer.register_buffer("seen", torch.tensor(float(index)))
    model = torch.nn.ModuleDict([(name, layers[name]) for name in order])
    for alias in ["tied", "also"][:: 1 if order == LAYERS else -1]:
        model[alias] = layers["first"]
    return model


def loss_of(model, number, step):
    import torch

    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(10 * step + number))
    for name in LAYERS:
        x = model[name](x).tanh()
    return (x - number).square().mean()


def weights(model):
    return np.concatenate([x.numpy().ravel() for _, x in sorted(model.state_dict().items())])


def one_process(numbers_by_step, **options):
    import torch

    model = make_model(LAYERS)
    optimizer = torch.optim.SGD(model.parameters(), **options)
    for step, numbers in enumerate(numbers_by_step):
        optimizer.zero_grad()
        (sum(loss_of(model, number, step) for number in numbers) / len(numbers)).backward()
        optimizer.step()
    return weights(model)


def averaged(group, model, compression=None):
    import torch

    averager = ringlet.torch.Averager(model, group, compression=compression, bucket_bytes=100)
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    for step in range(4):
        optimizer.zero_grad()
        for name in LAYERS:
            model[name].seen += 2 * group.rank - 1
        averager.backward(loss_of(model, group.rank, step), weight=torch.tensor(5))
        optimizer.step()
    return weights(model)


def in_rounds(group, model, parameters, state=None):
    """Rounds of one step with no momentum are plain SGD on the mean gradient."""
    import torch

    options = {"local_steps": 1, "outer_lr": torch.tensor(1), "outer_momentum": 0, "fragments": 2}
    optimizer = ringlet.torch.DiLoCo(torch.optim.SGD(parameters, 0.1), group, **options)
    steps = range(4) if state is None else (s.index for s in group.steps(4, state | {"optimizer": optimizer}))
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, group.rank, step).backward()
        optimizer.step()
    return weights(model)


def check_refusals(group):
    import torch

    odd = make_model([*LAYERS, "fourth"] if group.rank else LAYERS)
    with pytest.raises(ringlet.MismatchError, match=r"Averager: only .* has fourth\.bias, fourth\.seen"):
        ringlet.torch.Averager(odd, group)
    with pytest.raises(ringlet.MismatchError, match=r"DiLoCo: only .* has fourth\.bias, fourth\.weight"):
        ringlet.torch.DiLoCo(torch.optim.SGD(odd.parameters()), group)
    with pytest.raises(
        ringlet.MismatchError, match=r"weight is float32\[1, \d\] here and float32\[1, \d\] on"
    ):
        ringlet.torch.Averager(torch.nn.Linear(2 + group.rank, 1), group)
    model = make_model(LAYERS)
    model["third" if group.rank else "second"].requires_grad_(False)
    with pytest.raises(ringlet.MismatchError, match=r"second\.weight is (frozen|\S+ 4\]) here"):
        ringlet.torch.Averager(model, group).backward(None)

    arrays = {"same": np.zeros(2), "ab"[group.rank]: np.zeros(2)}
    with pytest.raises(ringlet.MismatchError, match=r"\['a'\].*\['b'\]"):
        group.all_reduce(arrays)
    diloco = ringlet.DiLoCo(arrays, group)
    with pytest.raises(ringlet.MismatchError, match=r"only this machine has weights\['[ab]'\]; only"):
        diloco.step(arrays)
    renamed = {"same": np.zeros(2), "c": np.zeros(2)}
    with pytest.raises(ValueError, match=r"other names .*weights\['c'\]"):
        diloco.step(renamed)
    with pytest.raises(ValueError, match=r"other weights: .*weights\['c'\]"):
        diloco.load_state_dict(ringlet.DiLoCo(renamed, group).state_dict())


def fixed_member():
    import torch

    import ringlet.torch

    with ringlet.join(size=2) as group:
        rank = group.rank
        order = LAYERS[::-1] if rank else LAYERS
        found = {"averager": averaged(group, make_model(order, rank))}
        for method in ("int4", "sparse"):
            options = {"ratio": 0.75} if method == "sparse" else {}
            found[method] = averaged(group, make_model(order, rank), ringlet.Compression(method, **options))
        model = make_model(order, rank)
        wrapper = torch.nn.ModuleDict({"_orig_mod": model}) if rank else model  # As torch.compile makes it.
        found["wrapped"] = in_rounds(group, model, wrapper.parameters())
        model = make_model(order, rank)
        found["steps"] = in_rounds(group, model, model.parameters(), {"model": model})

        tree = collections.OrderedDict((name, np.full(2, LAYERS.index(name) + rank)) for name in order)
        group.all_reduce(tree)
        assert [tree[name][0] for name in LAYERS] == [1, 3, 5]
        check_refusals(group)
        return found


def test_a_fixed_group_matches_tensors_by_name(local):
    first, second = results([local.start(fixed_member) for _ in range(2)], timeout=150)
    assert first == second
    np.testing.assert_allclose(first["averager"], one_process([[0, 1]] * 4, **SGD), atol=1e-6)
    moved = np.linalg.norm(first["averager"] - weights(make_model(LAYERS)))
    for method in ("int4", "sparse"):
        assert 0 < np.linalg.norm(np.subtract(first[method], first["averager"])) < 0.1 * moved, method
    for name in ("wrapped", "steps"):
        np.testing.assert_allclose(first[name], one_process([[0, 1]] * 4, lr=0.1), atol=1e-6, err_msg=name)


def elastic_member(number):
    """Member 0 starts alone. Member 1 has another order, and member 2 has frozen a layer."""
    import torch

    import ringlet.torch

    model = make_model(LAYERS[::-1] if number == 1 else LAYERS)
    if number == 2:
        model["second"].requires_grad_(False)
    # By name, and with no state of its own, so that only the Averager is on trial.
    state = {"model": dict(model.state_dict()), "history": []}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if number:
        listen()
    with ringlet.join(size=1, elastic=True) as group:
        averager = ringlet.torch.Averager(model, group, bucket_bytes=100)
        for step in group.steps(10**9, state):
            with step:
                came = group.size
                optimizer.zero_grad()
                averager.backward(loss_of(model, number, step.index))
                optimizer.step()
                state["history"].append([came, group.size])
                if step.index == 0:
                    report("started")
                if state["history"][-1] == [2, 1]:
                    report("went on")
                if state["history"].count([2, 2]) == 3:
                    return state["history"], weights(model)


def test_a_newcomer_is_matched_by_name_and_one_that_differs_costs_only_itself(local):
    founder, reordered, frozen = (local.start(elastic_member, number) for number in range(3))
    founder.expect("started", 150)
    frozen.tell()
    error = frozen.error(150)
    assert error.kind == "MismatchError" and "second.weight is frozen here" in error.message
    founder.expect("went on")
    reordered.tell()
    (history, first), (_, second) = results([founder, reordered])
    assert first == second
    np.testing.assert_allclose(first, one_process([range(size) for _, size in history], lr=0.01), atol=1e-4)


def test_a_saved_diloco_loads_into_a_model_in_another_order():
    import torch

    import ringlet.torch

    def train(order, steps, saved=None):
        model = make_model(order)
        groups = [{"params": model[name].parameters(), "lr": 0.01 * len(name)} for name in order]
        optimizer = ringlet.torch.DiLoCo(torch.optim.Adam(groups), group, local_steps=2)
        if saved:
            for owner, state in zip((model, optimizer), torch.load(io.BytesIO(saved)), strict=True):
                owner.load_state_dict(state)
        for step in steps:
            optimizer.zero_grad()
            loss_of(model, 1, step).backward()
            optimizer.step()
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        return weights(model).tolist(), file.getvalue()

    with ringlet.join(size=1) as group:
        _, saved = train(LAYERS, range(2))
        assert train(["second", "third", "first"], range(2, 4), saved)[0] == train(LAYERS, range(4))[0]


def opening_member():
    import torch

    import ringlet.torch
    from ringlet._training.averaging import opening_broadcast

    opening_broadcast.BATCH_BYTES = 1 << 18
    with ringlet.join(size=2) as group:
        rank, ends = group.rank, []
        for make in (
            ringlet.torch.Averager,
            lambda m, g: ringlet.torch.DiLoCo(torch.optim.SGD(m.parameters()), g),
        ):
            torch.manual_seed(0)
            model = torch.nn.ModuleDict({name: torch.nn.Linear(256, 256, bias=False) for name in "abcdef"})
            model.requires_grad_(False)["a"].requires_grad_(True)
            model["b"].weight = model["a"].weight
            model["c"].weight.copy_(model["a"].weight.detach())
            for name in "acd" if rank else "":
                model[name].weight.data[-1, -1] = ord(name)
            report("ready")
            listen()
            made = make(model, group)
            group.barrier()
            report("made")
            listen()
            ends.append(sum(parameter.sum().item() for parameter in model.parameters()))
        made.step()
        return ends, [list(array.shape) for array in made.state_dict()["outer"]["weights"]]


def test_the_opening_broadcast_sends_what_differs_and_equal_tensors_once(lab):
    hosts = lab.hosts(2)
    members = [host.start(opening_member) for host in hosts]
    for _ in ("Averager", "DiLoCo"):
        for member in members:
            member.expect("ready", 150)
        before = sum(host.interface.sent for host in hosts)
        for member in members:
            member.tell()
        for member in members:
            member.expect("made")
        tensors = (sum(host.interface.sent for host in hosts) - before) / (4 * 256 * 256)
        assert 2 < tensors < 2.5  # One for "a", "b" and "c", and one for the frozen "d".
        for member in members:
            member.tell()
    first, second = results(members)
    assert first == second and first[1] == [[256, 256]]
