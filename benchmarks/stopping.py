"""How many answers end in plain `generate`, after a short LoRA run on a base model with a ChatML template.

    python -m benchmarks.stopping
    python -m benchmarks.stopping --eos "<|im_end|>"

The model is SmolLM2-135M's base, which never saw `<|im_end|>`. The result is opened with peft, and is given
no stop token. An answer has ended if `generate` returns before its limit of new tokens.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.harness import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ROWS, PROMPTS, NEW_TOKENS = 80, 20, 24


def chat(number):
    question, answer = f"Where is ferry {number}?", f"Ferry {number} is at quay {number % 7}."
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def ended(model, tokenizer):
    count = 0
    for number in range(ROWS, ROWS + PROMPTS):
        inputs = tokenizer.apply_chat_template(
            chat(number)[:1], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS)
        count += tokens.shape[1] < inputs["input_ids"].shape[1] + NEW_TOKENS
    return count


@click.command(help=__doc__)
@click.option("--steps", default=25, show_default=True)
@click.option("--eos", default="<|endoftext|>", show_default=True, help="The tokenizer's end token.")
def main(steps, eos):
    import peft
    import transformers

    with tempfile.TemporaryDirectory() as temporary:
        base, data, out = (Path(temporary, name) for name in ("base", "chats.jsonl", "out"))
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, chat_template=CHATML, eos_token=eos)
        model.save_pretrained(base)
        tokenizer.save_pretrained(base)
        data.write_text("".join(json.dumps({"messages": chat(number)}) + "\n" for number in range(ROWS)))
        before = ended(model, tokenizer)
        options = f"--size 1 --steps {steps} --batch-size 4 --lr 1e-3".split()
        command = [sys.executable, "-m", "ringlet", "finetune", base, data, "--output", out, *options]
        subprocess.run(command, check=True, stdout=sys.stderr)
        after = ended(
            peft.PeftModel.from_pretrained(model, out), transformers.AutoTokenizer.from_pretrained(out)
        )
    print_table(f"Answers that end, of {PROMPTS}", ["Before", "After"], [[before, after]])


if __name__ == "__main__":
    main()
