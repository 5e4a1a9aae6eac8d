"""The peak memory of `ringlet export`, for a model of 2B parameters with random weights.

    python -m benchmarks.export

A peak is the process's greatest resident size, with Python and the libraries.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from benchmarks import harness, shapes
from benchmarks.harness import print_table

RINGLET = [sys.executable, "-m", "ringlet"]
# Qwen3-1.7B with an untied head has 2.03B parameters.
SHAPE = "qwen3-1.7b"


def write_run(folder: Path) -> int:
    """A random model, and a random adapter on all of its linear maps, its embedding and its head."""
    import peft
    import torch
    import transformers

    (model := folder / "model").mkdir()
    count = shapes.write_model(model, SHAPE, tie_word_embeddings=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(shapes.TOKENIZER)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
        config = peft.LoraConfig(r=16, target_modules=r".*(_proj|embed_tokens|lm_head)")
        adapted = peft.get_peft_model(empty, config)
    factors = {n: 0.01 * torch.randn(p.shape) for n, p in adapted.named_parameters() if "lora_" in n}
    adapted.save_pretrained(folder / "out", state_dict=factors, save_embedding_layers=False)
    for each in model, folder / "out":
        tokenizer.save_pretrained(each)
    record = {"format": 1, "model": str(model), "data": "none", "recipe": {"dtype": "bfloat16"}}
    (folder / "out" / "run.json").write_text(json.dumps(record))
    return count


@click.command()
@click.option("--llama-cpp", help="Also make a GGUF. The peak is then that of the larger of two processes.")
def main(llama_cpp):
    harness.enter_private_network()
    os.environ["HF_HUB_OFFLINE"] = "1"
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["RINGLET_HOME"] = Path(name), name
        # In a process of its own, as a child's peak starts from its parent's size.
        with ProcessPoolExecutor(1) as pool:
            count = pool.submit(write_run, folder).result()
        for kind in ["merged", "mlx"] + ["gguf"] * bool(llama_cpp):
            with tempfile.TemporaryDirectory() as output:
                options = ["--base", folder / "model", "--format", kind, "--output", output]
                options += ["--llama-cpp", llama_cpp] * (kind == "gguf")
                start = time.monotonic()
                child = subprocess.Popen([*RINGLET, "export", folder / "out", *options], stdout=sys.stderr)
                _, status, usage = os.wait4(child.pid, 0)
                if status:
                    raise click.ClickException(f"The export as {kind} failed.")
                size = sum(path.stat().st_size for path in Path(output).iterdir())
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            rows.append([kind, f"{peak / 1e9:.2f}", f"{size / 1e9:.2f}", f"{time.monotonic() - start:.0f}"])
    print_table(f"{count / 1e9:.2f}B parameters", ["Format", "Peak (GB)", "Written (GB)", "Seconds"], rows)


if __name__ == "__main__":
    main()
