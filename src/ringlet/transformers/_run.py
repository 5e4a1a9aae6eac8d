"""One call of `train`: Trainer's steps and events, inside the elastic loop."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from ringlet._api import Group, loop_on_store
from ringlet._collectives.compression import Compression
from ringlet._group.collectives import dispatcher_of
from ringlet._log import log
from ringlet._state.state import State
from ringlet._training.averaging.ladder import AUTO
from ringlet._training.loop import loop as loops
from ringlet._training.trainer_messages import Work
from ringlet.torch import Averager
from ringlet.torch._auto import Auto
from ringlet.transformers._best_model import load_best
from ringlet.transformers._checkpoints import Checkpoints
from ringlet.transformers._data import data_of
from ringlet.transformers._events import Events
from ringlet.transformers._facts import TrainerFacts
from ringlet.transformers._folder import Folder
from ringlet.transformers._gather import gather, name_of, own_id
from ringlet.transformers._gradients import Gradients
from ringlet.transformers._meeting import Meetings
from ringlet.transformers._progress import ENDLESS, DataProgress
from ringlet.transformers._schedule import RateSchedule
from ringlet.transformers._state import Counters, loop_state

COMPARE_EVERY = 100


class Run:
    """Takes the place of `Trainer._inner_training_loop`. Call `train`, then `finalize`, on one thread."""

    # Once there is a group.
    _group: Group
    _events: Events
    _checkpoints: Checkpoints
    _gradients: Gradients

    def __init__(
        self,
        trainer: Any,
        checkpoint: str | None,
        must_resume: bool,
        ignore_keys: list[str] | None,
        compression: Compression | str | None,
    ) -> None:
        """Does all that needs no group, so that a mistake is reported before any wait for other machines."""
        self._trainer = trainer
        vars(trainer).pop("is_world_process_zero", None)
        self._ignore_keys, self._compression, args = ignore_keys, compression, trainer.args
        trainer.accelerator.free_memory()
        self._data = data = data_of(trainer)
        data.open(0)
        size = data.batch_size * args.gradient_accumulation_steps
        self._progress = DataProgress(data.length, args.max_steps, args.num_train_epochs)

        # The state needs a scheduler before the group's batch is known, so it starts with a lone run's.
        epochs, epoch_steps, *_, steps = trainer.set_initial_training_values(args, data.loader)
        trainer._init_training_state(steps, epoch_steps, epochs, None, None)
        self._schedule = RateSchedule(trainer, steps)
        trainer._prepare_for_training(steps, data.loader, None)

        self._counters = Counters(trainer, self._progress, TrainerFacts(trainer, data, compression))
        self._parts = loop_state(trainer, self._counters)
        self._state = State(self._parts)
        self._folder = Folder(checkpoint, trainer, self._counters) if checkpoint else None
        if self._folder:
            self._folder.check_base(self._state)
        self._meetings = Meetings(trainer, size, must_resume)
        self._begun = self._over = self._in_step = self._warned = False
        self._auto: Auto | None = None
        self._epoch = -1  # The last for which `on_epoch_begin` was called.

    def train(self, group: Group) -> None:
        self._group, self._events = group, Events(self._trainer, group)
        if self._compression == AUTO:
            auto = Auto(self._trainer.model, group, self._parts["optimizer"], for_trainer=True)
            self._parts["auto"] = self._auto = auto
            self._state = State(self._parts)
        self._checkpoints = Checkpoints(self._trainer, group, self._state, self._counters, self._folder)
        loop = loop_on_store(
            group, self._state, self._checkpoints, loops.LoopSchedule(ENDLESS, None, COMPARE_EVERY)
        )
        try:
            with (
                self._checkpoints.in_charge(dispatcher_of(group).node.id),
                self._synchronizing("_save_checkpoint"),
                self._synchronizing("_evaluate"),
            ):
                step = loop.enter()
                while step is not None:
                    self._over = False
                    with step:
                        self._step()
                    step = loop.finish(step, last=self._over and not self._in_step)
        finally:
            loop.close()
        if self._meetings.primary not in self._progress.sizes:  # Else nobody might save the result.
            vars(self._trainer).pop("is_world_process_zero", None)

    def finalize(self) -> Any:
        trainer, state = self._trainer, self._trainer.state
        steps = max(state.global_step - trainer._initial_global_step, 1)
        # Trainer scales the examples of a whole run down to the steps that this call has made.
        examples = self._counters.examples * state.max_steps / steps
        with patch.object(trainer, "_load_best_model", lambda: None):  # The last step has done so.
            return trainer._finalize_training(None, examples, self._meetings.start_time)

    def _synchronizing(self, method: str) -> AbstractContextManager[object]:
        """All members call this method of Trainer at the same step, and must have the same weights in it."""
        if (auto := self._auto) is None:
            return nullcontext()
        original = getattr(self._trainer, method)

        def synchronized(*arguments: Any, **keywords: Any) -> Any:
            auto.synchronize()
            return original(*arguments, **keywords)

        return patch.object(self._trainer, method, synchronized)

    def _step(self) -> None:
        trainer, progress = self._trainer, self._progress
        if self._in_step:  # This member was evicted, and what it asked for in that step is out of date.
            self._events.clear_requests()
        self._in_step = True
        if progress.epoch_over:
            progress.start_epoch(progress.epoch + 1)
            progress.sizes = {}  # So that the members meet, and compare the new order.
        self._data.open(progress.epoch)
        if any(member.id not in progress.sizes for member in self._group.members):
            self._meet()
        if not self._begun:
            self._begin()
        self._over = over = not progress.steps_left(trainer.state.global_step) or self._train_step()
        if over and self._auto:
            self._auto.synchronize()
        if over and trainer.args.load_best_model_at_end and self._counters.best:
            self._checkpoints.finish()
            load_best(trainer, self._group, *self._counters.best)
        self._forget_absent()
        self._in_step = False

    def _meet(self) -> None:
        trainer, progress = self._trainer, self._progress
        if not self._begun and self._folder and self._folder.loaded:
            self._meetings.witnessed = self._folder.step
        progress.sizes = self._meetings.hold(self._group, self._data.order_digest)
        self._defer_to_primary()
        progress.planned_batch = progress.planned_batch or sum(progress.sizes.values())
        self._schedule.fit(progress.planned_steps())
        self._parts["scheduler"] = trainer.lr_scheduler
        trainer.state.compute_steps(trainer.args, progress.planned_steps())
        trainer.state.num_train_epochs = progress.planned_epochs()
        self._count_steps()

    def _defer_to_primary(self) -> None:
        """Trainer's loggers and its pushes to the Hub are for process zero. Checkpoints are not affected."""
        trainer, primary = self._trainer, self._meetings.primary
        if primary and primary != own_id(self._group) and trainer.state.is_world_process_zero:
            log.warning("%s is the primary, so the run is reported there", name_of(self._group, primary))
            trainer.state.is_world_process_zero = False
            trainer.is_world_process_zero = lambda: False

    def _begin(self) -> None:
        trainer = self._trainer
        compression: Any = self._auto or self._compression
        self._gradients = Gradients(trainer, Averager(trainer.model, self._group, compression=compression))
        if self._folder and self._folder.loaded:
            trainer._load_rng_state(str(self._folder.path))
        if (step := trainer.state.global_step) and not self._progress.steps_left(step):
            log.warning(
                "no step is left after step %d. To start afresh, leave out resume_from_checkpoint", step
            )
        self._checkpoints.warn_of_later()
        self._begun = True
        self._events.call("on_train_begin")
        if trainer.args.eval_on_start and trainer.state.global_step == trainer._initial_global_step:
            trainer._evaluate(None, self._ignore_keys, skip_scheduler=True)

    def _train_step(self) -> bool:
        """Returns whether training is over."""
        trainer, state, progress, events = self._trainer, self._trainer.state, self._progress, self._events
        if self._epoch != progress.epoch:
            self._epoch = progress.epoch
            events.call("on_epoch_begin")
        events.call("on_step_begin")
        if not (works := self._average()):
            if not state.global_step:
                raise ValueError("train_dataset does not have enough examples for one batch.")
            log.warning("training stops at step %d, as train_dataset yields no more", state.global_step)
            return True
        norm = self._gradients.clip()
        events.call("on_pre_optimizer_step")
        with self._checkpoints.updating():
            stepped = self._gradients.step(norm, any(work.has_scaler for work in works.values()))
            events.call("on_optimizer_step")
            rate, before = trainer._get_learning_rate(), progress.schedule_step(state.global_step)
            self._count(works)
            # In streamed rounds an overflow skips one member's update, and the schedule is everyone's.
            if stepped or (self._auto and self._auto.streaming):
                self._schedule.advance(progress.schedule_step(state.global_step) - before)
        trainer.model_wrapped.zero_grad()

        def report(event: str) -> None:
            events.call(event)
            if events.agreed.should_epoch_stop:
                progress.end_epoch()
            model, start_time = trainer.model_wrapped, self._meetings.start_time
            arguments = trainer._tr_loss, norm, model, None, progress.epoch, self._ignore_keys, start_time
            trainer._maybe_log_save_evaluate(*arguments, learning_rate=rate)

        def over() -> bool:
            return events.agreed.should_training_stop or not progress.steps_left(state.global_step)

        with events.shared():
            report("on_step_end")
            if progress.epoch_over or events.agreed.should_epoch_stop or over():
                report("on_epoch_end")
        self._meetings.witnessed = state.global_step
        return over()

    def _average(self) -> dict[str, Work]:
        """Average a step's gradients. Returns the work of those whose gradients are wholly in the mean."""
        group, data, progress = self._group, self._data, self._progress
        while True:
            mine, horizon = progress.deal(
                data.sampler, [member.id for member in group.members], own_id(group)
            )
            if self._auto and self._auto.streaming:
                self._auto.open()
            work = self._gradients.average(data.read(mine, progress.oldest, horizon), data.end)
            works = gather(group, "the gradients", work, Work)
            if any(work.examples for work in works.values()):
                return works
            # Either the stream is empty, or all who had a batch in an epoch's last step were lost.
            if any(
                work.stream_end is not None and work.stream_end <= progress.oldest for work in works.values()
            ):
                return {}

    def _count(self, works: dict[str, Work]) -> None:
        trainer, state, progress = self._trainer, self._trainer.state, self._progress
        self._warn_of_nan(works)
        progress.advance(self._data.sampler, list(works))
        for work in works.values():
            if work.stream_end is not None:
                progress.limit_epoch(work.stream_end)
            self._counters.examples += work.examples
            state.total_flos += work.flos
            state.num_input_tokens_seen += work.input_tokens
            if work.trl_tokens:
                trainer._total_train_tokens += work.trl_tokens
        total = sum(work.weight for work in works.values())
        self._counters.add_loss(sum(work.weight / total * work.loss for work in works.values()))
        self._events.examples += works[own_id(self._group)].examples
        state.global_step += 1
        state.epoch = progress.epochs_done()
        self._forget_absent()
        self._count_steps()

    def _count_steps(self) -> None:
        state = self._trainer.state
        state.max_steps = state.global_step + self._progress.steps_left(state.global_step)
        for callback in self._trainer.callback_handler.callbacks:
            if getattr(callback, "training_bar", None) is not None:
                callback.training_bar.total = state.max_steps

    def _forget_absent(self) -> None:
        """A member that returns is then met as a newcomer, and told what it has missed."""
        sizes = self._progress.sizes
        self._progress.sizes = {member.id: sizes[member.id] for member in self._group.members}

    def _warn_of_nan(self, works: dict[str, Work]) -> None:
        """Trainer leaves such losses out of its log, which would hide them."""
        flawed = [
            member for member, work in works.items() if not (work.has_scaler or math.isfinite(work.loss))
        ]
        if flawed and not self._warned:
            self._warned, names = True, ", ".join(name_of(self._group, member) for member in flawed)
            log.warning("the loss of step %d is not finite on %s", self._trainer.state.global_step + 1, names)
