"""The public class."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from ringlet._api import Group
from ringlet._group.collectives import dispatcher_of
from ringlet._log import log
from ringlet._models.config import configure
from ringlet._pipeline.brake import Brake
from ringlet._pipeline.host import Host
from ringlet._pipeline.planning.estimate import Cost, Machine, Tokens, Work
from ringlet._pipeline.planning.plan import Plan
from ringlet._pipeline.progress import Report
from ringlet._pipeline.recovery.snapshots import Snapshots
from ringlet._pipeline.run import Run
from ringlet._recipe import Recipe, Resources, Role
from ringlet._settings import whole
from ringlet.torch._stage import devices, profile
from ringlet.torch._stage.feed import Feed, digest_of_all
from ringlet.torch._stage.hf import costs
from ringlet.torch._stage.hf.adapters import TARGETS, read_adapter
from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.hf.objectives import Preference, next_token
from ringlet.torch._stage.hf.quantizer import quantized
from ringlet.torch._stage.hf.self_check import verified_layout
from ringlet.torch._stage.model import Model, Objective
from ringlet.torch._stage.optimizer import AdamW
from ringlet.torch._stage.sequence import Loss, ModuleSequence, mean_loss
from ringlet.torch._stage.shard import TorchShard, reading_state
from ringlet.torch._stage.sharing import Sharing
from ringlet.torch._stage.stage import TorchStage
from ringlet.torch._stage.units import MicroBatch, Write
from ringlet.torch._stage.weights import StoredWeights, Weights, of_language_model, of_modules


class Listener(NamedTuple):
    """Whom a pipeline tells of each plan, of what `compression="auto"` chooses, and of what else it does."""

    plan: Callable[[Plan], object]
    compression: Callable[[str], object] | None = None
    say: Callable[[str], object] = log.info


class RecipePipeline:
    """A `Pipeline` whose settings are a `Recipe` already, as those of `ringlet finetune` are."""

    def __init__(
        self,
        group: Group,
        model: Any,
        feed: Feed,
        recipe: Recipe,
        resources: Resources,
        listener: Listener,
        modules: tuple[Loss | None, str | os.PathLike[str] | None] = (None, None),
        brake: Brake | None = None,
    ) -> None:
        """`modules` has the loss and the weights of a sequence of modules."""
        self._feed, place, engine = feed, devices.choose(resources.device), dispatcher_of(group).engine
        with devices.using(place):
            self._model, objective = _model_of(model, *modules, recipe, place)
        model, first, held_out = self._model, feed.step(self._model, 0), feed.held_out(self._model)
        data = {"batches": digest_of_all(first), "validation": digest_of_all(held_out)}
        identity = recipe.facts() | model.identity | data | {"lr": f"{feed.rate(0):.6g}"}
        # A program's data is known only by its first step. The command has a digest of all of it.
        fixed = [*recipe.facts([Role.IDENTITY]), *(() if recipe.examples else ["batches"])]
        former = model.weights.former if model.weights else {}
        snapshots = Snapshots(resources.checkpoint, model.identity, former, identity, fixed)
        host = Host(group, snapshots, brake)

        limit = resources.memory or devices.usable(place)
        with model.running(training=True):
            measured, tokens = self._measure(objective, first, limit - devices.used(place))
        speed = profile.streaming_speed(model, limit)
        devices.release(place)
        paths = model.paths if isinstance(model, LanguageModel) else ""
        name = engine.node.member(engine.node.id).name
        model.limit, folder = resources.memory, Path(resources.checkpoint or tempfile.gettempdir()).resolve()
        figures = devices.used(place), limit, tuple(measured), None, paths, speed
        own = Machine(engine.node.id, name, str(place), *figures, devices.in_memory(folder))

        shard = TorchShard(model, AdamW(recipe.weight_decay))
        bits = 8 * (model.activations or getattr(torch, recipe.dtype)).itemsize
        sizes = [shard.size(unit) for unit in model.units]
        packable = isinstance(model, LanguageModel) and model.adapted and not model.in_4_bits
        work = Work(sizes, model.tied, len(first), recipe.split, recipe.compression, bits, tokens, packable)
        sharing = Sharing(group, model, shard, work, [cost.output for cost in measured])
        sharing.chooser.on_choice = listener.compression
        self._stage = TorchStage(
            recipe, feed, held_out, model, objective, shard, sharing, engine.mailbox, listener.say
        )
        self._run = Run(host, self._stage, own, work, identity, resources.checkpoint_every, listener.plan)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        with contextlib.closing(self):
            if isinstance(error, KeyboardInterrupt):
                self._run.leave()

    @property
    def plan(self) -> Plan:
        """The latest: its `split`, its `reason`, and its `stages`. Print it."""
        return self._run.plan

    @property
    def step(self) -> int:
        """The steps that the run has made, with those before a resume or before this machine joined."""
        return len(self._run.progress.losses)

    @property
    def losses(self) -> dict[int, float]:
        """By step, from 1."""
        return dict(enumerate(self._run.progress.losses, 1))

    @property
    def trained(self) -> dict[str, Tensor]:
        """What `gather` gives, in its order, as tensors on the meta device."""
        return self._model.trained

    @property
    def untrained(self) -> list[str]:
        """The tensors of a language model's files that training leaves as they are."""
        return list(self._model.untrained) if isinstance(self._model, LanguageModel) else []

    @property
    def adapter_config(self) -> dict[str, Any] | None:
        """With LoRA: what peft's adapter_config.json should hold."""
        return adapters.config if (adapters := getattr(self._model, "adapters", None)) else None

    def train(self, count: int) -> Iterator[Report]:
        """Yield a report of each step until the run has made `count`, and then save.

        Steps that are replayed after a loss are not reported again. A machine that has missed steps gets
        the report of the latest.
        """
        self._stage.goal = whole("count", count, least=0)
        if self._stage.recipe.schedule != "constant" and count > (steps := self._stage.recipe.steps):
            raise ValueError(f"The rate falls to 0 after steps={steps}. Give the Pipeline steps={count}.")
        return self._run.train(self._stage.goal)

    def evaluate(self) -> float | None:
        """The mean loss over `validation`."""
        if not len(self._feed.validation):
            raise ValueError("evaluate needs micro-batches: give the Pipeline validation=.")
        return self._run.evaluate()

    def generate(self, prompt: Sequence[int], count: int, *, stop: Iterable[int] = ()) -> list[int] | None:
        """The likeliest next token, `count` times or until it is one of `stop`. For short samples."""
        if not isinstance(self._model, LanguageModel):
            raise TypeError("generate needs a language model.")
        ids = self._model.prompt(prompt).inputs[0].tolist()
        count, stop = whole("count", count, least=0), sorted(whole("stop", token, least=0) for token in stop)
        return self._run.generate(ids, count, stop)

    def gather(self, write: Write | None) -> bool:
        """Call `write(name, tensor)` for each of `trained`, one at a time. None only serves the others.

        False if the group went on before this machine had them all.
        """
        return self._run.gather(self._model.writing(write) if write else None)

    def close(self) -> None:
        """Save this machine's units to its checkpoint folder, and free them. The group stays open."""
        self._run.close()

    def _measure(
        self, objective: Objective, first: list[MicroBatch], room: int
    ) -> tuple[list[Cost], Tokens | None]:
        model: Any = self._model
        largest = first if self._feed.example is None else [model.prepare(self._feed.example)]
        if isinstance(model, LanguageModel):
            return costs.measure(model, first, largest, room)
        return model.measure(max(largest, key=lambda batch: batch.inputs.numel()), room, objective), None


