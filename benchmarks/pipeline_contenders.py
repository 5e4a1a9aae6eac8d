"""The trainers of `pipeline_speed`. Each yields its host's part of the loss, step after step."""

import functools
import itertools
from dataclasses import dataclass

import peft
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

import ringlet.torch
from ringlet.torch._stage.hf import lora

RANK, LR = 16, 1e-4


@dataclass
class Job:
    rank: int
    folder: str
    micro_batches: int
    tokens: int
    second_speed: float

    @functools.cached_property
    def config(self):
        return transformers.AutoConfig.from_pretrained(self.folder)

    def ids(self, index):
        random = torch.Generator().manual_seed(index)
        return torch.randint(self.config.vocab_size, (self.micro_batches, self.tokens), generator=random)

    def model(self):
        """With the adapters that ringlet starts from."""
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32).train()
        model.config.use_cache = False
        settings = peft.LoraConfig(r=RANK, lora_alpha=lora.SCALE * RANK, target_modules="all-linear")
        adapted = peft.get_peft_model(model, settings)
        tensors = peft.get_peft_model_state_dict(adapted).items()
        peft.set_peft_model_state_dict(adapted, {name: lora.initial(name, t.shape, 0) for name, t in tensors})
        return model


def train(job, model, backward):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LR, weight_decay=0)
    for index in itertools.count():
        loss = backward(job.ids(index))
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def one_host(job):
    if job.rank:
        return (0.0 for _ in itertools.count())
    model = job.model()

    def backward(ids):
        total = 0.0
        for row in ids.split(1):
            loss = model(input_ids=row, labels=row).loss / len(ids)
            loss.backward()
            total += loss.item()
        return total

    return train(job, model, backward)


def on_ringlet(job, split):
    def batches(index):
        return [{"input_ids": row} for row in job.ids(index).split(1)]

    settings = {"lora_rank": RANK, "lr": LR, "max_grad_norm": None, "checkpoint_every": 4, "on_plan": print}
    settings["dtype"] = torch.float32
    with (
        ringlet.join(split, size=2, elastic=True) as group,
        ringlet.torch.Pipeline(group, job.folder, batches, split=split, **settings) as pipeline,
    ):
        for report in pipeline.train(1 << 30):
            yield report.loss / 2


class Half(nn.Module):
    """A stage for torch's pipeline, cut by hand, as its tracer fails on rotary models."""

    def __init__(self, model, first, cut):
        super().__init__()
        self.first, self.body, self.head = first, model.model, None if first else model.lm_head
        self.body.layers = self.body.layers[:cut] if first else self.body.layers[cut:]
        if first:
            self.body.norm = nn.Identity()

    def forward(self, x):
        if self.first:
            return self.body(input_ids=x).last_hidden_state
        return self.head(self.body(inputs_embeds=x).last_hidden_state)


def one_f_one_b(job):
    """The cut gives each host a share of the weights' arithmetic that matches its speed."""
    model = job.model()
    head = model.lm_head.weight.numel() / sum(p.numel() for p in model.model.layers[0].parameters())
    layers = len(model.model.layers)
    half = Half(model, job.rank == 0, min(round((layers + head) / (1 + job.second_speed)), layers - 1))
    schedule = Schedule1F1B(
        PipelineStage(half, job.rank, 2, torch.device("cpu")),
        job.micro_batches,
        lambda logits, ids: functional.cross_entropy(logits[0, :-1], ids[0, 1:]),
    )

    def backward(ids):
        losses = []
        if job.rank:
            schedule.step(target=ids, losses=losses, return_outputs=False)
        else:
            schedule.step(ids)
        return sum(loss.item() for loss in losses) / len(ids)

    return train(job, half, backward)


def fsdp2(job):
    """Each host takes its half of a step in one batch, so that the weights travel as rarely as they can."""
    model, mesh = job.model(), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    def backward(ids):
        own = ids.chunk(2)[job.rank]
        loss = model(input_ids=own, labels=own).loss
        loss.backward()
        return loss.item() / 2

    return train(job, model, backward)


TRAINERS = {
    "one": one_host,
    "pipeline": functools.partial(on_ringlet, split="pipeline"),
    "data": functools.partial(on_ringlet, split="data"),
    "1f1b": one_f_one_b,
    "fsdp2": fsdp2,
}
