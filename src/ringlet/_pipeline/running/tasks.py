"""What the members do together under a plan: a step, a validation, a sample, or gathering the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ringlet._errors import RingletError
from ringlet._group.mailbox import Mailbox
from ringlet._pipeline.planning import estimate
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import Job
from ringlet._pipeline.recovery.snapshots import Version
from ringlet._pipeline.running.attempts import Round, Unanimous
from ringlet._wire import Count, Packed
from ringlet.torch._stage.channel import Channel
from ringlet.torch._stage.encoding import EncodingChannel
from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.model import MicroBatch, Model, Pass, digest_of
from ringlet.torch._stage.schedule import Finish, Schedule
from ringlet.torch._stage.shard import Shard
from ringlet.torch._stage.sharing import Sharing


class Part(Packed, frozen=True):
    """One member's part in a step."""

    #: What must be equal on all.
    facts: dict[str, str]
    loss: float
    squared_norm: float
    seconds: float
    micro_batches: Count


class Tasks:
    """Each method is the body of a round, after its first collective."""

    def __init__(self, job: Job, model: Model, shard: Shard, mailbox: Mailbox, sharing: Sharing) -> None:
        self._job, self._model, self._shard, self._mailbox = job, model, shard, mailbox
        self._sharing = sharing

    def align(self, round: Round, plan: Plan) -> None:
        """Before any task but a step."""
        self._sharing.align(round, plan)

    def step(self, round: Round, plan: Plan, version: Version) -> tuple[float, float, int, dict[str, Part]]:
        """Make the weights of `version`. Returns the loss, the gradient's norm, the tokens and the parts."""
        job, model, shard, index = self._job, self._model, self._shard, version.step - 1
        batches, lr = prepare_all(model, job.batches(index), f"batches({index})"), learning_rate(job, index)
        count = sum(batch.count for batch in batches)
        losses: list[float] = []
        sharing, own = self._sharing, 0
        sharing.begin_step(round, plan)
        facts = {f"batches({index})": digest_of_all(batches), f"lr({index})": f"{lr:.6g}"}

        def finish(hidden: Tensor, batch: MicroBatch, how: Pass) -> None:
            nonlocal own
            own += batch.count
            for loss in model.losses(hidden, batch, how):
                (loss / count).backward()  # type: ignore[no-untyped-call]
                losses.append(float(loss.detach()))

        def work() -> Part:
            with model.running(training=True):
                seconds, taken = self._pass(round, plan, batches, (job.seed, index), finish, sharing.method)
            norm = shard.squared_norm() if plan.split == "pipeline" or sharing.stream else 0.0
            return Part(facts, sum(losses) / count, norm, seconds, taken)

        working = bool(plan.units_of(round.me))
        if working:
            shard.begin_step()
        try:
            parts = round.conclude(work, Part)
            round.require_equal({member: part.facts for member, part in parts.items()}, round.members[0])
            squared = sum(part.squared_norm for part in parts.values())
            if plan.split == "data" and not sharing.stream:
                if len(plan.working) > 1:
                    sharing.sum_gradients(round, plan)
                squared = round.share(plan.working[0].member, shard.squared_norm, float)
            loss, norm = sum(part.loss for part in parts.values()), math.sqrt(squared)
            if not math.isfinite(loss + norm):
                raise Unanimous(
                    RingletError(
                        f"Step {version.step} has a loss of {loss:.4g} and a gradient of norm {norm:.4g}, "
                        "so it was not applied. Lower the learning rate, or look at that step's examples."
                    )
                )
        except BaseException:
            shard.undo_step()
            raise
        if working:
            whole, clipped = 1.0, norm
            if sharing.stream:  # This member steps along the mean over its own labels, if it has any.
                whole, lr = count / max(own, 1), lr if own else 0.0
                clipped = whole * math.sqrt(parts[round.me].squared_norm)
            scale = min(job.max_grad_norm / (clipped + 1e-6), 1.0) if job.max_grad_norm else 1.0
            shard.update(version, lr, job.weight_decay, whole * scale)
        sharing.end_step(own)
        sharing.note_step(plan, max(part.seconds for part in parts.values()))
        return loss, norm, sum(batch.tokens for batch in batches), parts

    def evaluate(self, round: Round, plan: Plan) -> float:
        model = self._model
        losses: list[float] = []
        batches = prepare_all(model, self._job.validation, "validation")

        def finish(hidden: Tensor, batch: MicroBatch, how: Pass) -> None:
            losses.extend(map(float, model.losses(hidden, batch, how)))

        def work() -> float:
            with model.running(training=False):
                self._pass(round, plan, batches, (), finish)
            return sum(losses, 0.0)

        return sum(round.conclude(work, float).values()) / sum(batch.count for batch in batches)

    def generate(self, round: Round, plan: Plan, prompt: list[int], most: int, stop: list[int]) -> list[int]:
        model, tokens = self._model, list(prompt)
        assert isinstance(model, LanguageModel)

        def work() -> list[int]:
            chosen = []

            def finish(hidden: Tensor, batch: MicroBatch, how: Pass) -> None:
                chosen.append(int(model.logits(hidden[0, -1:], how).argmax()))

            with model.running(training=False):
                self._pass(round, plan, [model.prepare({"input_ids": [tokens]})], (), finish)
            return chosen

        while len(tokens) < min(len(prompt) + most, model.longest or math.inf):
            tokens += next(filter(None, round.conclude(work, list[int]).values()))
            if tokens[-1] in stop:
                break
        return tokens[len(prompt) :]

    def gather(
        self, round: Round, plan: Plan, taken: Mapping[str, int], write: Callable[[str, Tensor], None] | None
    ) -> None:
        """`taken` has the members that want the tensors, and how many of them each has already."""
        names = [(number, name) for number, unit in enumerate(self._model.units) for name in unit.changing]

        def work() -> None:
            with Channel(round, self._mailbox) as channel:
                for place, (unit, name) in enumerate(names):
                    holders = [stage.member for stage in plan.stages if unit in stage.units]
                    takers = [member for member, count in taken.items() if count <= place]
                    if round.me == holders[0]:
                        for member in takers:
                            if member != round.me:
                                channel.send(self._shard.state(unit)[name], member, name)
                        if write and round.me in takers:
                            write(name, self._shard.state(unit)[name].detach().to("cpu", copy=True))
                        channel.flush(8 if self._model.device.type == "cpu" else 0)
                    elif write and round.me in takers:
                        write(name, channel.receive(holders[0], name)[0])

        round.conclude(work, type(None))

    def _pass(
        self,
        round: Round,
        plan: Plan,
        batches: Sequence[MicroBatch],
        key: tuple[int, ...],
        finish: Finish,
        form: str | None = None,
    ) -> tuple[float, int]:
        """This member's part in running `batches`. Returns its seconds of work, and how many it ran."""
        stages, keyed = plan.working, [((*key, number), batch) for number, batch in enumerate(batches)]
        if (stage := plan.stage_of(round.me)) is None or not stage.units:
            return 0.0, 0
        place = stages.index(stage)
        if plan.split == "data":
            takers = estimate.deal([batch.tokens for batch in batches], [each.seconds for each in stages])
            keyed = [batch for batch, taker in zip(keyed, takers, strict=True) if taker == place]
            stages, place = (stage,), 0
        with Channel(round, self._mailbox) as channel:
            schedule = Schedule(
                self._model, EncodingChannel(channel, form) if form else channel, stages, place, keyed
            )
            schedule.run(finish)
        return schedule.seconds, len(keyed)


def prepare_all(model: Model, batches: Any, what: str) -> list[MicroBatch]:
    if isinstance(batches, Mapping | Tensor) or not hasattr(batches, "__iter__"):
        raise TypeError(f"{what} must be a list of micro-batches, not a {type(batches).__name__}.")
    prepared = [model.prepare(batch) for batch in batches]
    if not any(batch.count for batch in prepared):
        raise ValueError(f"{what} has no label, so it has no loss.")
    return prepared


def digest_of_all(batches: Sequence[MicroBatch]) -> str:
    return digest_of(tensor for batch in batches for tensor in batch.tensors)[:12]


def learning_rate(job: Job, index: int) -> float:
    if not 0 <= (lr := float(job.lr(index))) < math.inf:
        raise ValueError(f"lr must be a finite number, 0 or more, and is {lr} at step {index}.")
    return lr