def _model_of(
    given: Any, loss: Any, weights: Any, recipe: Recipe, device: torch.device
) -> tuple[Model, Objective]:
    if isinstance(given, Weights):
        if loss is not None or weights is not None:
            raise TypeError("loss and weights are for a sequence of modules. A language model has its own.")
        config, layout = configure(given.config), verified_layout(given.config)
        objective = Preference(recipe.beta) if recipe.objective == "dpo" else next_token
        return LanguageModel(config, layout, given, recipe, device), objective
    if not isinstance(given, Sequence | nn.Sequential | nn.ModuleList):
        raise TypeError(
            "model must be a language model's folder or name, so that each machine loads only its own "
            f"layers, or a sequence of modules. It is a {type(given).__name__}."
        )
    if not callable(loss):
        raise TypeError("A sequence of modules needs loss=, a function of the output and the targets.")
    if recipe.lora_rank is not None:
        raise TypeError("lora_rank is for a language model. Freeze modules with requires_grad_(False).")
    stored = None if weights is None else of_modules(weights)
    return ModuleSequence(given, stored, getattr(torch, recipe.dtype), device), partial(mean_loss, loss)


def run_of(pipeline: RecipePipeline) -> Run:
    return pipeline._run


def gather_saved(pipeline: RecipePipeline, files: dict[int, Path], write: Write) -> bool:
    """As `gather`, from the units' `files`. It needs no group, and the pipeline may be closed."""
    write = pipeline._model.writing(write)
    for unit, file in files.items():
        with reading_state(file) as read:
            for name in pipeline._model.units[unit].changing:
                write(name, read(name))
    return True


