import copy
import hashlib
import json
import random
from collections import Counter
from types import MappingProxyType

import numpy as np
import pytest

from lab import needs_module
from ringlet import MismatchError
from ringlet._state.manifest import decode, entry_name, notes_in
from ringlet._state.state import State
from ringlet._transfer.entry import Entry
from tests.state.states import Box, Moments, contents, drift, load, plain_values, torch_state, train, transfer


def test_plain_values_keep_their_types_and_order():
    newcomer = {"box": Box(), "huge": 0}
    transfer({"box": Box(plain_values()), "huge": 1 << 20_000}, newcomer)
    assert repr(newcomer["box"].contents) == repr(plain_values())
    assert newcomer["huge"] == 1 << 20_000


def test_arrays_and_containers_are_loaded_in_place():
    def build(n, **extra):
        arrays = {"strided": np.full((3, 4), n).T[::2], "scalar": np.array(n), "empty": np.ones((0, 2))}
        return {
            "tree": (arrays, Moments(n, np.full(2, n))),
            "losses": [0.5] * n,
            "log": extra,
            "box": [Box(n)],
        }

    donor, newcomer = build(3, new=1), build(1, old=1)
    before = copy.copy(newcomer)
    strided = newcomer["tree"][0]["strided"]
    assert State(newcomer).schema() == State(donor).schema()
    assert State(newcomer).objects == newcomer["box"]
    transfer(donor, newcomer)
    assert strided.tolist() == [[3] * 3] * 2 and before["tree"][0]["scalar"] == 3
    assert before["losses"] == [0.5] * 3 and before["log"] == {"new": 1} and before["box"][0].contents == 3
    assert newcomer["tree"][1].count == 3 and newcomer["tree"][1].mean is before["tree"][1].mean
    assert contents(newcomer) == contents(donor)


def test_one_value_under_two_names_parts_ways_only_if_the_donors_did():
    w, tied, settings = np.zeros(2), np.zeros(2), {"rate": 0}
    newcomer = {"w": w, "average": w, "in": tied, "out": tied, "now": settings, "best": settings}
    donor = {"w": w + 1, "average": w + 2, "in": w + 3, "out": w + 3, "now": {"rate": 4}, "best": {"rate": 5}}
    transfer(donor, newcomer)
    assert newcomer["w"] is w and w.tolist() == [1, 1] and newcomer["average"].tolist() == [2, 2]
    assert newcomer["in"] is newcomer["out"] is tied
    assert settings == {"rate": 4} and newcomer["best"] == {"rate": 5}


def test_a_snapshot_is_a_view_and_its_digest_can_be_streamed():
    weights = np.arange(4.0)
    snapshot = State({"w": weights, "b": np.ones(3, bool)}).snapshot()
    _, entry = snapshot.entries
    assert np.shares_memory(snapshot.read(entry), weights) and entry.nbytes == 32
    assert entry.digest == hashlib.sha256(b"float64[4]" + weights.tobytes()).digest()


def test_drift_ignores_order():
    def digest(contents):
        return State({"shared": Box(contents)}).summary().digest

    drift = digest({"a": np.ones(1), "b": 2})
    assert digest({"b": 2, "a": np.ones(1)}) == drift
    assert digest({"a": np.ones(1), "b": 3}) != drift
    assert digest({"a": np.nextafter(np.ones(1), 2), "b": 2}) != drift


@pytest.mark.parametrize(
    ("mine", "theirs", "words"),
    [
        (np.ones(2), np.ones(3), r"state\['x'\] is float64\[2\] here and float64\[3\] in"),
        ([np.ones(2)], [np.ones(2, "f")], r"state\['x'\]\[0\] is float64\[2\] here and float32\[2\] in"),
        ({"a": np.ones(1)}, {"b": np.ones(1)}, r"machine has state\['x'\]\['a'\].*has state\['x'\]\['b'\]"),
        (np.ones(1), Box(), "here and an object"),
        (0, np.ones(1), r"here and float64\[1\]"),
        (Box({"w": np.ones(1)}), Box({"w": np.ones(2)}), r"state\['x'\]\['w'\] is float64\[1\] here"),
        (Box({"w": np.ones(1)}), Box({"w": np.ones(1), "b": np.ones(1)}), r"load has state\['x'\]\['b'\]"),
    ],
)
def test_another_shape_is_refused_by_name_and_nothing_changes(mine, theirs, words):
    first = np.zeros(1)
    state = State({"a": first, "x": mine})
    with pytest.raises(MismatchError, match=words):
        load(state, State({"a": np.ones(1), "x": theirs}).snapshot())
    assert first == 0


