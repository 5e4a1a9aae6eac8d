"""The program that every machine runs. Its calls to the pipeline depend on the job and the step alone."""

import contextlib
import functools
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import tokenizers

from ringlet._api import Group
from ringlet._errors import RingletError
from ringlet._finetune.batches import Batches
from ringlet._finetune.exchange import Exchange
from ringlet._finetune.job import Job
from ringlet._finetune.output import BEST, Output
from ringlet._finetune.reporter import Reporter
from ringlet._finetune.result import Gather, Missed, write_result
from ringlet._finetune.spares import Spares
from ringlet._finetune.weights import JobWeights
from ringlet._models import files
from ringlet._network.security.home import home
from ringlet._pipeline.brake import Brake
from ringlet._pipeline.progress import Stopped, Wish
from ringlet._recipe import Resources
from ringlet.torch._pipeline import Listener, RecipePipeline, gather_saved, run_of
from ringlet.torch._stage.feed import Feed

VALIDATIONS = 10
LEAST_STEPS_BETWEEN = 3
# A small model's spare copies are made before the first step. A large one's go on in the background.
WAIT_FOR_SPARES = 15.0


@dataclass
class Training:
    """One machine's part in a job, on one thread."""

    job: Job
    group: Group
    exchange: Exchange
    weights: JobWeights
    output: Output | None
    checkpoints: Path
    reporter: Reporter
    brake: Brake

    def run(self, resources: Resources) -> None:
        recipe = self.job.description.recipe
        self._batches, self._validation_losses = Batches(self.job), dict[int, float]()
        newcomer = not self.group.admitted
        self.reporter.say("Measuring this machine for the plan...")
        feed = Feed(self._batches, self._batches.validation, recipe.lr, self._batches.largest)
        resources = replace(resources, checkpoint=self.checkpoints)
        listener = Listener(self.reporter.plan, self.reporter.compression, self.reporter.say)
        self._pipeline = RecipePipeline(
            self.group, self.weights, feed, recipe, resources, listener, brake=self.brake
        )
        try:
            with self._pipeline:
                self._finish(*self._train(newcomer))
        except KeyboardInterrupt as interrupt:
            if self.exchange.notice.starter:
                self._conclude_early(write=isinstance(interrupt, Stopped) and self.brake.wish is Wish.STOP)
            raise

    def _train(self, newcomer: bool) -> tuple[str | None, str | None]:
        """Returns the sample answers before and after, as far as this machine knows them."""
        pipeline, output, recipe = self._pipeline, self.output, self.job.description.recipe
        if pipeline.step > (steps := recipe.steps):
            raise RingletError(
                f"The run has made {pipeline.step} steps, and this one has only {steps}. Raise --steps."
            )
        self.reporter.say("Loading the weights, and trying the model on the held-out examples...")
        if pipeline.step:
            self.reporter.say(f"Going on after step {pipeline.step:,} of {steps:,}.")
            before = output.record.answer_before if output else None
        elif (before := self._answer()) is not None:
            self.reporter.sample(self._decode(self._batches.sample()[0]), before, None)
            if output:
                output.record.answer_before = before
        self._validate()
        Spares(self.weights, self.exchange, self.reporter).start(0 if newcomer else WAIT_FOR_SPARES)

        # Validation takes no more examples than the steps before it.
        least = max(LEAST_STEPS_BETWEEN, len(self._batches.validation) // recipe.batch_size)
        every = recipe.validate_every or max(least, steps // VALIDATIONS)
        for report in pipeline.train(steps):
            self.reporter.step(report, steps)
            if report.step % every == 0 and report.step < steps:
                self._validate()
                if output and report.step > output.record.steps:  # A later result is not replaced.
                    output.record.answer_after = None
                    with contextlib.suppress(Missed):
                        self._write(output, report.step, pipeline.gather)
                else:
                    pipeline.gather(None)
        self._validate()
        return before, self._answer()

    def _finish(self, before: str | None, after: str | None) -> None:
        recipe, node = self.job.description.recipe, self.exchange.node
        if after is not None:
            self.reporter.sample(self._decode(self._batches.sample()[0]), before, after)

        def write() -> str:
            output = self.output = self.output or self._spare_output(stack)
            output.record.answer_before, output.record.answer_after = before, after
            self.reporter.say("Collecting the result...")
            try:
                self._write(output, recipe.steps, self._pipeline.gather)
            except Missed:
                return ""
            return str(output.folder)

        with contextlib.ExitStack() as stack:
            wanted = self.output is not None or self.exchange.notice.starter
            places = run_of(self._pipeline).deliver(write, wanted=wanted)
        member = node.id if node.id in places else next(iter(places))
        machine = None if member == node.id else node.name(member)
        loss, step = self.output.best() if self.output else (0.0, 0)
        if step and loss < (last := self._validation_losses.get(recipe.steps, loss)):
            self.reporter.say(
                f"The last step is not the best: its validation loss is {last:.4f}, and step {step:,} had "
                f"{loss:.4f}. The result of that step is in {Path(places.get(node.id, ''), BEST)}"
            )
        self.reporter.done(recipe.steps, places[member], recipe.lora_rank is None, machine)

    def _conclude_early(self, *, write: bool) -> None:
        """The result so far comes from this machine's own checkpoint, so no other has to wait for it."""
        step, saved = run_of(self._pipeline).saved()
        if (output := self.output) and write and step > output.record.steps:
            output.record.answer_after = None
            self._write(output, step, functools.partial(gather_saved, self._pipeline, saved))
        written = output and step and output.record.steps == step
        self.reporter.stopped(step, str(output.folder) if output and written else None)

    def _write(self, output: Output, steps: int, gather: Gather) -> None:
        self._update_record(output)
        write_result(output, self.job, self._pipeline, self.weights, steps, gather)

    def _spare_output(self, stack: contextlib.ExitStack) -> Output:
        (parent := home() / "results").mkdir(parents=True, exist_ok=True)
        output = stack.enter_context(contextlib.closing(Output(Path(tempfile.mkdtemp("", "run-", parent)))))
        output.claim(self.job.description)
        if not self.exchange.notice.starter:
            self.reporter.say(
                "The machine that started the job is away, so this one keeps the result. "
                "The same commands on both take it there."
            )
        return output

    def _validate(self) -> None:
        if self._batches.validation and (loss := self._pipeline.evaluate()) is not None:
            self._validation_losses[self._pipeline.step] = loss
            self.reporter.validation(self._pipeline.step, loss)
        if self.output:
            self._update_record(self.output)

    def _update_record(self, output: Output) -> None:
        output.record.losses = dict(self._pipeline.losses)
        output.record.validation_losses |= self._validation_losses
        output.save_record()

    def _answer(self) -> str | None:
        tokens = self._pipeline.generate(*self._batches.sample(), stop=self.job.description.stop)
        return None if tokens is None else self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        try:
            text: str = tokenizers.Tokenizer.from_buffer(self.job.files[files.TOKENIZER]).decode(tokens)
        except ValueError as error:  # Such as a newer release's file, which is no reason to stop training.
            return f"(not shown, as this machine cannot read the tokenizer: {error})"
        return text
