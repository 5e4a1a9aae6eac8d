"""compression="auto" in PyTorch loops.

Most tests dictate each step's method, and compare with members that are simulated in one process.
"""

import copy
import io
import logging
import logging.handlers
import multiprocessing
import multiprocessing.forkserver
import os
import secrets
import signal
import time

import numpy as np
import pytest

from lab import listen, needs_module, report, results, wait_until

needs_module("torch")

import torch  # noqa: E402

import ringlet.torch  # noqa: E402
from ringlet._group.collectives import dispatcher_of  # noqa: E402
from ringlet._training.averaging import ladder  # noqa: E402
from ringlet.torch import _auto  # noqa: E402
from tests.training.dictated import INT8, ROUNDS, SPARSE, WHOLE, dictate  # noqa: E402

FORKS = multiprocessing.get_context("forkserver")


def build(norm=False):
    torch.manual_seed(0)
    middle = torch.nn.BatchNorm1d(16) if norm else torch.nn.Tanh()
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), middle, torch.nn.Linear(16, 4))
    return model, torch.optim.Adam(model.parameters(), 0.02)


def loss_of(model, member, step):
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(1000 * member + step))
    return (model(x) - x[:, :4]).square().mean()


def flat(tensors):
    return np.concatenate([each.detach().numpy().ravel() for each in tensors])


def hear_warnings():
    heard = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("ringlet").addHandler(heard)
    return lambda: [record.getMessage() for record in heard.buffer if record.levelno >= logging.WARNING]


class Dictated:
    place = 0

    def __init__(self, exact=False):
        """With `exact` no rung compresses, so that only the schedule is left to compare."""
        dictate(lambda: self.place)
        if exact:
            _auto.LADDER_FOR_ADAM = [ladder.Rung("", "", steps=steps) for steps in (1, 1, 3, 4)]


def _serve(pipe, environment, job, arguments):
    os.environ.update(environment)
    pipe.send(job(*arguments))


@pytest.fixture
def fork(monkeypatch):
    """Members on the loopback interface. They are forked, as importing torch takes seconds."""
    monkeypatch.setenv("RINGLET_INTERFACE", "127.0.0.1")
    monkeypatch.setenv("RINGLET_NAME", secrets.token_hex(6))
    preloaded = multiprocessing.forkserver._forkserver._preload_modules  # Other tests have theirs.
    FORKS.set_forkserver_preload([*preloaded, "ringlet.torch", "torch._dynamo"])
    processes = []

    def start(job, *arguments):
        ours, theirs = FORKS.Pipe()
        environment = {name: value for name, value in os.environ.items() if name.startswith("RINGLET_")}
        processes.append(FORKS.Process(target=_serve, args=(theirs, environment, job, arguments)))
        processes[-1].start()
        theirs.close()
        return lambda: ours.recv() if ours.poll(120) else pytest.fail("a member hangs")

    yield start
    for process in processes:
        process.kill()
        process.join()


PLACES = [WHOLE] * 2 + [ROUNDS] * 5 + [SPARSE] * 6 + [WHOLE] * 2 + [ROUNDS] * 4


def follow_places(looping):
    dictated, warnings = Dictated(exact=True), hear_warnings()
    model, optimizer = build()
    with ringlet.join(size=2) as group:
        averager = ringlet.torch.Averager(model, group, compression="auto", optimizer=optimizer)
        state = {"model": model, "optimizer": optimizer, "averager": averager}
        count, rank = len(PLACES), group.rank
        for step, _ in enumerate(group.steps(count, state, drift_every=1) if looping else range(count)):
            dictated.place = PLACES[step]
            optimizer.zero_grad()
            averager.backward(loss_of(model, rank, step), weight=1 + 2 * rank)
            optimizer.step()
        if not looping:
            averager.synchronize()
    return flat(model.parameters()), [text for text in warnings() if not text.startswith("As a step")]