def test_other_names_are_refused_and_change_the_schema():
    mine, theirs = State({"model": 1}), State({"net\x1b": 1})
    with pytest.raises(MismatchError, match=r"machine has state\['model'\].*has state\['net\\x1b'\]"):
        load(mine, theirs.snapshot())
    assert (
        len({mine.schema(), theirs.schema(), *(State({"model": np.ones(n)}).schema() for n in (1, 2))}) == 4
    )


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ([np.ones(1)], "must map names"),
        ({1: 1}, "must map names"),
        ({"x": [{1}]}, r"state\['x'\]\[0\] is of type set"),
        ({"x": Box({"f": len})}, r"state\['x'\]\['f'\] is of type builtin"),
        ({"x": {frozenset(): 1}}, r"state\['x'\] has a key of type frozenset"),
        ({"x": np.array(["a"])}, r"state\['x'\] has the element type <U1"),
        ({"x": np.ones(1, ">f4")}, r"state\['x'\] has the element type >f4"),
        ({"x": [np.frombuffer(bytes(8))]}, r"state\['x'\]\[0\] is read-only"),
        ({"x": "\ud800"}, "not valid Unicode"),
        (MappingProxyType({"x": (1,)}), "must be a dict"),
    ],
)
def test_what_cannot_be_saved_or_loaded_is_refused_at_once(state, words):
    with pytest.raises(TypeError, match=words):
        State(state)


def test_limits():
    loop = {}
    loop["x"] = loop
    with pytest.raises(TypeError, match="contains itself"):
        State(loop)
    with pytest.raises(ValueError, match="limit is 32 MiB"):
        State({"x": "a" * (32 << 20)})


