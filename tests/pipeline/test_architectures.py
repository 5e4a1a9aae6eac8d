"""Each architecture trains as it does in a plain transformers and peft loop, or is refused by name."""

import json
import shutil
from pathlib import Path

import pytest

from lab import needs_module

needs_module("torch", "transformers", "peft")

import peft  # noqa: E402
import safetensors.torch  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

import ringlet  # noqa: E402
from ringlet._models import files  # noqa: E402
from ringlet._models.config import configure  # noqa: E402
from ringlet.torch._stage.hf import self_check  # noqa: E402
from tests.pipeline import jobs  # noqa: E402

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
SHARED_KEYS = {
    "num_kv_shared_layers": 1,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 8,
    "sliding_window": 4,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": jobs.VOCABULARY,
}
OTHERS = {
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 32, "dropout": 0.0},
    "bloom": {},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 4.0, "residual_multiplier": 0.5},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 4},
    "gemma4_text": SHARED_KEYS | {"hidden_size_per_layer_input": 4},
}
CASES = [*((kind, {}) for kind in jobs.SETTINGS), *OTHERS.items()]


@pytest.fixture
def group():
    with ringlet.join(size=1) as alone:
        yield alone


def train_and_compare(folder, out, lora_rank, tolerance=1e-4, **settings):
    """The losses are the plain loop's, and peft or transformers opens the result with the same loss."""
    with (
        ringlet.join(size=1) as group,
        jobs.pipeline(group, folder, lora_rank=lora_rank, **settings) as pipe,
    ):
        adapters = lora_rank and (pipe.adapter_config, jobs.gathered(pipe))
        losses = [report.loss for report in pipe.train(3)]
        validation, tensors = pipe.evaluate(), jobs.gathered(pipe)
    dtype = settings.get("dtype", torch.float32) if lora_rank else torch.float32
    assert losses == pytest.approx(jobs.plain_loop(folder, 3, adapters, dtype)[0], abs=tolerance)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    if lora_rank:
        (out / "adapter_config.json").write_text(json.dumps(adapters[0]))
        safetensors.torch.save_file(tensors, out / "adapter_model.safetensors")
        model = peft.PeftModel.from_pretrained(model, out)
    else:
        stored = safetensors.torch.load_file(Path(folder, "model.safetensors"))
        assert stored.keys() == {*tensors, *pipe.untrained}
        safetensors.torch.save_file(stored | tensors, out / "model.safetensors")
        shutil.copy(Path(folder, "config.json"), out)
        model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert jobs.mean_loss(model.eval(), jobs.VALIDATION).item() == pytest.approx(validation, abs=tolerance)


@pytest.mark.parametrize("lora_rank", [4, None])
@pytest.mark.parametrize(("kind", "settings"), CASES, ids=[kind for kind, _ in CASES])
def test_one_machine_trains_as_a_plain_loop_does(tmp_path, kind, settings, lora_rank):
    train_and_compare(jobs.save_model(tmp_path / "model", kind, **settings), tmp_path, lora_rank)