def simulate():
    """Two members that follow `PLACES`, from the description in the guide."""
    models, optimizers = zip(build(), build(), strict=True)
    weights = [{name: each.data for name, each in model.named_parameters()} for model in models]
    fragments = {
        3: [["0.weight"], ["2.weight"], ["0.bias", "2.bias"]],
        4: [["0.weight"], ["2.weight"], ["0.bias"], ["2.bias"]],
    }
    length, turn, base = 1, 0, {}

    def apply(sent):
        for name, (first, second) in sent.items():
            base[name] = (first + 3 * second) / 4
            for own, then in zip(weights, (first, second), strict=True):
                own[name] += base[name] - then

    def synchronize():
        for name in weights[0]:
            mean = (weights[0][name] + weights[1][name]) / 2
            for own in weights:
                own[name].copy_(mean)

    for step, place in enumerate(PLACES):
        sent = (
            {name: [own[name].clone() for own in weights] for name in fragments[length][turn]}
            if length > 1
            else {}
        )
        turn = (turn + 1) % length
        for member, model in enumerate(models):
            model.zero_grad()
            loss_of(model, member, step).backward()
        before, length = length, {WHOLE: 1, ROUNDS: 3, SPARSE: 4}[place]
        if length != before:
            apply(sent)
            sent, turn = {}, 0
        if length == 1 < before:
            synchronize()
            for first, second in zip(*(each.state.values() for each in optimizers), strict=True):
                for key in "exp_avg", "exp_avg_sq":
                    first[key] = (first[key] + second[key]) / 2
                    second[key] = first[key].clone()
        if 1 in (before, length):
            for first, second in zip(*(model.parameters() for model in models), strict=True):
                first.grad = second.grad = (first.grad + 3 * second.grad) / 4
        for optimizer in optimizers:
            optimizer.step()
        apply(sent)
    synchronize()
    return flat(models[0].parameters())


@pytest.mark.parametrize("looping", [False, True])
def test_every_change_of_method_gives_the_weights_of_a_simulation(fork, looping):
    (first, warnings), (second, more) = (end() for end in [fork(follow_places, looping) for _ in range(2)])
    assert warnings + more == []  # Such as one of drift.
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, simulate(), atol=2e-5)


def trained_apart(member):
    """Optimisers after some steps of one member. Only member 0 has used the last bias."""
    for kind in "SGD", "Adam", "NAdam", "Adafactor", "RMSprop":
        model, _ = build()
        options = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.01, **options)
        for step in range(2 + member):
            optimizer.zero_grad()
            loss_of(model, member, step).backward()
            if member:
                model[2].bias.grad = None
            optimizer.step()
        # As an 8-bit optimiser has them.
        optimizer.state[model[0].bias] |= {
            "codes": torch.full((16,), member, dtype=torch.uint8),
            "scale": torch.ones(1) + member,
        }
        yield dict(model.named_parameters()), optimizer


def merge_optimizers():
    with ringlet.join(size=2) as group:
        states = []
        for parameters, optimizer in trained_apart(group.rank):
            _auto.average_moments(group, optimizer, parameters)
            own = {name: optimizer.state[each] for name, each in parameters.items()}
            states.append({name: {key: v.numpy() for key, v in each.items()} for name, each in own.items()})
        return states


def test_moments_are_averaged_and_what_has_no_mean_is_the_first_members(fork):
    merged, other = (end() for end in [fork(merge_optimizers) for _ in range(2)])
    np.testing.assert_equal(merged, other)
    for state, *members in zip(merged, trained_apart(0), trained_apart(1), strict=True):
        for name, values in state.items():
            first, second = (optimizer.state[parameters[name]] for parameters, optimizer in members)
            assert values.keys() == first.keys()
            for key, value in values.items():
                averaged = name.endswith("weight") and key != "step"
                expected = (first[key] + second[key]) / 2 if averaged else first[key]
                np.testing.assert_allclose(value, expected.numpy(), rtol=1e-5, atol=1e-9)


