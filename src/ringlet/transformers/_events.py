"""Makes the members' callbacks see the same metrics, and makes all members do what any callback asks for."""

import copy
import numbers
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from transformers import TrainerControl

from ringlet._api import Group
from ringlet.transformers._gather import gather

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_log", "should_evaluate", "should_save")
_SHARED = ("on_step_end", "on_epoch_end", "on_log", "on_evaluate", "on_save")

Numbers = dict[str, int | float]


class Events:
    """Stands between a Trainer and its callbacks. For the training thread only."""

    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self._call_callbacks = trainer.callback_handler.call_event
        #: What this member has trained on since the last log, which is its weight in the next.
        self.examples = 0
        #: What any member had asked for at the last shared event. `trainer.control` may hold more by now.
        self.agreed = TrainerControl()

    def call(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(
            trainer.args, trainer.state, trainer.control
        )

    def shared(self) -> AbstractContextManager[object]:
        """For a stretch in which all members raise the same events."""
        return patch.object(self._trainer.callback_handler, "call_event", self._share)

    def clear_requests(self) -> None:
        for flag in _FLAGS:
            setattr(self._trainer.control, flag, False)

    def _share(self, event: str, args: Any, state: Any, control: Any, **details: Any) -> Any:
        together = event in _SHARED
        if event == "on_evaluate":
            self._take_first(event, details["metrics"])
        elif event == "on_log":
            together = self._share_log(details["logs"], state.log_history)
        # What a callback logs or evaluates by itself is this machine's own, as others may lack the callback.
        with patch.object(self._trainer.callback_handler, "call_event", self._call_callbacks):
            control = self._call_callbacks(event, args, state, control, **details)
        if together:
            mine = [flag for flag in _FLAGS if getattr(control, flag)]
            asked = gather(self._group, f"the end of {event}", mine, list[str]).values()
            for flag in _FLAGS:
                setattr(control, flag, any(flag in flags for flags in asked))
            self.agreed = copy.copy(control)
        return control

    def _share_log(self, logs: dict[str, Any], history: list[dict[str, Any]]) -> bool:
        """False for a line that is neither Trainer's report of training nor that of an evaluation."""
        if any(key.endswith("_runtime") for key in logs) and "loss" not in logs:
            self._take_first("the log of an evaluation", logs)
        elif "loss" in logs and "learning_rate" in logs:
            self._take_mean(logs)
        else:
            return False
        history[-1].update(logs)
        return True

    def _take_first(self, occasion: str, metrics: dict[str, Any]) -> None:
        """Devices round differently, and all must choose the same best model and the same learning rate."""
        metrics.update(next(iter(gather(self._group, occasion, _numbers(metrics), Numbers).values())))

    def _take_mean(self, logs: dict[str, Any]) -> None:
        """A subclass, such as TRL's, adds figures of this member's own batches."""
        if "num_tokens" in logs and hasattr(self._trainer, "_total_train_tokens"):
            logs["num_tokens"] = float(self._trainer._total_train_tokens)
        mine, self.examples = (max(self.examples, 1), _numbers(logs)), 0
        everyone = gather(self._group, "the log of training", mine, tuple[int, Numbers]).values()
        for key in dict.fromkeys(key for _, values in everyone for key in values):
            weights, found = zip(*((n, values[key]) for n, values in everyone if key in values), strict=True)
            mean = sum(weight * value for weight, value in zip(weights, found, strict=True)) / sum(weights)
            logs[key] = found[0] if len(set(found)) == 1 else mean


def _numbers(values: dict[str, Any]) -> Numbers:
    return {
        key: int(value) if isinstance(value, numbers.Integral) else float(value)
        for key, value in values.items()
        if isinstance(value, numbers.Real) and not isinstance(value, bool)
    }
