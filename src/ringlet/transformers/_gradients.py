"""One optimiser step: this member's batches through the Trainer's `training_step`, then the group's mean."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch

from ringlet._collectives.all_reduce import NEGLIGIBLE_WEIGHT
from ringlet._training.trainer_messages import Work
from ringlet.torch import Averager
from ringlet.transformers._data import Share
from ringlet.transformers._support import overriders


@dataclass
class _Totals:
    loss: Any = 0.0  # It stays on the device until the step's end.
    flos: float = 0.0
    input_tokens: int = 0
    trl_tokens: int = 0


class Gradients:
    """Owns the model's gradients during a run. For the training thread only."""

    def __init__(self, trainer: Any, averager: Averager) -> None:
        self._trainer, self._averager = trainer, averager
        self._model, self._scaler = trainer.model_wrapped, trainer.accelerator.scaler
        # Gradients can leave during backward only if nothing changes them afterwards. Another class's
        # `training_step` may run backward twice, and scaled gradients must be unscaled first.
        known = all(
            kind.__module__.startswith("trl.trainer.") for kind in overriders(trainer, "training_step")
        )
        self._overlap = known and "training_step" not in vars(trainer) and self._scaler is None
        if self._scaler is not None:
            self._scaler.scale(torch.zeros((), device=trainer.args.device))  # Its state is made on first use.

    def average(self, share: Share, stream_end: int | None) -> Work:
        """Leave each `.grad` as one Trainer would after all the members' batches."""
        trainer = self._trainer
        self._model.zero_grad()
        self._model.train()  # Also with no batch: TRL tells a training log from an evaluation's by this.
        batches, items = trainer.get_batch_samples(
            iter(share.batches), len(share.batches), trainer.args.device
        )
        # Each member divides by its own count of labels. Weighting the mean by that count then gives the
        # loss over the group's labels, with no count agreed beforehand that a lost member would make wrong.
        weight: float = share.examples
        if items is not None and trainer.loss_is_scaled_for_ga is not False:
            weight, items = int(items), items + (items == 0)
        weight, totals = weight or NEGLIGIBLE_WEIGHT, _Totals()
        trainer.current_gradient_accumulation_steps = len(batches)
        averaged = False

        def backward(loss: torch.Tensor, **_: object) -> None:
            nonlocal averaged
            self._averager.backward(loss, weight=weight)
            averaged = True

        for number, batch in enumerate(batches, 1):
            last = number == len(batches)
            trainer.accelerator.gradient_state._set_sync_gradients(last)
            overlap = last and self._overlap
            with patch.object(trainer.accelerator, "backward", backward) if overlap else nullcontext():
                self._accumulate(batch, items, totals)
            if not last:
                trainer.control = trainer.callback_handler.on_substep_end(
                    trainer.args, trainer.state, trainer.control
                )
        trainer.accelerator.gradient_state._set_sync_gradients(True)
        if not averaged:
            # Another member may have another scale, or no scaler. Scales are powers of two, so this is exact.
            scale = 1.0 if self._scaler is None else self._scaler.get_scale()
            self._multiply(1 / scale)
            self._averager.backward(None, weight=weight)
            self._multiply(scale)
        counts = totals.flos, int(totals.input_tokens), int(totals.trl_tokens)
        return Work(share.examples, weight, float(totals.loss), *counts, self._scaler is not None, stream_end)

    def clip(self) -> Any:
        """Returns the norm."""
        trainer = self._trainer
        norm = trainer._clip_grad_norm(self._model) if trainer.args.max_grad_norm > 0 else None
        return trainer._get_grad_norm(self._model, grad_norm=norm)

    def step(self, norm: Any, scaled_anywhere: bool) -> bool:
        """Step the optimiser. Returns False if an overflow skipped the step."""
        # A member without a scaler must skip the steps that the others' scalers skip.
        if scaled_anywhere and self._scaler is None and not torch.isfinite(norm):
            return False
        self._trainer.optimizer.step()
        return not self._trainer.accelerator.optimizer_step_was_skipped

    def _accumulate(self, batch: Any, items: Any, totals: _Totals) -> None:
        """The trainer's counts of tokens are put back, since they grow by the whole group's afterwards."""
        trainer, state = self._trainer, self._trainer.state
        input_tokens, trl_tokens = state.num_input_tokens_seen, getattr(trainer, "_total_train_tokens", None)
        try:
            totals.loss += trainer.training_step(self._model, batch, items)
            totals.flos += float(trainer.floating_point_ops(batch))
            trainer._track_num_input_tokens(batch)
        finally:
            totals.input_tokens += state.num_input_tokens_seen - input_tokens
            state.num_input_tokens_seen = input_tokens
            if trl_tokens is not None:
                totals.trl_tokens += trainer._total_train_tokens - trl_tokens
                trainer._total_train_tokens = trl_tokens

    def _multiply(self, factor: float) -> None:
        for parameter in self._model.parameters() if factor != 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
