"""The pipeline's `Stage`, for a model of torch."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ringlet._group.mailbox import Mailbox
from ringlet._pipeline.planning import estimate
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import Version
from ringlet._pipeline.running.attempts import Attempt, MemberLost
from ringlet._pipeline.stage import Part
from ringlet._recipe import Recipe
from ringlet.torch._stage import devices
from ringlet.torch._stage.channel import Channel
from ringlet.torch._stage.feed import Feed, digest_of_all
from ringlet.torch._stage.gradient_sum import GradientSum
from ringlet.torch._stage.hf import costs
from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.hf.objectives import Preference
from ringlet.torch._stage.model import Model, Objective
from ringlet.torch._stage.schedule import Schedule
from ringlet.torch._stage.shard import TorchShard
from ringlet.torch._stage.sharing import Sharing
from ringlet.torch._stage.units import MicroBatch, Pass, Write


@dataclass
class _Step:
    plan: Plan
    index: int
    batches: list[MicroBatch]
    lr: float
    working: bool
    #: The terms of the loss that this member has had.
    own: int = 0
    own_norm: float = 0.0
    #: The busiest member's.
    seconds: float = 0.0


@dataclass
class _Work:
    """One member's in a pass."""

    batches: list[MicroBatch] = field(default_factory=list)
    loss: float = 0.0
    seconds: float = 0.0


