"""Keeps a program from saving or evaluating, unawares, weights that only this member has.

Often one member does that alone, so nothing here may wait for another.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ringlet._log import log
from ringlet._training.averaging.streamed_rounds import StreamedRounds
from ringlet.torch._names import parameters_of


class Apart:
    """True from `begin` to `end`, while the members' weights differ. Only then has the model its hooks."""

    def __init__(self, model: torch.nn.Module, advice: str) -> None:
        self._model: Any = model
        self._advice = advice
        self._stream: StreamedRounds | None = None
        self._handles: list[Any] = []
        self._said: set[str] = set()

    def __bool__(self) -> bool:
        return self._stream is not None

    def begin(self, stream: StreamedRounds) -> None:
        self._stream = stream
        self._handles = self._handles or [
            self._model.register_state_dict_post_hook(_Hook(self._on_state_dict, self._on_copy)),
            self._model.register_forward_pre_hook(_Hook(self._on_forward, self._on_copy)),
        ]

    def end(self) -> None:
        self._stream = None
        while self._handles:
            self._handles.pop().remove()

    def _on_state_dict(self, model: torch.nn.Module, state: dict[str, Any], *_: object) -> None:
        """Whoever asks for the parameters themselves, as the loop does, gets them."""
        assert self._stream is not None
        detached = {key: value for key, value in state.items() if type(value) is torch.Tensor}
        parameters = parameters_of(model) if detached else {}
        base = self._stream.base
        names = {(each.data_ptr(), each.shape): name for name, each in parameters.items() if name in base}
        for key, value in detached.items():
            if not value.is_sparse and (name := names.get((value.data_ptr(), value.shape))):
                state[key] = torch.from_numpy(base[name]).to(value.device, value.dtype, copy=True)
                self._say("state_dict() gives the weights that all members share, without the latest steps")

    def _on_forward(self, model: torch.nn.Module, *_: object) -> None:
        if not (model.training or torch.is_grad_enabled()):
            self._say("this evaluation is of weights that only this member has")

    def _on_copy(self) -> None:
        self._say("this copy of the model has weights that only this member has")

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning('compression "auto" is in a streamed round, so %s%s', text, self._advice)


class _Hook:
    """In a copy of the model, or a pickle, it becomes a function that does nothing."""

    def __init__(self, call: Callable[..., None], on_copy: Callable[[], None]) -> None:
        self._call, self._on_copy = call, on_copy

    def __call__(self, *arguments: object) -> None:
        self._call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        self._on_copy()
        return functools.partial, (_nothing,)


def _nothing(*_: object) -> None:
    pass
