"""How a pipeline's steps are shared under `compression=`: what travels, and in how many bits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ringlet._api import Group
from ringlet._collectives.all_reduce import NEGLIGIBLE_WEIGHT
from ringlet._collectives.compression import Compression
from ringlet._group.future import Future
from ringlet._pipeline.planning import estimate
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.running.attempts import Attempt
from ringlet._training.averaging.chooser import Chooser
from ringlet._training.averaging.ladder import ACTIVATIONS, AUTO, LADDER, WITHOUT_ROUNDS, Rung, Traffic
from ringlet._training.averaging.streamed_rounds import StreamedRounds
from ringlet._training.averaging.switch import Switch
from ringlet.torch._stage.gradient_sum import GradientSum, buckets, with_zeros
from ringlet.torch._stage.model import Model
from ringlet.torch._stage.shard import TorchShard
from ringlet.torch._stage.units import Unit, digest_of

# The share of a step in which activations can travel. The rest fills and drains the pipeline.
BESIDE_ACTIVATIONS = 0.25


class Sharing:
    """All members make the same calls, inside an attempt. A new `Plan` object means new members or weights.

    In streamed rounds the members' weights and moments differ, and so do their copies of one version. So
    under a new plan they are compared, and averaged if need be, whatever the `compression` is now.
    """

    def __init__(
        self, group: Group, model: Model, shard: TorchShard, work: estimate.Work, outputs: Sequence[int]
    ) -> None:
        """`outputs` has the bytes that each unit sends on, as in a `Cost`."""
        self._group, self._model, self._shard, self._work, self._outputs = group, model, shard, work, outputs
        self._auto, self.chooser = work.compression == AUTO, Chooser(group)
        #: Of what the present step sends.
        self.method = None if self._auto else work.compression
        self._switch = Switch(group)
        self._plan: Plan | None = None
        self._feedback: dict[int, Compression] = {}
        self._afresh = self._apart = False

    @property
    def stream(self) -> StreamedRounds | None:
        """Only in streamed rounds."""
        return self._switch.stream

    def begin_step(self, attempt: Attempt, plan: Plan) -> None:
        self._enter(attempt, plan)
        rung = self._decide(attempt, plan) if self._auto else WITHOUT_ROUNDS[0]
        if plan.split != "data":
            return
        if self.stream:
            self.stream.receive()  # Left by a step that failed.
        align, moments = partial(self.align, attempt, plan), partial(self._average_moments, attempt, plan)
        self._switch.take(rung, self._shard.weights(), align, moments)
        if self.stream and self._apart:
            self.stream.send()

    def note_step(self, plan: Plan, seconds: float) -> None:
        """`seconds` are the busiest member's."""
        backward = estimate.BESIDE_GRADIENTS * min(len(plan.working) / plan.micro_batches, 1)
        beside = backward if plan.split == "data" else BESIDE_ACTIVATIONS
        self.chooser.note_step(seconds, seconds * beside, seconds)

    def end_step(self, examples: float) -> None:
        """After the update."""
        if self.stream:
            self.stream.count(examples)
            self.stream.receive()
            self._apart = True

    def align(self, attempt: Attempt, plan: Plan) -> None:
        """Give every member the same weights."""
        self._enter(attempt, plan)
        if self.stream and self._apart:
            self.stream.finish()
            attempt.check_contributors()
            self.average_statistics(attempt, plan)
            self._apart = False

    def gradient_sum(self, attempt: Attempt, plan: Plan) -> GradientSum:
        """It has nothing to sum unless several members run the whole model, and not in streamed rounds."""

        def weights(units: Sequence[Unit]) -> list[Tensor]:
            slots = [slot for unit in units for slot in unit.slots.values() if slot.trained]
            return [slot.value if plan.units_of(attempt.me) else slot.meta for slot in reversed(slots)]

        def start(number: int, bucket: list[Tensor]) -> Future[Any]:
            feedback = self._feedback.setdefault(number, Compression(self.method)) if self.method else None
            return self._group.all_reduce_async(bucket, compression=feedback)

        shared = plan.split == "data" and len(plan.working) > 1 and not self.stream
        units = self._model.units if shared else []
        return GradientSum(weights(units[1:-1]), weights(units[:1] + units[1:][-1:]), start)

    def average_statistics(self, attempt: Attempt, plan: Plan) -> None:
        if len(plan.working) > 1:
            self._average(attempt, plan, self._statistics(plan, attempt))

    def _enter(self, attempt: Attempt, plan: Plan) -> None:
        if plan is self._plan:
            return
        self._plan, self._feedback, self._apart = None, {}, False
        self._switch = Switch(self._group, moments_apart=True)
        if plan.split == "data":
            working = bool(plan.units_of(attempt.me))
            weights = list(self._shard.weights().values()) if working else self._trained_shapes()
            self._average_if_apart(attempt, plan, weights + self._statistics(plan, attempt))
        self._plan, self._afresh = plan, True

    def _decide(self, attempt: Attempt, plan: Plan) -> Rung:
        if self._afresh:
            self.chooser.forget_steps()
            self.note_step(plan, plan.computing_seconds)
        self.chooser.ask()
        self.chooser.notes()
        attempt.check_contributors()
        rung = self.chooser.decide(*self._choices(attempt, plan), afresh=self._afresh)
        attempt.check_contributors()
        self._afresh, self.method = False, rung.compression.method if rung.compression else None
        return rung

    def _average_moments(self, attempt: Attempt, plan: Plan) -> None:
        shapes = self._trained_shapes() * len(self._shard.optimizer.moments)
        moments = [tensor for moment in self._shard.moments() for tensor in moment]
        self._average_if_apart(attempt, plan, moments if plan.units_of(attempt.me) else shapes)

    def _choices(self, attempt: Attempt, plan: Plan) -> tuple[Sequence[Rung], Traffic]:
        members = len(attempt.members) if len(plan.working) > 1 else 1
        if plan.split == "data":
            sizes = tuple(tensor.numel() for tensor in self._trained_shapes())
            # One that stands by has no weights to take part with.
            return LADDER if len(plan.working) == members else WITHOUT_ROUNDS, Traffic(sizes, 32, members)
        sent = max((self._outputs[stage.stop - 1] for stage in plan.working[:-1]), default=0)
        sent += self._outputs[0] * (self._work.tied and len(plan.working) == 2)
        count = self._work.tokens.count if self._work.tokens else self._work.micro_batches
        values = count * sent * 8 // self._work.bits
        return ACTIVATIONS, Traffic((values,), self._work.bits, min(members, 2))

    def _trained_shapes(self) -> list[Tensor]:
        return [slot.meta for slot in self._model.slots.values() if slot.trained]

    def _statistics(self, plan: Plan, attempt: Attempt) -> list[Tensor]:
        shapes = [slot.meta for slot in self._model.slots.values() if slot.statistic]
        found = self._shard.statistics() if plan.units_of(attempt.me) else shapes
        return [tensor for tensor in found if tensor.is_floating_point()]

    def _average_if_apart(self, attempt: Attempt, plan: Plan, tensors: list[Tensor]) -> None:
        if len(plan.working) > 1:
            digests = attempt.gather(digest_of(tensors) if plan.units_of(attempt.me) else "", str)
            if len(set(digests.values()) - {""}) > 1:
                self._average(attempt, plan, tensors)

    def _average(self, attempt: Attempt, plan: Plan, tensors: list[Tensor]) -> None:
        weight = 1.0 if plan.units_of(attempt.me) else NEGLIGIBLE_WEIGHT
        for _, bucket in buckets(tensors):
            self._group.all_reduce(with_zeros(bucket), "mean", weight=weight)
            attempt.check_contributors()
