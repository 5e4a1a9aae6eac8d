"""Writes what other tools open: a peft adapter or a model folder, its tokenizer and a plot of the loss."""

import json
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import IO

import torch

from ringlet._finetune import output as names
from ringlet._finetune.job import Job
from ringlet._finetune.output import Output, Record
from ringlet._finetune.weights import JobWeights
from ringlet._models import files
from ringlet._safetensors import DTYPES, lay_out, write_header
from ringlet.torch._pipeline import RecipePipeline

Gather = Callable[..., bool]


class Missed(Exception):
    """The group went on before this machine had the result."""


def write_result(
    output: Output, job: Job, pipeline: RecipePipeline, weights: JobWeights, steps: int, gather: Gather
) -> None:
    """Makes one call to `gather`, for the tensors after `steps`. One tensor is in memory at a time."""
    description, adapter = job.description, pipeline.adapter_config
    dtype = "F32" if adapter else {name: code for code, name in DTYPES.items()}[description.recipe.dtype]
    kinds = {name: (dtype, tuple(tensor.shape)) for name, tensor in pipeline.trained.items()}
    copied = {} if adapter else {name: weights.tensors[name] for name in pipeline.untrained}
    kinds |= {name: (tensor.dtype, tensor.shape) for name, tensor in copied.items()}
    with output.writing(large := names.ADAPTER if adapter else names.MODEL) as file:
        writer = TensorWriter(file, kinds)
        if not gather(writer.write):
            raise Missed
        weights.fetch(list(copied))
        for name in copied:
            writer.write(name, weights.read(name))

    small = dict(job.files)
    if adapter:
        revision = description.hub.commit if description.hub else None
        base = {"base_model_name_or_path": description.model_name, "revision": revision}
        small[names.ADAPTER_CONFIG] = files.to_json(adapter | base)
        del small[files.CONFIG]
    else:
        settings = {key: value for key, value in weights.config.items() if key != "torch_dtype"}
        small[files.CONFIG] = files.to_json(settings | {"dtype": description.recipe.dtype})
    rows = ({"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in job.validation.all())
    small[names.VALIDATION] = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    for name, data in small.items():
        output.write(name, data)
    output.record.steps = steps
    output.save_record()
    with output.writing(names.PLOT) as file:
        _plot(output.record, file)
    if output.record.validation_losses.get(steps, math.nan) <= output.best()[0]:
        # The record says what best/ holds, so it goes last.
        for name in (large, *small, names.PLOT, names.RECORD):
            with output.writing(f"{names.BEST}/{name}") as file, (output.folder / name).open("rb") as source:
                shutil.copyfileobj(source, file)


class TensorWriter:
    """A safetensors file, written a tensor at a time."""

    def __init__(self, file: IO[bytes], kinds: Mapping[str, tuple[str, Sequence[int]]]) -> None:
        self._file, self._places = file, lay_out(kinds)
        self._start = file.write(write_header(self._places, {"format": "pt"}))

    def write(self, name: str, tensor: torch.Tensor, start: int = 0) -> None:
        """With `start`, it is a part of the tensor, which follows that many numbers."""
        place = self._places[name]
        flat = tensor.detach().to(getattr(torch, DTYPES[place.dtype])).contiguous().view(-1)
        self._file.seek(self._start + place.data_offsets[0] + start * flat.itemsize)
        self._file.write(flat.view(torch.uint8).numpy().data)


def _plot(record: Record, file: IO[bytes]) -> None:
    from matplotlib.figure import Figure  # Only a machine with an output folder pays for the import.

    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    curves = ("training", record.losses, "-"), ("validation", record.validation_losses, "o-")
    for label, losses, style in curves:
        if losses:
            axes.plot(*zip(*sorted(losses.items()), strict=True), style, label=label, linewidth=1.2)
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, format="png")
