"""Finds the adapter for a value, without importing a framework that the program has not imported."""

import functools
import sys

import numpy as np

from ringlet._arrays.adapter import NUMPY, Adapter

_MODULES = {"numpy": "numpy", "torch": "torch", "mlx": "mlx.core", "jax": "jax"}
FRAMEWORKS = frozenset(_MODULES)


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is a `module.name`. It cannot be if nobody has imported the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_imported(framework: str) -> bool:
    return _MODULES[framework] in sys.modules


@functools.cache
def adapter_named(framework: str) -> Adapter:
    if framework == "torch":
        from ringlet._arrays.torch_adapter import TorchAdapter

        return TorchAdapter()
    if framework == "mlx":
        from ringlet._arrays.mlx_adapter import MlxAdapter

        return MlxAdapter()
    if framework == "jax":
        from ringlet._arrays.jax_adapter import JaxAdapter

        return JaxAdapter()
    return NUMPY


_by_type: dict[type, Adapter] = {}


def adapter_for(value: object) -> Adapter | None:
    """The adapter for `value`, or None if it is no array."""
    adapter = _by_type.get(type(value))
    if adapter is not None or type(value) in (list, dict, tuple):
        return adapter
    if isinstance(value, np.ndarray):
        framework = "numpy"
    elif is_instance(value, "torch", "Tensor"):
        framework = "torch"
    elif is_instance(value, "mlx.core", "array"):
        framework = "mlx"
    elif is_instance(value, "jax", "Array"):
        framework = "jax"
    else:
        return None
    adapter = _by_type[type(value)] = adapter_named(framework)
    return adapter
