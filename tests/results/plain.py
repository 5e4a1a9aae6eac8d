"""The command, and what transformers, peft and mlx-lm give by themselves."""

import os

import peft
import torch
import transformers
from click.testing import CliRunner

from ringlet._cli import main


def ringlet(*arguments, typed=None):
    """Its standard output."""
    result = CliRunner().invoke(main, list(map(str, arguments)), typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def refusal(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code and not result.stdout, result.output
    return result.stderr


def opened(folder):
    if (folder / "adapter_config.json").exists():
        base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        return peft.PeftModel.from_pretrained(_model(base), folder)
    return _model(folder)


def _model(name):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model, notes = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not any(notes.values())
    return model


def greedy(model, tokenizer, chats, most):
    """Each answer, and whether it stopped."""
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=most, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return [
        (tokenizer.decode(row, skip_special_tokens=True), tokenizer.eos_token_id in row) for row in tokens
    ]


def mlx_answers(base, adapter, chats, most):
    import mlx_lm
    from mlx_lm.models import cache

    model, tokenizer = mlx_lm.load(base, adapter_path=str(adapter))
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    # What all prompts start with goes through the model once, as mlx is slow on a CPU.
    shared, kept, answers = len(os.path.commonprefix(prompts)), cache.make_prompt_cache(model), []  # noqa: RUF071
    for prompt in prompts:
        rest = prompt[kept[0].offset :]
        pieces = list(mlx_lm.stream_generate(model, tokenizer, rest, most, prompt_cache=kept))
        answers.append(("".join(piece.text for piece in pieces), pieces[-1].finish_reason == "stop"))
        cache.trim_prompt_cache(kept, kept[0].offset - shared)
    return answers