@pytest.mark.parametrize("lora_rank", [4, None])
def test_bfloat16_stays_close_to_a_plain_loop(tmp_path, lora_rank):
    folder = jobs.save_model(tmp_path / "model", "llama")
    train_and_compare(folder, tmp_path, lora_rank, 0.02, dtype=torch.bfloat16)


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt2", "gemma4_text"])
def test_recomputing_and_small_chunks_change_no_loss(tmp_path, monkeypatch, kind):
    from ringlet.torch._stage import schedule
    from ringlet.torch._stage.hf import head
    from ringlet.torch._stage.units import Pass

    def losses():
        with ringlet.join(size=1) as group, jobs.pipeline(group, folder, lora_rank=4) as pipe:
            return [report.loss for report in pipe.train(3)]

    folder = jobs.save_model(tmp_path, kind, resid_pdrop=0.2, attention_dropout=0.2, **OTHERS.get(kind, {}))
    plain = losses()
    monkeypatch.setattr(schedule, "Pass", lambda *args, **named: Pass(*args, **named)._replace(recompute=3))
    monkeypatch.setattr(head, "CHUNK", {})
    monkeypatch.setattr(head, "LEAST_ROWS", 2)
    assert losses() == pytest.approx(plain, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("deepseek_v3", {"num_hidden_layers": 5}),
        ("gemma4_text", {"num_hidden_layers": 6, "hidden_size_per_layer_input": 0}),
    ],
)
def test_an_architecture_is_checked_on_a_narrow_copy_however_large_it_is(kind, settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    layout = self_check.verified_layout(json.loads(config.to_json_string()))
    assert (layout.layers, len(layout.outputs)) == ("model.layers", config.num_hidden_layers)


@pytest.mark.parametrize(("width", "starts"), [(0, (0, 1, 2, 5, 6)), (4, (0, 5, 6))])
def test_layers_that_share_keys_or_embeddings_form_one_unit(width, starts):
    """The last of four layers takes the keys of the second."""
    settings = SHARED_KEYS | {"hidden_size_per_layer_input": width, "num_hidden_layers": 4}
    assert self_check.verified_layout(settings | {"model_type": "gemma4_text"}).starts == starts


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("mixtral", {"output_router_logits": True}, "cut between its layers"),
        ("rwkv", {"rescale_every": 2, "attention_hidden_size": 32}, "running it changes"),
        ("opt", {"layerdrop": 0.1, "word_embed_proj_dim": 32}, "Set layerdrop to 0"),
        ("bert", {}, "not a causal model"),
    ],
)
def test_what_would_not_match_is_refused_by_name(group, tmp_path, kind, settings, reason):
    with pytest.raises(ValueError, match=f"type '{kind}' cannot be trained here: .*{reason}"):
        jobs.pipeline(group, jobs.save_model(tmp_path, kind, **settings))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "'own' .* is never run"),
        ({"model_type": "t5"}, "'t5' .* not a causal language model"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"num_hidden_layers": 5}, "files lack model.layers.4"),
        ({"intermediate_size": 40}, r"is \[48, 32\] in the model's files"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(group, tmp_path, edit, message):
    jobs.save_model(tmp_path, "llama")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    with pytest.raises(ValueError, match=message):
        jobs.pipeline(group, tmp_path)


@pytest.mark.parametrize(
    "trick",
    [
        {"attribute_map": {"plain": "_attn_implementation_internal"}, "plain": "someone/kernel"},
        {"__dict__": {"_attn_implementation_internal": "someone/kernel"}},
    ],
)
def test_a_config_cannot_name_a_kernel_on_the_hub_by_another_key(trick):
    """transformers would download that repository, and import it."""
    assert configure({"model_type": "llama"} | trick)._attn_implementation is None
    nested = configure({"model_type": "gemma3", "text_config": trick})
    assert nested.text_config._attn_implementation is None
    # A job's config is written beside its result too, which plain transformers opens.
    sent = files.settings(files.CONFIG, json.dumps(trick).encode())
    assert transformers.LlamaConfig.from_dict(sent)._attn_implementation is None


def test_an_infinity_in_a_config_reaches_the_model_of_a_job():
    saved = transformers.Mamba2Config().to_json_string().encode()
    assert configure(files.settings(files.CONFIG, saved)).time_step_limit[1] == float("inf")


def test_a_checkpoint_that_names_the_weights_by_their_first_bytes_resumes(group, tmp_path):
    """Release 0.1.0 wrote it, and gave these losses in an unbroken run."""
    model = shutil.copytree(FIXTURES / "finetune-v1" / "model", tmp_path / "model")
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_num_labels": 1}))
    folder = shutil.copytree(FIXTURES / "pipeline-language-v1", tmp_path / "run")
    with jobs.pipeline(group, model, lora_rank=1, dtype=torch.float32, checkpoint=folder) as pipe:
        assert [report.loss for report in pipe.train(4)] == pytest.approx([6.165581, 5.915267], abs=1e-5)

    # Today's checkpoints notice a change anywhere in a tensor.
    weights = safetensors.torch.load((model / "model.safetensors").read_bytes())
    weights["model.embed_tokens.weight"][-1] += 1
    safetensors.torch.save_file(weights, model / "model.safetensors")
    with pytest.raises(ringlet.MismatchError, match="differs in the model's weights"):
        jobs.pipeline(group, model, lora_rank=1, checkpoint=folder)


def test_damaged_and_pickled_weights_are_refused(group, tmp_path):
    jobs.save_model(tmp_path, "llama")
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        jobs.pipeline(group, tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="Pickled weights are not loaded"):
        jobs.pipeline(group, tmp_path)
