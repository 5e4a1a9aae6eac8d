"""Finds the adapter for a value, without importing a framework that the program has not imported."""

import functools
import importlib
import sys
from typing import cast

from ringlet._arrays.adapter import NUMPY, Adapter

# For each framework: the module and the class of its arrays, and its adapter in `<framework>_adapter.py`.
FRAMEWORKS = {
    "numpy": ("numpy", "ndarray", ""),
    "torch": ("torch", "Tensor", "TorchAdapter"),
    "mlx": ("mlx.core", "array", "MlxAdapter"),
    "jax": ("jax", "Array", "JaxAdapter"),
}


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is a `module.name`. It cannot be if nobody has imported the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_imported(framework: str) -> bool:
    return FRAMEWORKS[framework][0] in sys.modules


@functools.cache
def adapter_named(framework: str) -> Adapter:
    if framework == "numpy":
        return NUMPY
    module = importlib.import_module(f"ringlet._arrays.{framework}_adapter")
    return cast(Adapter, getattr(module, FRAMEWORKS[framework][2])())


_by_type: dict[type, Adapter] = {}


def adapter_for(value: object) -> Adapter | None:
    """The adapter for `value`, or None if it is no array."""
    adapter = _by_type.get(type(value))
    if adapter is not None or type(value) in (list, dict, tuple):
        return adapter
    for framework, (module, name, _) in FRAMEWORKS.items():
        if is_instance(value, module, name):
            return _by_type.setdefault(type(value), adapter_named(framework))
    return None