class Pipeline(RecipePipeline):
    """Trains a model with AdamW on the members of a group, none of which need hold all of it.

    Every machine runs the same program, and makes the same calls in the same order, from one thread. The
    losses do not depend on the split, nor on who is lost or joins. A newcomer runs the program from the top:
    a call that the group has already made returns None at once. A pipeline replaces `group.steps`.

    Ctrl-C finishes the step and hands it over, before `KeyboardInterrupt` leaves the `with` block. For that
    the steps run on a thread of their own, which also calls `batches`, `loss`, `lr` and `on_plan`.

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
        adapter: The folder of a peft adapter to start from. It decides the rank, alpha and targets.
        objective: With "dpo", a micro-batch has chosen rows and then as many rejected ones.
        lr: A number, or a function of the step's index.
        schedule: How the rate falls, to 0 after `steps`. It first rises for `warmup` steps, or that share.
        max_grad_norm: None turns clipping off.
        seed: Seeds the adapters and dropout.
        dtype: Of a language model's frozen weights, by default as stored. With float32 the arithmetic is
            exact, and with bfloat16 or float16 each machine takes its fastest.
        quantize: "nf4" holds a language model's frozen layers in 4 bits, which is lossy. It needs LoRA.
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
        lora_alpha: float | None = None,
        lora_dropout: float = 0.0,
        lora_targets: str | Sequence[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        objective: Literal["sft", "dpo"] = "sft",
        beta: float = 0.1,
        lr: float | Callable[[int], float] = 1e-4,
        schedule: Literal["constant", "linear", "cosine"] = "constant",
        warmup: float = 0.0,
        steps: int | None = None,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        seed: int = 0,
        dtype: torch.dtype | None = None,
        quantize: Literal["nf4"] | None = None,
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
        if isinstance(model, str | os.PathLike):
            model = of_language_model(model, verified_layout)
        targets = lora_targets if isinstance(lora_targets, str | None) else ",".join(lora_targets)
        lora = {"lora_rank": lora_rank, "lora_alpha": lora_alpha, "lora_targets": targets}
        given = {name: value for name, value in lora.items() if value}
        start, lora = (b"", lora) if adapter is None else read_adapter(adapter, given)
        # Release 0.1.0 put adapters on routers, and did not say so in a checkpoint.
        records = [*map(Path.read_bytes, Path(checkpoint).glob("step-*/run.json"))] if checkpoint else []
        recipe = Recipe.of(
            **lora,
            lora_routers=bool(records) and not any(TARGETS.encode() in record for record in records),
            lora_dropout=lora_dropout,
            objective=objective,
            beta=beta,
            schedule=schedule,
            warmup=warmup,
            steps=1 if steps is None else steps,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            seed=seed,
            dtype=str(dtype or getattr(model, "dtype", torch.float32)).removeprefix("torch."),
            quantize=quantize,
            split=split,
            compression=compression,
        )
        recipe.check()
        if steps is None and (schedule != "constant" or 0 < warmup < 1):
            raise TypeError("A schedule, or a warmup that is a share, needs steps=, the length of the run.")
        every = None if checkpoint_every is None else whole("checkpoint_every", checkpoint_every, least=1)
        memory = None if memory is None else whole("memory, in bytes,", memory, least=1)
        if quantize:
            if not (recipe.lora_rank and isinstance(model, StoredWeights)):
                raise ValueError(
                    "quantize is for the frozen layers of a language model, so it needs lora_rank."
                )
            model = quantized(model, model.digest, log.info)
        if isinstance(model, Weights):
            model.adapter = start
        feed = Feed(batches, validation, lr, example)
        resources = Resources(None if device is None else str(device), memory, checkpoint, every)
        listener = Listener(on_plan or (lambda _: None))
        super().__init__(group, model, feed, recipe, resources, listener, (loss, weights))
