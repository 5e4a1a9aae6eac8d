"""The checkpoint's own class opens a result with the run's validation loss, under the checkpoint's names."""

import json

import pytest

from tests.finetune import tiny  # isort: skip

import safetensors.torch
import torch
import transformers

from ringlet._models.origin import Origin
from ringlet._recipe import Request
from ringlet.torch._stage.weights import listed_only
from tests.finetune.plain import events, losses, validation_loss
from tests.finetune.test_command import here

TEXT = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
QWEN = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
GEMMA = TEXT | {"vocab_size_per_layer_input": 320, "global_head_dim": 8}
MIXTURE = {"num_experts": 12, "moe_intermediate_size": 8}
MODELS = {
    "qwen3_5": {"text_config": QWEN, "vision_config": QWEN_VISION},
    "mistral3": {"text_config": TEXT, "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}},
    "gemma3": {"text_config": TEXT, "vision_config": VISION},
    "gemma4": {
        "text_config": GEMMA
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4}
    },
    "gemma4_text": GEMMA
    | MIXTURE
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2},
    "qwen3_vl_moe": {
        "text_config": TEXT | MIXTURE | {"num_experts_per_tok": 2},
        "vision_config": QWEN_VISION,
    },
    "qwen3_moe": TEXT | MIXTURE | {"num_experts_per_tok": 2},
}
PROCESSOR = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 8, "width": 8}}


def save(folder, kind):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    whole = "text_config" in MODELS[kind]
    torch.manual_seed(0)
    factory = transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM
    factory.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": None}))
    return folder


def train(model, output, *options):
    """The last validation loss, which training has moved."""
    chats = tiny.save_chats(model / "chats.jsonl", 20)
    result = here(
        model, chats, "--steps", 1, "--batch-size", 2, "--lr", 0.01, "--json", "--output", output, *options
    )
    assert result.exit_code == 0, result.output
    before, after = (event["validation_loss"] for event in events(result.stdout, "validation"))
    assert abs(after - before) > 0.003
    assert json.loads((output / "preprocessor_config.json").read_text()) == PROCESSOR
    return pytest.approx(after, abs=1e-4)


def shapes(folder, name="model.safetensors"):
    return {name: tensor.shape for name, tensor in safetensors.torch.load_file(folder / name).items()}


@pytest.mark.parametrize("kind", MODELS)
def test_peft_on_the_checkpoints_own_class_gives_the_validation_loss(tmp_path, kind):
    loss = train(save(tmp_path / "model", kind), tmp_path, "--lora-rank", 2)
    assert validation_loss(tmp_path) == loss
    assert not [name for name in shapes(tmp_path, "adapter_model.safetensors") if "router" in name]
    if kind == "qwen3_5":  # This class is only the text model, on which the adapter would do nothing.
        with pytest.raises(ValueError, match="not found in the base model"):
            validation_loss(tmp_path, transformers.AutoModelForCausalLM)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "qwen3_moe", "qwen3_vl_moe"])
def test_a_full_result_has_the_tensors_of_the_checkpoint(tmp_path, kind):
    model = save(tmp_path / "model", kind)
    tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
    if kind == "gemma3":  # Some checkpoints hold a tied tensor under both of its names.
        tensors["language_model.lm_head.weight"] = tensors["language_model.model.embed_tokens.weight"].clone()
    if kind == "qwen3_vl_moe":  # Its published files hold the experts transposed.
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    safetensors.torch.save_file(tensors, model / "model.safetensors")
    loss = train(model, tmp_path, "--full")
    assert shapes(tmp_path) == shapes(model) and validation_loss(tmp_path) == loss


def test_a_stored_run_keeps_its_adapters_on_routers(tmp_path, monkeypatch):
    """Its run.json is older than the setting that leaves them out."""
    model, record = save(tmp_path / "model", "gemma4_text"), tmp_path / "run.json"
    with monkeypatch.context() as patch:
        patch.setattr(
            "ringlet._cli.finetune.Request", lambda m, d, o, _: Request(m, d, o | {"lora_routers": True})
        )
        train(model, tmp_path)
    stored = json.loads(record.read_text())
    del stored["recipe"]["lora_routers"], stored["given"]
    record.write_text(json.dumps(stored))
    assert list(
        losses(here(model, model / "chats.jsonl", "--steps", 2, "--json", "--output", tmp_path).stdout)
    ) == [2]
    assert [name for name in shapes(tmp_path, "adapter_model.safetensors") if "router" in name]


def test_the_type_of_the_weights_is_that_in_the_files_whatever_the_config_says(tmp_path):
    """A plan reserves memory for converting them if it is not the run's."""
    tensors = safetensors.torch.load((save(tmp_path, "qwen3_5") / "model.safetensors").read_bytes())
    safetensors.torch.save_file({n: t.bfloat16() for n, t in tensors.items()}, tmp_path / "model.safetensors")
    assert listed_only(Origin(tmp_path)).dtype == torch.bfloat16


def test_a_processors_template_serves_a_tokenizer_that_has_none(tmp_path):
    (tiny.save_model(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    assert Origin(tmp_path).tokenizer().chat_template == tiny.CHATML


def test_a_model_cannot_name_a_tokenizer_elsewhere_on_the_disk(tmp_path):
    config = tiny.save_model(tmp_path) / "tokenizer_config.json"
    elsewhere = {"fast_tokenizer_files": ["../other/tokenizer.1.0.json"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | elsewhere))
    with pytest.raises(ValueError, match="names a file outside"):
        Origin(tmp_path).tokenizer()
