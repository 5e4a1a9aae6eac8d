"""What transformers and peft give by themselves, and the reading of the command's JSON lines."""

import json
import math
from pathlib import Path

import peft
import torch
import transformers

from ringlet._finetune import data
from ringlet._finetune.data.encoding import encode
from ringlet._finetune.data.stopping import Stopping
from ringlet.torch._stage.hf import lora


def events(output, kind):
    lines = [json.loads(line) for line in output.split("\n")[:-1]]
    assert all(("loss" in line) == (line["event"] == "step") for line in lines)
    return [line for line in lines if line["event"] == kind]


def losses(output):
    steps = events(output, "step")
    assert len({event["step"] for event in steps}) == len(steps), "a step was reported twice"
    return {event["step"]: event["loss"] for event in steps}


def plain_losses(model_folder, data_file, output, steps, shares=None):
    """Of the recipe in `output`. From ringlet come only the examples and the adapter's random start.

    `shares` are those of the rate at each step, if they are not the recipe's.
    """
    recipe = json.loads(Path(output, "run.json").read_text())["recipe"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    source, stopping = data.load(data_file), Stopping(tokenizer, (), lambda _: True)
    examples = encode(source, tokenizer, stopping, recipe["max_length"], recipe["seed"]).training
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    if rank := recipe["lora_rank"]:
        gpt2 = model.config.model_type == "gpt2"
        targets = recipe["lora_targets"].split(",") if recipe["lora_targets"] else "all-linear"
        settings = {"r": rank, "lora_alpha": recipe["lora_alpha"] or 2 * rank, "target_modules": targets}
        model = peft.get_peft_model(model, peft.LoraConfig(**settings, fan_in_fan_out=gpt2))
        start = peft.get_peft_model_state_dict(model, save_embedding_layers=False).items()
        peft.set_peft_model_state_dict(
            model, {name: lora.initial(name, t.shape, recipe["seed"]) for name, t in start}
        )

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, found = torch.optim.AdamW(trained, recipe["lr"], weight_decay=recipe["weight_decay"]), {}
    rising = math.ceil(recipe["warmup"] * (recipe["steps"] if recipe["warmup"] < 1 else 1))
    (falling,) = transformers.get_scheduler(recipe["schedule"], optimizer, rising, recipe["steps"]).lr_lambdas
    shares = shares or [
        (step + 1) / (rising + 1) if step < rising else falling(step) for step in range(steps)
    ]
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = recipe["lr"] * shares[step]
        loss = _loss(model, examples.batch(step, recipe["batch_size"], recipe["seed"]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found[step + 1] = loss.item()
    return found


def validation_loss(output, factory=None):
    """Of the result in `output`, opened as its user would, on the examples that were held out."""
    output = Path(output)
    if (output / "adapter_config.json").exists():
        base = peft.PeftConfig.from_pretrained(output).base_model_name_or_path
        model = (factory or _own_class(base)).from_pretrained(base, dtype=torch.float32)
        model = peft.PeftModel.from_pretrained(model, output)
    else:
        model, notes = _own_class(output).from_pretrained(output, output_loading_info=True)
        assert not any(notes.values())
    assert len(transformers.AutoTokenizer.from_pretrained(output)) > 256
    rows = [json.loads(line) for line in (output / "validation.jsonl").read_text().splitlines()]
    with torch.no_grad():
        return _loss(model.eval(), [(row["input_ids"], row["labels"]) for row in rows]).item()


def _own_class(model):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(model).architectures[0])


def _loss(model, examples):
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in column], True, padding)
        for column, padding in zip(zip(*examples, strict=True), (0, -100), strict=True)
    )
    return model(input_ids=ids, labels=labels).loss
