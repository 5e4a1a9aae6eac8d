"""Compiled layers, for a run that is long enough to gain by them. Without a compiler, none are."""

import contextlib
import hashlib
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as aot_config

from ringlet._log import log
from ringlet.torch._stage import trial

# The seconds that compiling one kind of layer takes, and that loading it from torch's cache takes.
COLD_SECONDS, WARM_SECONDS = 60.0, 10.0
# What it is expected to gain, until it has been measured on this machine.
EXPECTED_GAIN = {"cpu": 1.1, "cuda": 1.3}
LEAST_GAIN = 1.02
PLAIN, COMPILED, GRAPHS = "", "default", "reduce-overhead"
# Or else torch logs a thousand lines if Ctrl-C ends the C++ compiler. Older releases lack the setting.
_EAGER_BACKWARD = {name: True for name in ["force_non_lazy_backward_lowering"] if hasattr(aot_config, name)}


class Compiler:
    """All layers of a kind share their compiled code, whatever the number of tokens."""

    def __init__(self, device: torch.device, exact: bool) -> None:
        self._device, self._exact = device, exact
        # By kind of layer, once it has been tried: torch.compile's mode.
        self._modes: dict[Hashable, str] = {}
        self._compiled = cache(lambda forward, mode: torch.compile(forward, mode=mode, dynamic=True))
        #: CUDA graphs reuse their memory, so they serve only while one micro-batch at a time is under way.
        self.graphs = False

    def run(
        self, kind: Hashable, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if (mode := self._modes.get(kind)) and torch.is_grad_enabled():
            if not hidden.requires_grad:  # So that one graph serves all layers.
                hidden = hidden.detach().requires_grad_()
            try:
                return self._compiled(forward, mode if self.graphs else COMPILED)(hidden, *args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                log.info("layers are not compiled: %s", str(error).strip().partition("\n")[0])
                self._modes[kind] = PLAIN
        return forward(hidden, *args, **kwargs)

    def begin_pass(self) -> None:
        if self.graphs and GRAPHS in self._modes.values():
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]

    def pays(self, kind: Hashable, seconds: float) -> bool:
        """Whether to try a kind of layer that has `seconds` of work ahead."""
        if kind in self._modes or self._device.type not in EXPECTED_GAIN or seconds < WARM_SECONDS:
            return False
        gain, cost = EXPECTED_GAIN[self._device.type], COLD_SECONDS
        with contextlib.suppress(OSError, ValueError):
            gain, cost = max(float(self._note(kind).read_text()), 1.0), WARM_SECONDS
        return seconds * (1 - 1 / gain) > cost

    def prove(self, kind: Hashable, layer: trial.Path) -> str:
        """Take the fastest mode in which `layer` gives the plain results. Returns that in words."""

        def path(mode: str) -> trial.Path:
            def run() -> Any:
                self._modes[kind] = mode
                with aot_config.patch(_EAGER_BACKWARD):
                    results = layer()
                if self._modes[kind] != mode:
                    raise RuntimeError("it did not compile")
                return results

            return run

        gains = {
            mode: trial.gain(
                f"compiling ({mode})", path(PLAIN), path(mode), self._device, exact=self._exact, seconds=3
            )
            for mode in (COMPILED, GRAPHS)[: 1 + (self.graphs and self._device.type == "cuda")]
        }
        best = max(gains, key=gains.__getitem__)
        self._modes[kind] = best if gains[best] >= LEAST_GAIN else PLAIN
        if not self._modes[kind]:
            return "Compiled layers " + ("are no faster here." if gains[best] else "do not work here.")
        with contextlib.suppress(OSError):
            self._note(kind).write_text(str(gains[best]))
        return f"Compiled layers{', in CUDA graphs,' * (best == GRAPHS)} are {gains[best]:.2f} times as fast."

    def _note(self, kind: Hashable) -> Path:
        """Beside torch's cache, so that the two go together."""
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        key = repr((kind, self._device.type, self._exact, torch.__version__))
        return Path(cache_dir(), f"ringlet-{hashlib.sha256(key.encode()).hexdigest()[:16]}")