def forget_to_synchronize():
    dictated, warnings, seen = Dictated(), hear_warnings(), {}
    dictated.place = SPARSE
    model, optimizer = build(norm=True)
    scaler = torch.amp.GradScaler("cpu")
    with ringlet.join(size=2) as group:
        averager = ringlet.torch.Averager(model, group, compression="auto", optimizer=optimizer)
        for step in range(12):
            dictated.place = SPARSE if step < 8 else WHOLE
            optimizer.zero_grad()
            overflow = torch.inf if (group.rank, step) == (1, 5) else 1
            averager.backward(scaler.scale(overflow * loss_of(model, group.rank, step)))
            scaler.step(optimizer)
            scaler.update()
            group.barrier()  # The program's own calls keep their place, although an update was skipped.
            if step == 3:
                averager.synchronize()
                seen["synchronized"], seen["quiet"] = flat(model.state_dict().values()), warnings()
        seen["own"] = flat(model.parameters())
        seen["saved"] = flat(model.state_dict()[name] for name, _ in model.named_parameters())
        with torch.no_grad():
            loss_of(model.eval(), 0, 0)
            torch.save(model, io.BytesIO())
            loss_of(copy.deepcopy(model), 0, 0)
    return seen | {"closed": flat(model.parameters()), "warnings": "\n".join(warnings())}


def test_weights_never_differ_in_silence(fork):
    first, second = (end() for end in [fork(forget_to_synchronize) for _ in range(2)])
    # Their scales differ, so they must not go back to averaging gradients.
    assert not np.array_equal(first["own"], second["own"])
    for name in "synchronized", "saved", "closed":
        np.testing.assert_array_equal(first[name], second[name])
    np.testing.assert_array_equal(first["saved"], first["closed"])
    assert np.isfinite(first["closed"]).all()
    (choice,) = first["quiet"]
    assert "in streamed rounds" in choice and "% in loss" in choice
    for occasion in "state_dict() gives", "this evaluation", "this copy", "the group was closed":
        assert occasion in first["warnings"]


def come_and_go(member, folder, count):
    """Member 1 dies in step 4, and member 2 comes after step 6 and is damaged in step 10."""
    dictated, warnings, made = Dictated(), hear_warnings(), []
    model, optimizer = build()
    with ringlet.join(size=2, elastic=True) as group:
        averager = ringlet.torch.Averager(model, group, compression="auto", optimizer=optimizer)
        state = {"model": model, "optimizer": optimizer, "averager": averager}
        own = folder / str(member)
        for step in group.steps(count, state, checkpoint=own, checkpoint_every=8, drift_every=1):
            with step:
                dictated.place = INT8 if step.index in (14, 15) else ROUNDS if step.index < 12 else SPARSE
                if (member, step.index) == (1, 4):
                    os._exit(0)
                if (member, step.index) == (0, 6):
                    (folder / "come").touch()
                    wait_until(lambda: dispatcher_of(group).runner("").membership.pause_wanted, 100)
                optimizer.zero_grad()
                averager.backward(loss_of(model, member, step.index))
                optimizer.step()
                if (member, step.index) == (2, 10):
                    averager.state_dict()["outer"]["0.weight"][0, 0] += 1
                made.append(step.index)
    drift = [text for text in warnings() if "drifted" in text]
    return flat(model.parameters()), made, drift, loss_of(model, 9, 9).item()


def test_a_loss_a_newcomer_drift_and_a_resume_in_streamed_rounds(fork, tmp_path):
    survivor, _ = (fork(come_and_go, member, tmp_path, 22) for member in range(2))
    wait_until((tmp_path / "come").exists, 100)
    newcomer, run = fork(come_and_go, 2, tmp_path, 22)(), survivor()
    np.testing.assert_array_equal(run[0], newcomer[0])
    assert run[1] == list(range(22)) and newcomer[1] in (list(range(7, 22)), list(range(8, 22)))
    (drift,) = run[2]
    assert "by step 11" in drift and "0.weight" in drift

    first, second = (end() for end in [fork(come_and_go, member, tmp_path, 60) for member in (2, 3)])
    np.testing.assert_array_equal(first[0], second[0])
    assert (first[1], first[2]) == (list(range(22, 60)), [])
    assert first[3] < run[3] < loss_of(build()[0], 9, 9).item()