def manifest_of(*tokens, version=1):
    return json.dumps({"version": version, "tokens": [["dict", "1"], ["str", "x"], *tokens]}).encode()


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (b'{"version":1,"tokens":' + b"[" * 100_000, "damaged"),
        (manifest_of(*[["list", "1"]] * 100_000), "nested too deeply"),
        (manifest_of(["list", "9" * 13]), "ends early"),
        (manifest_of(["array", "numpy float64 1000000 1000000"]), "1 TiB"),
        (manifest_of(["array", "numpy uint8 0 999999999999 999999999999"]), "1 TiB"),
        (manifest_of(["array", "numpy uint8" + " 1" * 33]), "not a size"),
        (manifest_of(["array", "numpy uint8 -1"]), "not a size"),
        (manifest_of(["array", "numpy object 1"]), "'object' is unknown"),
        (manifest_of(["array", "os uint8 1"]), "'os' is unknown"),
        (manifest_of(["float", "0x1p99999"]), "damaged"),
        (manifest_of(["none", ""], ["none", ""]), "not one mapping"),
        (manifest_of(version=3), "format 3.*Upgrade ringlet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_refused(manifest, words):
    with pytest.raises(ValueError, match=words):
        decode(manifest)
    with pytest.raises(MismatchError, match=words):
        State({"x": 1}).missing(manifest, [])


def entries_of(manifest):
    try:
        notes = notes_in(decode(manifest).root)
    except ValueError:
        return []
    return [Entry(entry_name(keys), b"", note.nbytes, False, str(note)) for keys, note in notes.items()]


def test_a_fuzzed_manifest_is_loaded_or_refused():
    def build():
        return {"w": [np.ones(2), {"k": (1, np.ones(1))}], "box": Box({"m": np.ones(3), **plain_values()})}

    rng = random.Random(0)
    original = State(build()).snapshot().manifest
    tokens = json.loads(original)["tokens"]
    outcomes = Counter()
    for _ in range(1500):
        changed = list(tokens)
        for _ in range(rng.randint(0, 2)):
            at = rng.randrange(len(changed))
            mixed = [rng.choice(tokens)[0], changed[at][1]], [changed[at][0], rng.choice(tokens)[1]]
            changed[at : at + rng.choice([0, 1, 1, 2])] = [rng.choice([rng.choice(tokens), *mixed])]
        manifest = bytearray(json.dumps({"version": 1, "tokens": changed}).encode())
        if changed == tokens:
            manifest[rng.randrange(len(manifest))] = rng.randrange(256)
        state = State(build())
        try:
            entries = entries_of(bytes(manifest))
            state.missing(bytes(manifest), entries)
        except MismatchError as error:
            assert str(error).isprintable()
            outcomes["damaged" if "damaged" in str(error) else "unfit"] += 1
        else:
            state.load(bytes(manifest), entries, lambda entry, buffer: None)
            outcomes["loaded"] += 1
    assert min(outcomes[kind] for kind in ("damaged", "unfit", "loaded")) > 20


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_torch_newcomer_trains_on_exactly_as_the_donor_does(torch, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"this machine has no {device} device")
    donor, newcomer = torch_state(torch, 0, device), torch_state(torch, 1, device)
    weight, average = newcomer["model"][0].weight, newcomer["average"]
    train(torch, donor, 3)
    assert State(donor).schema() == State(newcomer).schema()
    transfer(donor, newcomer)
    for state in (donor, newcomer):
        train(torch, state, 4)
    assert torch.equal(weight, donor["model"][0].weight) and torch.equal(average, donor["average"])
    assert newcomer["scaler"].get_scale() == donor["scaler"].get_scale() > 65536
    assert newcomer["box"].contents["kept"].device == weight.device
    assert contents(newcomer) == contents(donor)
    # An evicted member may be ahead of the state that it is given.
    transfer(torch_state(torch, 2, device), newcomer)
    assert not newcomer["optimizer"].state


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_members_keep_their_own_device_and_optimiser_implementation(torch, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"this machine has no {device} device")
    fused, plain = torch_state(torch, 0, device, fused=True), torch_state(torch, 1)
    for donor, newcomer in [(fused, plain), (plain, fused)]:
        train(torch, donor, 2)
        transfer(donor, newcomer)
    train(torch, fused, 1)
    assert [state["optimizer"].param_groups[0]["fused"] for state in (fused, plain)] == [True, None]
    moments = fused["optimizer"].state[fused["model"][0].weight]
    assert moments["step"] == 5 and moments["exp_avg"].device.type == device


def test_torch_buffers_are_sent_but_may_drift(torch):
    mapping = torch_state(torch, 0)
    twin = torch_state(torch, 0)
    mapping["model"](torch.randn(5, 3))
    assert drift(mapping, twin) == [] and contents(mapping) != contents(twin)
    mapping["model"][1].bias.data[0] += 1e-7
    assert drift(mapping, twin) == ["state['model']['1.bias']"]


def test_another_torch_model_or_optimiser_is_refused(torch):
    state = State(torch_state(torch, 0))
    with pytest.raises(MismatchError, match=r"\['0.bias'\] is float32\[4\] here and float32\[5\].*0.weight"):
        load(state, State(torch_state(torch, 0, width=5)).snapshot())
    with pytest.raises(MismatchError, match=r"\['optimizer'\].__class__ is AdamW here and SGD"):
        load(state, State(torch_state(torch, 0, optimizer="SGD")).snapshot())
    empty = [State({"o": torch.optim.Adam([torch.ones(n, requires_grad=True)])}) for n in (1, 2)]
    with pytest.raises(MismatchError, match=r"param_groups\[0\]\['params'\]\[0\] is float32\[1\] here"):
        load(empty[0], empty[1].snapshot())


def test_jax_arrays_are_replaced_in_the_users_containers():
    needs_module("jax")
    import jax
    import jax.numpy as jnp

    def build(n):
        params = {"w": jnp.full((2, 2), n, jnp.bfloat16)}
        moments = (Moments(jnp.array(n), [jnp.full(2, n / 2)]), None)
        return {"params": params, "moments": moments, "key": jax.random.key(n), "lazy": Box(None)}

    donor, newcomer = build(0), build(1)
    state, params = State(donor), newcomer["params"]
    before = state.snapshot().entries
    donor.update(build(3), lazy=Box(jnp.arange(2)))
    assert state.snapshot().entries != before
    transfer(donor, newcomer)
    assert newcomer["params"] is params and params["w"].dtype == jnp.bfloat16
    assert params["w"].tolist() == [[3, 3]] * 2 and newcomer["key"] == jax.random.key(3)
    assert newcomer["moments"][0].count == 3 and isinstance(newcomer["moments"][0].mean[0], jax.Array)
    assert isinstance(newcomer["lazy"].contents, jax.Array) and newcomer["lazy"].contents.tolist() == [0, 1]


@pytest.mark.parametrize("several", [False, True])
def test_an_mlx_newcomer_trains_on_exactly_as_the_donor_does(several):
    needs_module("mlx")
    import mlx.core as mx
    from mlx import nn, optimizers

    def build(seed):
        mx.random.seed(seed)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm(4), nn.ReLU(), nn.Linear(4, 1))
        optimizer = optimizers.Adam(optimizers.cosine_decay(0.1, 10))
        if several:
            parts = [optimizer, optimizers.SGD(0.1, momentum=0.9)]
            optimizer = optimizers.MultiOptimizer(parts, [lambda name, array: array.ndim > 1])
        return {"model": model, "optimizer": optimizer}

    def step(model, optimizer):
        x = mx.linspace(-1, 1, 15).reshape(5, 3) ** 3
        optimizer.update(model, nn.value_and_grad(model, lambda: model(x).square().mean())()[1])

    donor, newcomer = build(0), build(1)
    captured = newcomer["optimizer"].state
    step(**donor)
    assert State(donor).schema() == State(newcomer).schema()
    transfer(donor, newcomer)
    for state in (donor, newcomer):
        step(**state)
    assert newcomer["model"].layers[0].weight.tolist() == donor["model"].layers[0].weight.tolist()
    assert contents(newcomer) == contents(donor)
    assert several or (captured is newcomer["optimizer"].state and captured["step"].item() == 2)
    newcomer["model"](mx.ones((2, 3)))
    assert drift(newcomer, donor) == []
    transfer(build(2), newcomer)
    step(**newcomer)
