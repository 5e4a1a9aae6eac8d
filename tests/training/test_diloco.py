"""The array form of DiLoCo."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

import ringlet
from lab import needs_module, report, results

SHAPES = {"a": (40, 30), "b": (600,), "c": ()}
ROUNDS = 3
CASES = {
    "diloco": {"local_steps": 4, "outer_lr": 0.7, "outer_momentum": 0.9},
    "local sgd": {"local_steps": 3, "outer_lr": 1.0, "outer_momentum": 0.0},
    "streamed": {"local_steps": 8, "outer_lr": 0.8, "outer_momentum": 0.5, "fragments": 2, "overlap": 2},
}
FORMER = {"outer_lr": 0.8, "outer_momentum": 0.6}  # The defaults of the first release.
# With how far a weight may end from the exact result. A step of four bits is 127 / 7 of one of eight.
COMPRESSED = {"int8": ({}, 0.02), "int4": ({}, 0.36), "sparse": ({"ratio": 0.9}, 0.36)}


def start():
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def pulled(x, rank):
    """A local step that is not linear, so that it matters when the means are taken."""
    return x - 0.1 * (x - rank) / (1 + x * x)


def run(group, weights, options, *, steps=None):
    diloco = ringlet.DiLoCo(weights, group, **options)
    if steps:
        diloco._participant.shares = {group._dispatcher.engine.node.id: steps[group.rank]}
    for _ in range(ROUNDS * diloco.local_steps):
        moved = {name: pulled(x, group.rank) for name, x in weights.items()}
        weights = diloco.step({n: np.asarray(x) if np.isscalar(x) else x for n, x in moved.items()})
    before = joined(weights)
    return before, joined(diloco.synchronize(weights))


def joined(weights):
    return np.concatenate([np.asarray(weights[name]).ravel() for name in SHAPES])


def member():
    import jax.numpy as jnp
    import mlx.core as mx

    with ringlet.join(size=3) as group:
        # One group of three frameworks.
        convert = (np.array, jnp.array, mx.array)[group.rank]

        def fresh():
            return {name: convert(x) for name, x in start().items()}

        found = {name: run(group, fresh(), options) for name, options in CASES.items()}
        found["unequal"] = run(group, fresh(), CASES["diloco"], steps=[1, 4, 7])
        for method, (options, _) in COMPRESSED.items():
            compression = ringlet.Compression(method, **options)
            found[method] = run(group, fresh(), CASES["streamed"] | {"compression": compression})

        narrow = jnp.ones(3, jnp.bfloat16)
        diloco = ringlet.DiLoCo(narrow, group, local_steps=1, outer_lr=1, outer_momentum=0)
        narrow = diloco.step(narrow + group.rank)
        assert narrow.dtype == jnp.bfloat16 and narrow.tolist() == [2, 2, 2]

        apart = np.full(3, group.rank, np.float32)
        with pytest.raises(ringlet.MismatchError, match="start from different weights"):
            ringlet.DiLoCo(apart, group).step(apart)
        return group.rank, found


def expected(options, steps=None):
    import torch

    from tests.training.diloco_reference import simulate

    def update(rank, weights):
        for x in weights:
            x.copy_(pulled(x, rank))

    members = simulate(
        [torch.tensor(x, dtype=torch.float64) for x in start().values()],
        update,
        [3, 6, 6] if "fragments" in options else [None] * 3,
        steps=steps or [options["local_steps"]] * 3,
        rounds=ROUNDS,
        lr=options["outer_lr"],
        momentum=options["outer_momentum"],
        overlap=options.get("overlap", 0),
    )
    return np.array([joined(dict(zip(SHAPES, weights, strict=True))) for weights in members])


def test_numpy_jax_and_mlx_members_follow_the_reference(local):
    for module in ("torch", "jax", "mlx"):
        needs_module(module)
    by_rank = dict(results([local.start(member) for _ in range(3)], timeout=150))
    references = {name: expected(options) for name, options in CASES.items()}
    references |= {"unequal": expected(CASES["diloco"], [1, 4, 7])}
    references |= dict.fromkeys(COMPRESSED, references["streamed"])
    for name, reference in references.items():
        before, after = np.array([by_rank[rank][name] for rank in range(3)]).transpose(1, 0, 2)
        tolerance = COMPRESSED[name][1] if name in COMPRESSED else 1e-5
        np.testing.assert_allclose(before, reference, rtol=0, atol=tolerance, err_msg=name)
        np.testing.assert_allclose(after[0], reference.mean(axis=0), rtol=0, atol=tolerance, err_msg=name)
        assert np.abs(before - reference).mean() < tolerance / 5, name
        assert (after == after[0]).all()
        assert (before == before[0]).all() == (name not in ("streamed", *COMPRESSED))
    assert all(by_rank[0][method] != by_rank[0]["streamed"] for method in COMPRESSED)


def elastic_member(number, size=None):
    """Runs until the group has had two rounds with member 2."""
    weights, own = np.zeros((2, 300), np.float32), np.zeros(1)
    with ringlet.join(size=size, elastic=True, min_size=2) as group:
        options = CASES["streamed"] | {"compression": ringlet.Compression("int8")}
        diloco = ringlet.DiLoCo(list(weights), group, **options)
        state = {"weights": list(weights), "diloco": diloco, "own": own, "with the last": 0}
        for step in group.steps(10**9, state, drift_every=1):
            with step:
                own += number
                for _ in range(diloco.local_steps):
                    weights[:] = pulled(weights, number)
                    diloco.step(state["weights"])
                state["with the last"] += int(group.all_reduce(np.array(number), "max") == 2)
                if step.index == 2:
                    report("trained")
                if state["with the last"] == 2:
                    diloco.synchronize(state["weights"])
                    return step.index, weights, diloco.state_dict()["velocity"]


def test_the_outer_state_reaches_a_newcomer_and_local_state_is_no_drift(lab):
    hosts = lab.hosts(3)
    survivor, victim = (host.start(elastic_member, number, size=2) for number, host in enumerate(hosts[:2]))
    victim.expect("trained", 150)
    victim.kill()
    old, new = results([survivor, hosts[2].start(elastic_member, 2)], timeout=150)
    assert old == new and old[0] > 3 and np.all(old[2])
    assert "drifted" not in survivor.stderr


def train_alone(rounds, checkpoint=None, **settings):
    weights = np.linspace(-2, 2, 5)
    with ringlet.join(size=1) as group:
        diloco = ringlet.DiLoCo(weights, group, local_steps=2, **settings)
        for _ in group.steps(rounds, {"weights": weights, "diloco": diloco}, checkpoint=checkpoint):
            for _ in range(diloco.local_steps):
                weights[:] = pulled(weights, 1)
                assert diloco.step(weights) is weights
    return weights


def test_a_checkpoint_resumes_to_the_same_bits(tmp_path):
    halfway = train_alone(3, tmp_path)
    assert train_alone(3, tmp_path).tolist() == halfway.tolist()
    assert train_alone(6, tmp_path).tolist() == train_alone(6).tolist() != halfway.tolist()


def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    released = shutil.copytree(Path(__file__).parents[1] / "fixtures/diloco-v1/arrays", tmp_path / "released")
    assert train_alone(0, released).tolist() == train_alone(3, **FORMER).tolist()
    # The second resume is from a checkpoint of this release.
    for rounds in 6, 9:
        assert train_alone(rounds, released).tolist() == train_alone(rounds, **FORMER).tolist()
    assert train_alone(9, **FORMER).tolist() != train_alone(9).tolist()


def test_only_a_difference_in_the_outer_state_is_drift():
    from ringlet._state.state import State

    with ringlet.join(size=1) as group:
        weights = np.ones(2)
        diloco = ringlet.DiLoCo(weights, group, local_steps=2)
        state = State({"weights": weights, "diloco": diloco})
        digests = [state.summary().digest]
        for _ in range(2):
            weights += 1
            diloco.step(weights)
            digests.append(state.summary().digest)
        assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("steps", "fragments", "overlap"), list(itertools.product((1, 2, 7), (1, 3, 9), (0, 6)))
)
def test_every_fragment_lands_once_in_a_round_of_any_length(steps, fragments, overlap):
    weights = [np.zeros(size) for size in (1, 2, 3, 4)]
    with ringlet.join(size=1) as group:
        options = {"fragments": fragments, "overlap": overlap, "outer_lr": 1, "outer_momentum": 0.5}
        diloco = ringlet.DiLoCo(weights, group, local_steps=7, **options)
        diloco._participant.shares = {group._dispatcher.engine.node.id: steps}
        for x in weights:
            x += 1
        for _ in range(steps):
            diloco.step(weights)
    assert np.concatenate(weights).tolist() == [1.5] * 10


def test_mistakes_are_named():
    weights = np.zeros(3)
    with ringlet.join(size=1) as group:
        for options, kind, text in [
            ({"local_steps": 0}, ValueError, "local_steps"),
            ({"local_steps": 2, "overlap": 2}, ValueError, "overlap"),
            ({"fragments": 1.5}, TypeError, "fragments"),
            ({"outer_lr": float("nan")}, ValueError, "outer_lr"),
            ({"outer_momentum": 1}, ValueError, "outer_momentum"),
            ({"compression": "int8"}, TypeError, "compression"),
        ]:
            with pytest.raises(kind, match=text):
                ringlet.DiLoCo(weights, group, **options)
        with pytest.raises(TypeError, match=r"weights\['count'\] is int64"):
            ringlet.DiLoCo({"count": np.zeros(1, np.int64)}, group)
        diloco = ringlet.DiLoCo(weights, group, local_steps=3)
        with pytest.raises(ValueError, match="other shapes"):
            diloco.step(np.zeros(4))
        with pytest.raises(ValueError, match="other weights"):
            diloco.load_state_dict(ringlet.DiLoCo(np.zeros(4), group).state_dict())
        with pytest.raises(RuntimeError, match="1 of 3 updates"):
            for _ in group.steps(2, {"diloco": diloco}):
                diloco.step(weights)
