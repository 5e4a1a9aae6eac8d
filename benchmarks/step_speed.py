"""Tokens a second of rank-16 LoRA on one machine: `ringlet finetune`, TRL, Unsloth and earlier commits.

    python -m benchmarks.step_speed --commit fb27e44
    python -m benchmarks.step_speed --device cuda --model qwen3-8b --contenders ringlet,trl-4,unsloth

Each contender is a process of its own, and trains on the answers of the same chats, whose lengths are spread
evenly from 0.3 to 1.7 times the mean. Padding and the first steps are not counted. ringlet has its default
options, and a run that is too short to compile for, unless it is `ringlet-long`. `trl-N` has micro-batches of
N chats, and `trl-packed` joins 4 without padding. TRL has bfloat16 and no recomputing, which is its fastest.
"""

import json
import random
import resource
import time
from pathlib import Path

import click

from benchmarks import harness, shapes
from benchmarks.harness import list_option, note, one_of, print_table
from benchmarks.regression import ROOT, build
from lab import Local, report
from lab.models import fetch

PATIENCE = 3600
RINGLET = {"ringlet": [], "ringlet-long": [], "ringlet-float32": ["--dtype", "float32"]}
TRL = {"trl-1": 1, "trl-4": 4, "trl-packed": 4, "unsloth": 16}
# The chat template's tokens around a question and its answer.
TEMPLATE_TOKENS = 30


def write_chats(path, count, mean):
    """Each word is one token. A third of them are the question's."""
    chance, words = (
        random.Random(0),
        ["the", "and", "cat", "dog", "red", "blue", "runs", "here", "house", "water"],
    )
    with path.open("w") as file:
        for _ in range(count):
            text = chance.choices(words, k=max(int(mean * chance.uniform(0.3, 1.7)) - TEMPLATE_TOKENS, 3))
            question, answer = " ".join(text[: len(text) // 3]), " ".join(text[len(text) // 3 :])
            row = {"prompt": [{"role": "user", "content": question}]}
            print(json.dumps(row | {"completion": [{"role": "assistant", "content": answer}]}), file=file)


def peak(device):
    import torch

    if device.startswith("cuda"):
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def ringlet_command(name, job):
    from ringlet._cli import main
    from ringlet._finetune.reporter import Reporter

    def step(reporter, made, steps):
        report("step", [time.time(), made.tokens])
        if made.step == job["steps"] < steps:
            raise KeyboardInterrupt

    Reporter.step = step
    steps = 10_000 if name == "ringlet-long" else job["steps"]
    options = ["--steps", steps, "--batch-size", job["batch"], "--max-length", job["longest"], "--size", 1]
    options += ["--device", job["device"], "--output", f"{job['scratch']}/{name}", *RINGLET.get(name, [])]
    main(["finetune", job["model"], job["data"], *map(str, options)], standalone_mode=False)
    return peak(job["device"])


def trl_script(name, job):
    if name == "unsloth":
        from unsloth import FastLanguageModel  # It must be imported before what it patches.
    import datasets
    import peft
    import torch
    import transformers
    import trl

    if name == "unsloth":
        model, _ = FastLanguageModel.from_pretrained(job["model"], job["longest"], load_in_4bit=False)
        model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, use_gradient_checkpointing=False)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    counts = []

    class Trainer(trl.SFTTrainer):
        def training_step(self, model, inputs, *rest):
            mask = inputs.get("attention_mask")
            counts.append(inputs["input_ids"].numel() if mask is None else mask.sum())
            return super().training_step(model, inputs, *rest)

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            tokens = int(sum(counts))
            counts.clear()
            if job["device"] != "cpu":
                torch.accelerator.synchronize()
            report("step", [time.time(), tokens])

    rows = min(TRL[name], job["batch"])
    settings = trl.SFTConfig(
        f"{job['scratch']}/{name}",
        max_steps=job["steps"],
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=job["batch"] // rows,
        max_length=None if name == "trl-packed" else job["longest"],
        padding_free=name == "trl-packed",
        bf16=True,
        gradient_checkpointing=False,
        use_cpu=job["device"] == "cpu",
        report_to="none",
    )
    chats = datasets.Dataset.from_list(
        [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    Trainer(model, settings, train_dataset=chats, processing_class=tokenizer, callbacks=[Steps()]).train()
    return peak(job["device"])


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@click.option(
    "--model", default=shapes.TOKENIZER, show_default=True, help=f"Or one of {', '.join(shapes.SHAPES)}."
)
@click.option("--device", default="cpu", show_default=True)
@list_option("--contenders", "ringlet,trl-1,trl-4", one_of(RINGLET | TRL), "The first is the baseline.")
@click.option("--commit", help="Also run this commit's `ringlet finetune`.")
@click.option("--mean", type=click.IntRange(min=32), default=250, show_default=True, help="Tokens in a chat.")
@click.option("--batch", type=click.IntRange(min=1), default=16, show_default=True, help="Chats in a step.")
@click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True, help="That are counted.")
@click.option(
    "--warm-up", type=click.IntRange(min=1), default=1, show_default=True, help="Steps that are not."
)
@click.option("--threads", type=click.IntRange(min=1), default=len(harness.cores()), help="[all cores]")
@click.option("--avx2", is_flag=True, help="Hold oneDNN and torch to AVX2, which has no bfloat16.")
def main(model, device, contenders, commit, mean, batch, steps, warm_up, threads, avx2):
    source = model if Path(model).exists() else fetch(shapes.TOKENIZER if model in shapes.SHAPES else model)
    harness.enter_private_network()
    rows, speeds = [], []
    with Local() as local:
        folder, data = source, local.directory / "chats.jsonl"
        if model in shapes.SHAPES:
            (folder := local.directory / "model").mkdir()
            shapes.write_model(folder, model)
            for file in Path(source).glob("tokenizer*"):
                (folder / file.name).symlink_to(file)
        write_chats(data, batch * (warm_up + steps) + 1, mean)
        job = {"model": str(folder), "data": str(data), "scratch": str(local.directory), "device": device}
        job |= {"steps": warm_up + steps, "batch": batch, "longest": 2 * mean}
        for name in contenders + [commit] * bool(commit):
            env = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"} if avx2 else {}
            env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads)
            if name == commit:
                env["PYTHONPATH"] = f"{build(commit, local.directory / 'commit')}:{ROOT}"
            started = time.time()
            process = local.start(trl_script if name in TRL else ringlet_command, name, job, env=env)
            times, tokens = zip(*(process.expect("step", PATIENCE) for _ in range(job["steps"])), strict=True)
            most, ended = process.result(PATIENCE), time.time()
            speeds.append(sum(tokens[warm_up:]) / (times[-1] - times[warm_up - 1]))
            note(f"{process.stdout}{name}: {speeds[-1]:.0f} tokens a second")
            figures = f"{speeds[-1]:.0f}", f"{speeds[0] / speeds[-1]:.2f}", f"{most / 1e9:.1f}"
            rows.append([name, *figures, f"{times[0] - started:.1f}", f"{ended - times[-1]:.1f}"])
    header = [
        "",
        "Tokens a second",
        f"{contenders[0]}'s lead",
        "Peak GB",
        "First step ends (s)",
        "Last step to exit (s)",
    ]
    print_table(
        f"{model} on {device}, {batch} chats of {mean} tokens a step; {harness.machine()}", header, rows
    )


if __name__ == "__main__":
    main()
