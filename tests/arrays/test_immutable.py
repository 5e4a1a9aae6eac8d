"""MLX and JAX arrays, whose results come back as new arrays."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lab import needs_module
from ringlet._arrays import flatten
from ringlet._dtypes import dtype_name


@pytest.fixture
def mx():
    needs_module("mlx")
    import mlx.core

    return mlx.core


@pytest.fixture
def jax():
    needs_module("jax")
    import jax

    return jax


@pytest.fixture(params=["mx", "jax"])
def xp(request):
    module = request.getfixturevalue(request.param)
    return module.numpy if request.param == "jax" else module


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "uint8", "complex64"])
def test_results_are_new_arrays_and_inputs_are_untouched(xp, name):
    dtype = getattr(xp, name)
    grid = xp.array(np.arange(6).reshape(2, 3)).astype(dtype)
    mutable = np.zeros(2)
    x = {"a": [grid.T, grid[1, 1], grid[:0], grid[:, ::-2]], "b": mutable}
    tree = flatten(x, write=True)
    assert [dtype_name(source.dtype) for source in tree.sources] == [name] * 4 + ["float64"]
    for source, target in zip(tree.sources[:4], tree.targets, strict=False):
        assert not source.flags.writeable or not source.size
        target[...] = np.flip(source)
    tree.targets[4][...] = 7
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(tree.finish).result()
    assert [leaf.tolist() for leaf in result["a"]] == [[[5, 2], [4, 1], [3, 0]], 4, [], [[3, 5], [0, 2]]]
    assert all(type(leaf) is type(grid) and leaf.dtype == dtype for leaf in result["a"])
    assert result["a"][2].shape == (0, 3)
    assert result["b"] is mutable and mutable.tolist() == [7, 7]
    assert x["a"][0].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_lone_array_is_viewed_without_a_copy_and_rebuilt(xp):
    x = xp.array([1.0, 2.0]).astype(xp.bfloat16)
    first, second = flatten(x, write=False), flatten(x, write=False)
    assert first.layout == ("",) and np.shares_memory(first.sources[0], second.sources[0])
    result = first.rebuild([np.stack(first.sources * 3)])
    assert result.dtype == xp.bfloat16 and result.tolist() == [[1, 2]] * 3


def test_mlx_sources_outlive_an_update_in_place(mx):
    x = mx.ones(1000)
    tree = flatten(x, write=True)
    for _ in range(3):
        x += 1
        mx.eval(x, mx.zeros(1000))
    assert (tree.sources[0] == 1).all()


def test_mlx_keeps_float64_exact(mx):
    with mx.stream(mx.cpu):
        tree = flatten(mx.zeros(1, mx.float64), write=True)
    tree.targets[0][...] = 1 + 2**-40
    assert np.asarray(tree.finish()).tolist() == [1 + 2**-40]


def test_traced_values_are_refused(mx, jax):
    with pytest.raises(TypeError, match=r"^x\['g'\] is a JAX tracer"):
        jax.jit(lambda g: flatten({"g": g}, write=True))(1.0)
    with pytest.raises(TypeError, match=r"^x\['g'\] has no values yet"):
        mx.compile(lambda g: flatten({"g": g + 1}, write=True))(mx.ones(1))


def test_jax_pytrees_keys_and_placement(jax):
    @dataclasses.dataclass
    class Model:
        free: object
        committed: object
        key: object

    jax.tree_util.register_dataclass(Model, ["free", "committed", "key"], [])

    ones = np.ones(2, np.float32)
    x = Model(jax.numpy.asarray(ones), jax.device_put(ones, jax.devices()[-1]), jax.random.key(1))
    tree = flatten(x, write=True)
    others = flatten(Model(ones * 2, ones * 3, jax.random.key(5)), write=False)
    for target, source in zip(tree.targets, others.sources, strict=True):
        target[...] = source
    result = tree.finish()
    assert (result.free.tolist(), result.committed.tolist()) == ([2, 2], [3, 3])
    assert (result.free.committed, result.committed.committed) == (False, True)
    assert result.free.devices() == x.free.devices() and result.key == jax.random.key(5)
    x.free.delete()
    with pytest.raises(ValueError, match=r"^x\['free'\] has been deleted"):
        flatten(x, write=False)