def sleep_through_a_step(member, folder, place, with_optimizer):
    """Member 2 is evicted in step 3 and returns. The first layer thaws in step 2."""
    Dictated().place, warnings, made = place, hear_warnings(), []
    model, optimizer = build()
    model[0].requires_grad_(False)
    with ringlet.join(size=3, elastic=True, silence_timeout=1, stall_timeout=6) as group:
        given = {"optimizer": optimizer} if with_optimizer else {}
        averager = ringlet.torch.Averager(model, group, compression="auto", **given)
        state = {"model": model, "optimizer": optimizer} | ({"averager": averager} if given else {})
        membership = dispatcher_of(group).runner("").membership
        for step in group.steps(12, state, drift_every=1):
            with step:
                model[0].requires_grad_(step.index >= 2)
                if (member, step.index) == (2, 3):
                    (folder / "pid").write_text(str(os.getpid()))
                    os.kill(os.getpid(), signal.SIGSTOP)
                optimizer.zero_grad()
                averager.backward(loss_of(model, member, step.index))
                optimizer.step()
                if step.index == 6 and group.rank == 0:
                    (folder / "come").touch()
                    wait_until(lambda: membership.pause_wanted, 100)
                made.append(step.index)
    return flat(model.parameters()), made, [text for text in warnings() if "drifted" in text]


@pytest.mark.parametrize(("place", "with_optimizer"), [(SPARSE, True), (INT8, False)])
def test_a_thaw_and_a_member_that_sleeps(fork, tmp_path, place, with_optimizer):
    ends = [fork(sleep_through_a_step, member, tmp_path, place, with_optimizer) for member in range(3)]
    wait_until((tmp_path / "come").exists, 100)
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
    runs = [end() for end in ends]
    assert 5 not in runs[2][1] and runs[2][1][-1] == 11
    for weights, _, drift in runs:
        np.testing.assert_array_equal(weights, runs[0][0])
        assert drift == []


def test_mistakes_are_named():
    model, optimizer = build()
    with ringlet.join(size=1) as group:
        with pytest.raises(ValueError, match='only for compression="auto"'):
            ringlet.torch.Averager(model, group, optimizer=optimizer)
        with pytest.raises(ValueError, match=r"this lacks 2\.weight, 2\.bias"):
            part = torch.optim.SGD(model[0].parameters())
            ringlet.torch.Averager(model, group, compression="auto", optimizer=part)
        with pytest.raises(TypeError, match="plain torch optimiser, not DiLoCo"):
            wrapped = ringlet.torch.DiLoCo(optimizer, group)
            ringlet.torch.Averager(model, group, compression="auto", optimizer=wrapped)
        averager = ringlet.torch.Averager(model, group, compression="auto", optimizer=optimizer)
        with pytest.raises(ValueError, match="not the state of such an Averager"):
            averager.load_state_dict({"rung": 99, "outer": {}})
        with pytest.raises(RuntimeError, match="put the Averager in the state"):
            for _ in group.steps(1, {"model": model}):
                averager.backward(loss_of(model, 0, 0))


def follow_the_link():
    """Steps of 0.1 s, with 2 MB of gradients, until each method that the test names is in use."""
    ladder.LEAST_WAIT, ladder.LONGEST_WAIT = 0.3, 2.0
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(32)))
    model[0].weight.register_hook(lambda _: time.sleep(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    logging.getLogger("ringlet").setLevel(logging.INFO)
    logging.getLogger("ringlet").addHandler(heard := logging.handlers.BufferingHandler(10_000))
    with ringlet.join(size=2) as group:
        averager = ringlet.torch.Averager(model, group, compression="auto", optimizer=optimizer)
        torch.manual_seed(group.rank)
        while wanted := listen():
            for step in range(200):  # noqa: B007
                optimizer.zero_grad()
                averager.backward(model(torch.randn(4, 128)).square().mean())
                optimizer.step()
                if wanted in [r.getMessage() for r in heard.buffer if '"auto"' in r.getMessage()][-1]:
                    break
            report("settled", [step, flat(model.parameters()).sum(dtype=float)])


def test_the_members_follow_a_real_link_down_and_up_together(lab):
    hosts = lab.hosts(2)
    members = [host.start(follow_the_link) for host in hosts]
    for rate, wanted in (None, "gradients"), ("16mbit", "rounds"), (None, "gradients"):
        for host, member in zip(hosts, members, strict=True):
            host.interface.shape(rate)
            member.tell(wanted)
        (step, total), other = (member.expect("settled", 120) for member in members)
        assert step == other[0] < 199
        assert wanted != "gradients" or total == other[1]
    for member in members:
        member.tell(None)
    results(members)
