"""The learning-rate scheduler, whose length is known only once the founders have met."""

from typing import Any

import torch
import transformers.optimization

_STEPPED_BY_EVALUATION = (torch.optim.lr_scheduler.ReduceLROnPlateau, transformers.optimization.GreedyLR)


class RateSchedule:
    """Owns `trainer.lr_scheduler`. Make it before the Trainer makes a scheduler of `steps` steps."""

    def __init__(self, trainer: Any, steps: int) -> None:
        self._trainer, self._steps = trainer, steps
        self._given = trainer.lr_scheduler is not None and not trainer._created_lr_scheduler

    def fit(self, steps: int) -> None:
        """Make the scheduler again if its length has turned out otherwise. It keeps its place."""
        if self._given or steps == self._steps:
            return
        trainer, groups = self._trainer, self._trainer.optimizer.param_groups
        old, rates = trainer.lr_scheduler, [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group.get("initial_lr", group["lr"])
        self._steps, trainer.lr_scheduler = steps, None
        trainer.create_scheduler(num_training_steps=steps)
        trainer.callback_handler.lr_scheduler = trainer.lr_scheduler
        if trainer.state.global_step:
            trainer.lr_scheduler.load_state_dict(old.state_dict())
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def advance(self, steps: int) -> None:
        if not isinstance(scheduler := self._trainer.lr_scheduler, _STEPPED_BY_EVALUATION):
            for _ in range(steps):
                scheduler.step()
