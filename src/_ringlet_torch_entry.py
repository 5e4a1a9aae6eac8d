"""Tells torch about ringlet. Every `import torch` runs `register`, and every torchrun loads `get_handler`.

It lies outside the package, so that nothing more is imported until the backend or rendezvous is asked for.
"""

import logging
import os
from typing import Any

NAME = "ringlet"
_DEVICES = ["cpu", "cuda", "mps"]
# A launcher's variables, each with the table in `_ringlet_torch_patches` that it asks for.
_REQUESTS = {"RINGLET_TAKEOVER": "TAKEOVER", "RINGLET_NO_STORE": "NO_STORE", "RINGLET_NO_GLOO": "NO_GLOO"}


def register() -> None:
    """May be repeated. It never raises, since that would fail `import torch`."""
    try:
        import torch.distributed as dist

        if dist.is_available() and NAME not in dist.Backend.backend_list:
            _register(dist)
    except Exception as error:
        logging.getLogger(NAME).warning("ringlet's torch.distributed backend is unavailable: %r", error)


def _register(dist: Any) -> None:
    dist.Backend.RINGLET = _Name()
    dist.Backend.backend_list.append(NAME)
    dist.Backend.backend_capability[NAME] = _DEVICES
    dist.register_rendezvous_handler(NAME, _rendezvous)
    for variable, table in _REQUESTS.items():
        if os.environ.get(variable):
            import _ringlet_torch_patches as patches

            patches.apply(getattr(patches, table))


class _Name:
    """Stands in for `Backend.RINGLET`, which torch reads once it is given the name. Adds the plugin then."""

    def __get__(self, instance: object, backends: Any) -> str:
        if not hasattr(backends, "_plugins"):
            from ringlet._extras import lacking

            raise lacking("torch", "Backend._plugins")
        backends.RINGLET, defaults = NAME, dict(backends.default_device_backend_map)
        backends.register_backend(NAME, _create_group, extended_api=True, devices=_DEVICES)
        # Some releases make a new backend the default for its devices.
        backends.default_device_backend_map = defaults
        backends._plugins = _Unlisted(backends._plugins)
        return NAME


class _Unlisted(dict[str, Any]):
    """Hides ringlet: while torch sees any plugin, it gives a group of "cpu:gloo" no default backend."""

    def keys(self) -> Any:
        return [key for key in self if key != NAME.upper()]


def _create_group(options: Any, backend_options: object) -> Any:
    from ringlet.torch._backend.startup import create_group

    return create_group(options, backend_options)


def _rendezvous(url: str, **options: Any) -> Any:
    from ringlet.torch._backend.startup import rendezvous

    return rendezvous(url, options.get("timeout"))


def get_handler() -> Any:
    def create(parameters: Any) -> Any:
        from ringlet.torch._rendezvous import Handler

        return Handler(parameters)

    return create
