"""Models with the shapes of published ones and random weights, for timings that need no download."""

import json
from pathlib import Path

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8}
_WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
SHAPES = {
    name: settings | dict(zip(_WIDTHS, widths, strict=True))
    for name, settings, widths in [
        (
            "tinyllama",
            {"model_type": "llama", "vocab_size": 32_000, "num_key_value_heads": 4},
            (2048, 5632, 32, 22),
        ),
        ("qwen3-1.7b", _QWEN3 | {"tie_word_embeddings": True}, (2048, 6144, 16, 28)),
        ("qwen3-8b", _QWEN3, (4096, 12_288, 32, 36)),
        ("qwen3-32b", _QWEN3, (5120, 25_600, 64, 64)),
        ("llama-70b", _QWEN3 | {"model_type": "llama", "vocab_size": 128_256}, (8192, 28_672, 64, 80)),
    ]
}
# Its tokens are among those of every shape but TinyLlama's.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_model(folder, shape, **changes):
    """In bfloat16, with a file for each tensor, so that it is never all in memory. Returns its parameters."""
    import safetensors.torch
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**SHAPES[shape] | changes, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures, tensors = [type(model).__name__], dict(model.named_parameters())
    # Drawing billions of numbers would take minutes, so each tensor repeats these from a place of its own.
    drawn = torch.empty(1_000_003).uniform_(-0.03, 0.03).bfloat16()
    for number, (name, meta) in enumerate(tensors.items()):
        value = drawn.roll(997 * number).repeat(meta.numel() // len(drawn) + 1)[: meta.numel()]
        value = value.view(meta.shape) if meta.ndim > 1 else torch.ones(meta.shape).bfloat16()
        safetensors.torch.save_file({name: value}, f"{folder}/{name}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in tensors}}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    return sum(meta.numel() for meta in tensors.values())
