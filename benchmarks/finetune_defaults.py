"""Validation loss after the same tokens: schedules and rates of `ringlet finetune`, and TRL's LoRA settings.

    python -m benchmarks.finetune_defaults --results defaults.json

A run is three epochs in batches of 16, with adapters on every linear map of the layers. Every contender gets
the same batches in the same order. `trl` has the rank, alpha and dropout of TRL's `ModelConfig`, the rate of
2e-4 that its guide to peft recommends, and otherwise its defaults. The others have rank 16, and those that
decay also warm up. A run that is in the results file is not made again.

`verses` completes a verse of the King James Bible (public domain), from Debian's bible-kjv. `docstrings`
gives the summary of a function of Python's standard library (Python Software Foundation) from its signature.
"""

import ast
import json
import random
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import click

from benchmarks import harness
from benchmarks.harness import list_option, note
from lab.models import fetch
from ringlet._recipe import WARMUP

BATCH, EPOCHS, HELD_OUT = 16, 3, 100


def verses():
    text = subprocess.run(["bible", "-f", "Gen1:1-Rev22:21"], capture_output=True, text=True, check=True)
    for line in text.stdout.splitlines():
        words = line.split()[1:]
        yield " ".join(words[:4]), " " + " ".join(words[4:])


def docstrings():
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                summary = " ".join(text.partition("\n\n")[0].split())
                yield f"{node.name}({ast.unparse(node.args)}):", f" {summary}"


TASKS = {"verses": verses, "docstrings": docstrings}


def examples_of(task, tokenizer, count, longest):
    """The same for every seed, and no answer is there twice."""
    pairs = list({answer: (prompt, answer) for prompt, answer in TASKS[task]()}.values())
    random.Random(0).shuffle(pairs)
    found = []
    for pair in pairs:
        prompt, answer = (tokenizer(text)["input_ids"] for text in pair)
        answer.append(tokenizer.eos_token_id)
        if len(prompt + answer) <= longest:
            found.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        if len(found) == count:
            return found
    raise click.UsageError(f"{task} has only {len(found)} examples of up to {longest} tokens.")


def padded(examples):
    import torch
    from torch.nn.utils.rnn import pad_sequence

    def rows(key, value):
        return pad_sequence([torch.tensor(each[key]) for each in examples], True, value)

    return {
        "input_ids": rows("input_ids", 0),
        "labels": rows("labels", -100),
        "attention_mask": (rows("input_ids", -1) >= 0).long(),
    }


def with_ringlet(name, model, order, held_out, seed):
    import ringlet.torch

    schedule, _, lr = name.partition("-")
    steps = len(order) // BATCH
    settings = {"schedule": schedule, "warmup": WARMUP * (schedule != "constant"), "steps": steps}

    def batches(index):
        return [padded(order[index * BATCH : (index + 1) * BATCH])]

    with (
        ringlet.join(size=1) as group,
        ringlet.torch.Pipeline(
            group, model, batches, [padded(held_out)], lora_rank=16, lr=float(lr), seed=seed, **settings
        ) as pipeline,
    ):
        list(pipeline.train(steps))
        return pipeline.evaluate()


def with_trl(name, model, order, held_out, seed):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    usual = trl.ModelConfig()
    lora = peft.LoraConfig(
        r=usual.lora_r,
        lora_alpha=usual.lora_alpha,
        lora_dropout=usual.lora_dropout,
        target_modules="all-linear",
    )
    transformers.set_seed(seed)
    with tempfile.TemporaryDirectory() as scratch:
        settings = trl.SFTConfig(
            scratch,
            learning_rate=2e-4,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="sequential",
            dataset_kwargs={"skip_prepare_dataset": True},
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=seed,
        )
        base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
        trainer = trl.SFTTrainer(base, settings, padded, datasets.Dataset.from_list(order), peft_config=lora)
        trainer.train()
    with torch.no_grad():
        batch = {key: value.to(base.device) for key, value in padded(held_out).items()}
        labels = batch.pop("labels")[:, 1:]
        logits = trainer.model.eval()(**batch).logits[:, :-1]
        return float(torch.nn.functional.cross_entropy(logits[labels >= 0].float(), labels[labels >= 0]))


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M", show_default=True)
@list_option("--contenders", "constant-2e-4,constant-4e-4,linear-4e-4,trl", str, "SCHEDULE-RATE.")
@click.option("--examples", type=click.IntRange(min=BATCH), default=160, show_default=True)
@click.option("--longest", type=click.IntRange(min=8), default=24, show_default=True, help="Tokens.")
@click.option("--seeds", type=click.IntRange(min=1), default=2, show_default=True)
@click.option("--results", type=click.Path(path_type=Path), required=True, help="A JSON file.")
def main(model, contenders, examples, longest, seeds, results):
    model = model if Path(model).exists() else fetch(model)
    harness.enter_private_network()
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    found = json.loads(results.read_text()) if results.exists() else {}
    data = {task: examples_of(task, tokenizer, HELD_OUT + examples, longest) for task in TASKS}
    for name in contenders:
        for task, rows in data.items():
            for seed in range(seeds):
                if (key := f"{name}, {task}, seed {seed}") not in found:
                    chance = random.Random(seed)
                    order = [row for _ in range(EPOCHS) for row in chance.sample(rows[HELD_OUT:], examples)]
                    order = order[: len(order) // BATCH * BATCH]
                    run = with_trl if name == "trl" else with_ringlet
                    loss = run(name, model, order, rows[:HELD_OUT], seed)
                    found[key] = {"loss": loss, "tokens": sum(len(row["input_ids"]) for row in order)}
                    results.write_text(json.dumps(found, indent=1) + "\n")
                note(f"{key}: {found[key]['loss']:.4f} after {found[key]['tokens']:,} tokens")


if __name__ == "__main__":
    main()
