"""The public class."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ringlet._api import Group
from ringlet._group.collectives import dispatcher_of
from ringlet._pipeline.planning.estimate import Machine, Work
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import Position, Report
from ringlet._pipeline.recovery.courier import Exchange
from ringlet._pipeline.recovery.placement import Placement
from ringlet._pipeline.recovery.replication import Replication
from ringlet._pipeline.recovery.snapshots import Snapshots
from ringlet._pipeline.running.attempts import Rounds
from ringlet._pipeline.running.director import Receiver, Request, Task, Trainer
from ringlet._pipeline.running.tasks import Tasks, prepare_all
from ringlet._settings import whole
from ringlet.torch._stage import arguments, devices
from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.sequence import Loss
from ringlet.torch._stage.shard import Shard
from ringlet.torch._stage.sharing import Sharing
from ringlet.torch._stage.weights import Weights


class Pipeline:
    """Trains a model with AdamW on the members of a group, none of which need hold all of it.

    Every machine runs the same program, and makes the same calls in the same order, from one thread. The
    losses do not depend on the split, nor on who is lost or joins. A newcomer runs the program from the top:
    a call that the group has already made returns None at once. A pipeline replaces `group.steps`.

    Making one measures this machine and agrees on a plan, and loads no weights. It raises `RingletError` if
    the model cannot fit, and `ValueError` for an architecture that cannot be split.

    Args:
        model: A Hugging Face causal language model, by its folder or its name on the hub, or a sequence of
            modules that each take one tensor and return one.
        batches: Gives the micro-batches of the step with this index, from 0. It must give the same on every
            machine, and whenever it is asked again. A language model's are mappings with `input_ids`, and
            perhaps `labels` and `attention_mask`. Those of modules are pairs of inputs and targets.
        validation: The micro-batches for `evaluate`.
        example: The largest micro-batch that will occur, to plan memory by. By default that of step 0.
        loss: For modules: the mean loss of a micro-batch, from the last module's output and the targets.
        weights: For modules on the meta device: a safetensors file or folder with their state dict.
        lora_rank: For a language model: train adapters of this rank, and not all weights.
        lr: A number, or a function of the step's index.
        max_grad_norm: None turns clipping off.
        seed: Seeds the adapters and dropout.
        dtype: Of the arithmetic, and of a language model's frozen weights: float32 or bfloat16.
        split: "data" gives each machine the whole model and a share of the micro-batches, and "pipeline" a
            share of the layers. "auto" takes the first where the model fits and the links allow.
        compression: "bf16" or "int8" sends a step's activations and their gradients so, or in data
            parallelism the gradients. "auto" takes the mildest method that hides the transfer, which in data
            parallelism may be streamed rounds. The losses then depend on the split.
        device: This machine's. By default CUDA or MPS if there is one.
        memory: The bytes that this process may use, on the card if that is CUDA. By default what is free.
        checkpoint: A folder on this machine. It gets all of the trained state, and resumes under any split.
        checkpoint_every: Steps between copies. By default as few as the links and the disk allow.
        on_plan: Called with the first plan and with each new one, before its weights are loaded.
    """

    __module__ = "ringlet.torch"

    def __init__(
        self,
        group: Group,
        model: str | os.PathLike[str] | Weights | Sequence[nn.Module] | nn.Sequential | nn.ModuleList,
        batches: Callable[[int], Iterable[Any]],
        validation: Sequence[Any] = (),
        *,
        example: Any = None,
        loss: Loss | None = None,
        weights: str | os.PathLike[str] | None = None,
        lora_rank: int | None = None,
        lr: float | Callable[[int], float] = 1e-4,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        split: Literal["auto", "data", "pipeline"] = "auto",
        compression: Literal["auto", "bf16", "int8"] | None = None,
        device: torch.device | str | None = None,
        memory: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        on_plan: Callable[[Plan], object] | None = None,
    ) -> None:
        if not isinstance(group, Group):
            raise TypeError(f"group must be what ringlet.join returns, not a {type(group).__name__}.")
        self._job = job = arguments.job(
            batches, validation, lr, weight_decay, max_grad_norm, seed, split, compression
        )
        every = None if checkpoint_every is None else whole("checkpoint_every", checkpoint_every, least=1)
        memory = None if memory is None else whole("memory, in bytes,", memory, least=1)
        place, engine = devices.choose(device), dispatcher_of(group).engine
        with devices.private_random_state(place):
            self._model = arguments.model(model, loss, weights, lora_rank, job.seed, dtype, place)
        first = prepare_all(self._model, job.batches(0), "batches(0)")
        largest = (
            max(first, key=lambda b: b.inputs.numel()) if example is None else self._model.prepare(example)
        )
        identity = arguments.identity(job, self._model, first, dtype)
        self._snapshots = Snapshots(checkpoint, self._model.identity, self._model.former)

        limit = memory or devices.usable(place)
        with self._model.running(training=True):
            costs = tuple(self._model.measure(largest, limit - devices.used(place)))
        devices.release(place)
        name = engine.node.member(engine.node.id).name
        own = Machine(engine.node.id, name, str(place), devices.used(place), limit, costs)

        self._shard = shard = Shard(self._model)
        self._exchange = Exchange(engine, self._snapshots)
        self._replication = Replication(self._model, shard, self._snapshots, self._exchange, every)
        work = Work(self._model.units, self._model.tied, len(first), compression, 8 * dtype.itemsize)
        self._sharing = Sharing(group, self._model, shard, work, [cost.output for cost in costs])
        self._placement = Placement(
            own,
            work,
            split,
            identity,
            shard,
            self._snapshots,
            self._exchange,
            self._replication,
            on_plan or (lambda plan: None),
        )
        tasks = Tasks(job, self._model, shard, engine.mailbox, self._sharing)
        self._trainer = Trainer(self._placement, self._replication, tasks, engine.mailbox)
        self._rounds, self._monitor, self._member = Rounds(group), engine.monitor, engine.node.id
        self._position: Position = (0, 0)
        self._closed = False
        try:
            while self._placement.announced is None:
                self._round(None)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    @property
    def plan(self) -> Plan:
        """The latest: its `split`, its `reason`, and its `stages`. Print it."""
        assert self._placement.announced is not None
        return self._placement.announced

    @property
    def step(self) -> int:
        """The steps that the run has made, with those before a resume or before this machine joined."""
        return len(self._placement.progress.losses)

    @property
    def losses(self) -> dict[int, float]:
        """By step, from 1."""
        return dict(enumerate(self._placement.progress.losses, 1))

    @property
    def trained(self) -> dict[str, Tensor]:
        """What `gather` gives, in its order, as tensors on the meta device."""
        return {
            name: slot.meta.detach() for unit in self._model.units for name, slot in unit.changing.items()
        }

    @property
    def untrained(self) -> list[str]:
        """The tensors of a language model's files that training leaves as they are."""
        return list(self._model.untrained) if isinstance(self._model, LanguageModel) else []

    @property
    def adapter_config(self) -> dict[str, Any] | None:
        """With LoRA: what peft's adapter_config.json should hold."""
        return self._model.adapter_config if isinstance(self._model, LanguageModel) else None

    def train(self, count: int) -> Iterator[Report]:
        """Yield a report of each step until the run has made `count`, and then save.

        Steps that are replayed after a loss are not reported again. A machine that has missed steps gets
        the report of the latest.
        """
        return self._train(whole("count", count, least=0))

    def evaluate(self) -> float | None:
        """The mean loss over `validation`."""
        if not len(self._job.validation):
            raise ValueError("evaluate needs micro-batches: give the Pipeline validation=.")
        loss: float | None = self._call(Request(Task.EVALUATE, self._position))
        return loss

    def generate(self, prompt: Sequence[int], count: int, *, stop: Iterable[int] = ()) -> list[int] | None:
        """The likeliest next token, `count` times or until it is one of `stop`. For short samples."""
        if not isinstance(self._model, LanguageModel):
            raise TypeError("generate needs a language model.")
        ids = self._model.prepare({"input_ids": torch.as_tensor(prompt)[None]}).inputs[0].tolist()
        count, stop = whole("count", count, least=0), sorted(whole("stop", token, least=0) for token in stop)
        tokens: list[int] | None = self._call(Request(Task.GENERATE, self._position, ids, count, stop))
        return tokens

    def gather(self, write: Callable[[str, Tensor], object] | None) -> bool:
        """Call `write(name, tensor)` for each of `trained`, one at a time. None only serves the others.

        False if the group went on before this machine had them all.
        """
        return bool(self._call(Request(Task.GATHER, self._position), Receiver(write) if write else None))

    def close(self) -> None:
        """Save this machine's units to its checkpoint folder, and free them. The group stays open."""
        if not self._closed:
            self._closed = True
            self._monitor.stage(None, self.step)
            try:
                self._rounds.close()
                self._placement.close()
                self._replication.close(self._placement.progress.losses)
            finally:
                self._exchange.withdraw()
                self._snapshots.close()
                self._shard.keep((), self._placement.progress.version)

    def _train(self, count: int) -> Iterator[Report]:
        self._placement.goal = count
        while True:
            report = self._placement.progress.report
            if report and self._position[0] < report.step <= count:
                self._position = report.step, 0
                yield report
            elif self.step < count:
                self._round(Request(Task.TRAIN, self._position))
            else:
                break
        self._call(Request(Task.SAVE, self._position))

    def _call(self, request: Request, receiver: Receiver | None = None) -> Any:
        result = None
        while self._placement.progress.position <= request.position:
            result = self._round(request, receiver)
        self._position = request.position[0], request.position[1] + 1
        return result

    def _round(self, request: Request | None, receiver: Receiver | None = None) -> Any:
        result = self._rounds.run(lambda round: self._trainer.round(round, request, receiver))
        plan = self._placement.plan or self._placement.coming
        own = plan and plan.stage_of(self._member)
        self._monitor.stage(f"{own.holds} on {own.device}" if own else "", self.step)
        return result


def report_choices(pipeline: Pipeline, on_choice: Callable[[str], object]) -> None:
    """For `ringlet finetune`, which prints what "auto" chooses."""
    pipeline._sharing.chooser.on_choice = on_choice
