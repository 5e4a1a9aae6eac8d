"""The leaves of a custom JAX pytree are matched by name, in states and in collectives."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

import ringlet
from lab import needs_module
from ringlet._state.state import State
from tests.state.states import load, transfer


@pytest.fixture(params=["dataclass", "names as static data"])
def build(request):
    """Makes a pytree of a new class, whose fields are in the order given."""
    needs_module("jax")
    import jax

    def build(**numbers):
        kind = dataclasses.make_dataclass("Model", names := tuple(numbers))
        if request.param == "dataclass":
            jax.tree_util.register_dataclass(kind, names, [])
        else:
            flatten, unflatten = lambda tree: (list(vars(tree).values()), names), lambda _, xs: kind(*xs)
            jax.tree_util.register_pytree_node(kind, flatten, unflatten)
        return kind(*({"w": jax.numpy.full(2, float(n)), "bias": None} for n in numbers.values()))

    return build


def numbers(tree):
    return {name: layer["w"][0].item() for name, layer in vars(tree).items()}


def test_a_state_loads_into_a_class_with_another_order(build):
    transfer({"model": build(key=1, query=2)}, newcomer := {"model": build(query=0, key=0)})
    assert numbers(newcomer["model"]) == {"key": 1, "query": 2}
    with pytest.raises(ringlet.MismatchError, match=r"only this machine has .*value\.w"):
        transfer(newcomer, {"model": build(query=0, value=0)})


def test_a_state_that_was_stored_by_position_still_loads(build):
    import jax

    stored = State({"model": tuple(jax.tree.leaves(build(query=1, key=2)))}).snapshot()
    load(State(mapping := {"model": build(query=0, key=0)}), stored)
    assert numbers(mapping["model"]) == {"query": 1, "key": 2}


def test_members_with_different_orders_add_like_to_like(build):
    def add(tree):
        with ringlet.join(size=2) as group:
            return numbers(group.all_reduce(tree))

    with ThreadPoolExecutor() as pool:
        sums = list(pool.map(add, [build(key=1, query=20), build(query=300, key=4000)]))
    assert sums == [{"key": 4001, "query": 320}] * 2
