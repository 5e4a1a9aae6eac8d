"""What members tell each other when one is new, and at the start of each epoch."""

import time
from typing import Any

from transformers.trainer_callback import ExportableState

from ringlet._api import Group
from ringlet._errors import MismatchError
from ringlet._group.collectives import dispatcher_of
from ringlet._log import log
from ringlet._training.trainer_messages import Introduction
from ringlet.transformers._gather import gather, name_of, own_id

#: The log, and by class the attributes of the callbacks that export them, such as early stopping's count.
History = tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]


class Meetings:
    """Owns what a member has seen of the run. For the training thread only."""

    def __init__(self, trainer: Any, size: int, must_resume: bool) -> None:
        self._trainer, self._size, self._must_resume = trainer, size, must_resume
        self.witnessed = 0
        #: The id of the member that was the primary at the last meeting.
        self.primary: str | None = None
        #: When the group began to train, by this machine's clock.
        self.start_time: float | None = None

    def hold(self, group: Group, order_digest: str) -> dict[str, int]:
        """Returns the examples that each member takes in a step."""
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        step, now = trainer.state.global_step, time.time()
        if (starting := self.start_time is None) and self._must_resume and not step:
            raise ValueError(
                "resume_from_checkpoint: no machine in the group has the checkpoint. "
                "To start afresh, leave it out."
            )
        mine = Introduction(
            self._size,
            order_digest,
            self.witnessed if self.witnessed <= step else -1,
            0.0 if self.start_time is None else now - self.start_time,
            None if scaler is None else scaler.get_scale(),
            dispatcher_of(group).node.settings.primary,
        )
        everyone = gather(group, "a meeting", mine, Introduction)
        eldest = max(everyone, key=lambda member: everyone[member].witnessed)
        if order_digest != everyone[eldest].order_digest:
            raise MismatchError(
                f"This machine's sampler puts this epoch's examples in another order than that of "
                f"{name_of(group, eldest)}. Make its order depend only on the seed and on set_epoch."
            )
        if starting:
            self.start_time = time.time() - everyone[eldest].seconds_trained
            if step and everyone[eldest].seconds_trained:
                log.warning("resuming at step %d with the running group of %s", step, name_of(group, eldest))
        if scaler is not None:
            # A newcomer's scaler starts high, and its overflows would cost everyone steps.
            scale = min(each.loss_scale for each in everyone.values() if each.loss_scale)
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
        if len({each.witnessed for each in everyone.values()}) > 1:
            told = gather(
                group, "the history", self._history() if eldest == own_id(group) else None, History | None
            )
            if (history := told.get(eldest)) and mine.witnessed < everyone[eldest].witnessed:
                self._adopt(history)
        self.witnessed = step
        self.primary = next((member for member, each in everyone.items() if each.primary), None)
        return {member: each.size for member, each in everyone.items()}

    def _exporters(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if isinstance(each, ExportableState)}

    def _history(self) -> History:
        attributes = {name: each.state().get("attributes", {}) for name, each in self._exporters().items()}
        return self._trainer.state.log_history, attributes

    def _adopt(self, history: History) -> None:
        self._trainer.state.log_history[:], attributes = history
        for name, callback in self._exporters().items():
            theirs = attributes.get(name, {})
            for attribute in theirs.keys() & callback.state().get("attributes", {}).keys():
                setattr(callback, attribute, theirs[attribute])
