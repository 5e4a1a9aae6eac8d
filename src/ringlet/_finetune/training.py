"""The program that every machine runs. Its calls to the pipeline depend on the job and the step alone."""

import contextlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import tokenizers

from ringlet._api import Group
from ringlet._errors import RingletError
from ringlet._finetune.batches import Batches
from ringlet._finetune.exchange import Exchange
from ringlet._finetune.job import Job
from ringlet._finetune.output import Output
from ringlet._finetune.reporter import Reporter
from ringlet._finetune.result import write_result
from ringlet._finetune.spares import Spares
from ringlet._finetune.weights import JobWeights
from ringlet._models import files
from ringlet._network.security.home import home
from ringlet._recipe import Resources
from ringlet.torch._pipeline import Listener, RecipePipeline
from ringlet.torch._stage.feed import Feed

VALIDATIONS = 10
LEAST_STEPS_BETWEEN = 20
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
    reporter: Reporter

    def run(self, resources: Resources) -> None:
        recipe = self.job.description.recipe
        self._batches, self._validation_losses = Batches(self.job), dict[int, float]()
        newcomer = not self.group.admitted
        self.reporter.say("Measuring this machine for the plan...")
        feed = Feed(self._batches, self._batches.validation, recipe.lr, self._batches.largest)
        resources = replace(resources, checkpoint=self.output.checkpoints if self.output else None)
        listener = Listener(self.reporter.plan, self.reporter.compression, self.reporter.say)
        with RecipePipeline(self.group, self.weights, feed, recipe, resources, listener) as self._pipeline:
            self._finish(*self._train(newcomer))

    def _train(self, newcomer: bool) -> tuple[str | None, str | None]:
        """Returns the sample answers before and after, as far as this machine knows them."""
        pipeline, output, steps = self._pipeline, self.output, self.job.description.recipe.steps
        if pipeline.step > steps:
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

        every = max(LEAST_STEPS_BETWEEN, steps // VALIDATIONS)
        for report in pipeline.train(steps):
            self.reporter.step(report, steps)
            if report.step % every == 0 and report.step < steps:
                self._validate()
        self._validate()
        return before, self._answer()

    def _finish(self, before: str | None, after: str | None) -> None:
        description = self.job.description
        if after is not None:
            self.reporter.sample(self._decode(self._batches.sample()[0]), before, after)
        with contextlib.ExitStack() as stack:
            if self.output is None and self._must_keep_result():
                (parent := home() / "results").mkdir(parents=True, exist_ok=True)
                self.output = stack.enter_context(
                    contextlib.closing(Output(Path(tempfile.mkdtemp("", "run-", parent))))
                )
                self.output.claim(description)
                self.reporter.say(
                    "No machine of the group has an --output folder, so this one keeps the result."
                )
            if output := self.output:
                output.record.answer_before, output.record.answer_after = before, after
                self._update_record(output)
                self.reporter.say("Collecting the result...")
                write_result(output, self.job, self._pipeline, self.weights)
            else:
                self._pipeline.gather(None)
        self.reporter.done(
            description.recipe.steps,
            str(output.folder) if output else None,
            description.recipe.lora_rank is None,
        )

    def _must_keep_result(self) -> bool:
        members, me = {stage.member for stage in self._pipeline.plan.stages}, self.exchange.node.id
        offers = self.exchange.offers(members - {me})
        return not any(offer.notice.keeps_result for offer in offers.values()) and me == min([me, *offers])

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