@dataclass
class TorchStage:
    """For the training thread only."""

    recipe: Recipe
    feed: Feed
    held_out: list[MicroBatch]
    model: Model
    objective: Objective
    shard: TorchShard
    sharing: Sharing
    mailbox: Mailbox
    say: Callable[[str], object]
    #: The step up to which the program has asked to train.
    goal: int = 0
    _recent: deque[float] = field(default_factory=lambda: deque([0.0], maxlen=2))

    def begin_step(self, attempt: Attempt, plan: Plan, index: int) -> None:
        working, lr = bool(plan.units_of(attempt.me)), self.feed.rate(index) * self.recipe.lr_share(index)
        self._step = _Step(plan, index, self.feed.step(self.model, index), lr, working)
        self.sharing.begin_step(attempt, plan)
        if working:
            self.shard.begin_step()

    def accumulate(self, attempt: Attempt, plan: Plan) -> Part:
        step, sharing = self._step, self.sharing
        total = sharing.gradient_sum(attempt, plan)
        try:
            work = self._pass(attempt, plan, step.batches, total)
        except (MemberLost, MemoryError):
            total.finish()
            raise
        total.finish()
        step.own = sum(batch.count for batch in work.batches)
        self._recent.append(work.seconds)
        squared = self.shard.squared_norm() if plan.split == "pipeline" or sharing.stream else 0.0
        facts = {f"batches({step.index})": digest_of_all(step.batches), f"lr({step.index})": f"{step.lr:.6g}"}
        tokens, own = (sum(batch.tokens for batch in each) for each in (step.batches, work.batches))
        return Part(facts, tokens, work.loss, squared, work.seconds, len(work.batches), own)

    def combine(self, attempt: Attempt, plan: Plan, parts: Mapping[str, Part]) -> float:
        self._step.own_norm = math.sqrt(parts[attempt.me].squared_norm)
        self._step.seconds = max(part.seconds for part in parts.values())
        if plan.split != "data" or self.sharing.stream:
            return math.sqrt(sum(part.squared_norm for part in parts.values()))
        self.sharing.average_statistics(attempt, plan)
        return math.sqrt(attempt.share(plan.working[0].member, self.shard.squared_norm, float))

    def undo_step(self) -> None:
        self.shard.undo_step()

    def update(self, version: Version, norm: float) -> None:
        step, most = self._step, self.recipe.max_grad_norm
        if step.working:
            whole, lr = 1.0, step.lr
            if self.sharing.stream:  # This member steps along the mean over its own labels, if it has any.
                whole = sum(batch.count for batch in step.batches) / max(step.own, 1)
                lr, norm = lr if step.own else 0.0, whole * step.own_norm
            self.shard.update(version, lr, whole * (min(most / (norm + 1e-6), 1.0) if most else 1.0))
        self.sharing.end_step(step.own)
        self.sharing.note_step(step.plan, step.seconds)

    def align(self, attempt: Attempt, plan: Plan) -> None:
        self.sharing.align(attempt, plan)

    def evaluate(self, attempt: Attempt, plan: Plan) -> float:
        return self._pass(attempt, plan, self.held_out).loss

    def generate(
        self, attempt: Attempt, plan: Plan, prompt: list[int], most: int, stop: list[int]
    ) -> list[int]:
        model, tokens, batch = self.model, list(prompt), None
        assert isinstance(model, LanguageModel)
        stages = plan.working[:1] if plan.split == "data" else plan.working
        if attempt.me not in (members := [stage.member for stage in stages]):
            return []

        def finish(hidden: Tensor, batch: MicroBatch, how: Pass) -> None:
            token = model.logits(hidden[0, -1:], how).argmax()
            tokens.append(int(token))
            for member in members[:-1]:
                channel.send(token, member, "token")

        with model.running(training=False), Channel(attempt, self.mailbox) as channel, devices.allocating():
            while len(tokens) < min(len(prompt) + most, model.longest or math.inf):
                batch = model.continuation(tokens, batch)
                Schedule(model, channel, stages, members.index(attempt.me), [((0,), batch)]).run(finish)
                if attempt.me != members[-1]:
                    tokens.append(int(channel.receive(members[-1], "token")[0]))
                if tokens[-1] in stop:
                    break
        return tokens[len(prompt) :]

    def gather(self, attempt: Attempt, plan: Plan, taken: Mapping[str, int], write: Write | None) -> None:
        names = [(number, name) for number, unit in enumerate(self.model.units) for name in unit.changing]
        with Channel(attempt, self.mailbox) as channel:
            for place, (unit, name) in enumerate(names):
                holder = next(stage.member for stage in plan.stages if unit in stage.units)
                takers = [member for member, count in taken.items() if count <= place]
                if attempt.me == holder:
                    for member in takers:
                        if member != attempt.me:
                            channel.send(self.shard.state[unit][name], member, name)
                    if write and attempt.me in takers:
                        write(name, self.shard.state[unit][name].detach().to("cpu", copy=True))
                    channel.flush(8 if self.model.device.type == "cpu" else 0)
                elif write and attempt.me in takers:
                    write(name, channel.receive(holder, name)[0])

    def _pass(
        self, attempt: Attempt, plan: Plan, batches: list[MicroBatch], total: GradientSum | None = None
    ) -> _Work:
        """This member's part in running `batches`, and given the `total` their backward pass."""
        model, stages, work, training = self.model, plan.working, _Work(), total is not None
        if (stage := plan.stage_of(attempt.me)) is None or not stage.units:
            return work
        pieces, place = dict(enumerate(model.pieces(batches))), stages.index(stage)
        if plan.split == "data":
            takers = estimate.deal([piece.tokens for piece in pieces.values()], [s.seconds for s in stages])
            pieces = {number: piece for number, piece in pieces.items() if takers[number] == place}
            stages, place = (stage,), 0
        work.batches = model.join(list(pieces.values()), plan.capacity)
        key = (self.recipe.seed, self._step.index) if training else ()
        keyed = [((*key, number), batch) for number, batch in zip(pieces, work.batches, strict=False)]
        count, losses = sum(batch.count for batch in batches), []

        def finish(hidden: Tensor, batch: MicroBatch, how: Pass) -> None:
            if total and batch is work.batches[-1]:
                total.watch()
            losses.append(self.objective(model, hidden, batch, how, 1 / count if training else None))

        channel = Channel(attempt, self.mailbox, self.sharing.method if training else None)
        with model.running(training=training), channel, devices.allocating():
            if isinstance(self.objective, Preference):  # Messages with the same label keep their order.
                self.objective.run_reference(model, Schedule(model, channel, stages, place, keyed).run)
            if training and isinstance(model, LanguageModel) and work.batches:
                saving = stage.recompute or stage.streamed or model.in_4_bits
                model.compiler.graphs = len(stages) == 1 and not saving
                # By the quicker of the last two steps, so nothing holds up the first.
                seconds_ahead = (self.goal - self._step.index) * min(self._recent)
                for news in costs.compiling(model, stage.units, work.batches[0], seconds_ahead):
                    self.say(news)
            (schedule := Schedule(model, channel, stages, place, keyed)).run(finish)
            work.seconds = schedule.stopwatch.seconds()
        work.loss = float(torch.stack(losses).cpu().double().sum()) / count if losses else 0.0
        return work
