"""What of a Trainer goes into the elastic loop's state, where newcomers get it and members compare it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from ringlet._participant import Participant
from ringlet._state.manifest import entry_name
from ringlet.transformers._progress import DataProgress

#: How the names of entries begin.
MODEL, OPTIMIZER = entry_name(("model",)), entry_name(("optimizer",))

_OF_STATE = ("global_step", "epoch", "num_input_tokens_seen", "total_flos", "best_metric", "best_global_step")
_OF_TRAINER = (
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
    "_globalstep_last_logged",
    "_total_loss_scalar",
    "_total_train_tokens",  # TRL's.
)


class Counters:
    """The numbers that steer a run. The log's history is not among them, since callbacks add to it."""

    def __init__(self, trainer: Any, progress: DataProgress, job: Participant) -> None:
        self._trainer, self.progress, self._participant = trainer, progress, job
        #: Those that the group has trained on in this call of `train`.
        self.examples = 0
        #: The step and the metric of the best model that has been saved, on whichever machines.
        self.best: tuple[int, float] | None = None
        self.restart()

    def restart(self) -> None:
        """Count this call's work from the step in `trainer.state`."""
        trainer, self.examples = self._trainer, 0
        trainer._initial_global_step = trainer._globalstep_last_logged = trainer.state.global_step
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        trainer._tr_loss, trainer._total_loss_scalar = torch.tensor(0.0, device=trainer.args.device), 0.0

    def add_loss(self, loss: float) -> None:
        trainer = self._trainer
        if trainer.args.logging_nan_inf_filter and not math.isfinite(loss):
            trainer._tr_loss += trainer._tr_loss / max(
                trainer.state.global_step - trainer._globalstep_last_logged, 1
            )
        else:
            trainer._tr_loss += loss

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            **{name: _plain(getattr(trainer.state, name)) for name in _OF_STATE},
            **{name: getattr(trainer, name) for name in _OF_TRAINER if hasattr(trainer, name)},
            "loss": trainer._tr_loss.item(),
            "examples": self.examples,
            "best": self.best,
            "progress": self.progress.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        for name in _OF_STATE:
            setattr(trainer.state, name, state[name])
        for name in state.keys() & _OF_TRAINER:
            setattr(trainer, name, state[name])
        trainer._tr_loss.fill_(state["loss"])
        self.examples, self.best = state["examples"], state["best"]
        self.progress.load_state_dict(state["progress"])


def loop_state(trainer: Any, counters: Counters) -> dict[str, Any]:
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    state = {
        "model": trainer.model,
        "optimizer": optimizer,
        "scheduler": trainer.lr_scheduler,
        "trainer": counters,
    }
    if isinstance(reference := getattr(trainer, "ref_model", None), torch.nn.Module):
        state["ref_model"] = reference
    return state


def _plain(value: Any) -> Any:
    """`compute_metrics` may return any framework's scalar."""
    return value.item() if hasattr(value, "item") else value
