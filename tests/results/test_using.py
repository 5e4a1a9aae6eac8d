"""Chat, evaluate and export agree with transformers, peft and mlx-lm, on tiny models."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.finetune import tiny  # isort: skip

import peft
import safetensors.torch
import torch
import transformers

from lab import needs_module
from ringlet._results import loading, merging
from tests.finetune import test_results
from tests.results.plain import greedy, opened, refusal, ringlet

FIXTURE = Path(__file__).parents[1] / "fixtures" / "finetune-v1"
TOKENS = torch.arange(3, 15)[None]


def train(folder, *options):
    model, chats = tiny.save_model(folder / "model"), tiny.save_chats(folder / "chats.jsonl", 20)
    steps = ["--steps", 2, "--batch-size", 2, "--lr", 0.01, "--size", 1]
    ringlet("finetune", model, chats, *steps, *options, "--output", folder / "out")
    return folder / "out"


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return train(tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return train(tmp_path_factory.mktemp("full"), "--full")


@pytest.fixture(params=["adapter", "full"])
def out(request):
    return request.getfixturevalue(request.param)


def user(text):
    return {"role": "user", "content": text}


def answer(model_folder, out, chat, most=6):
    ((text, _),) = greedy(opened(model_folder), transformers.AutoTokenizer.from_pretrained(out), [chat], most)
    return text.lstrip()


def shown(text):
    return "".join(c if c in "\n\t" or c > "\x9f" or c.isprintable() else repr(c)[1:-1] for c in text)


@torch.no_grad()
def logits(folder):
    return opened(folder)(input_ids=TOKENS).logits[0]


def with_adapter(model, out, **settings):
    """A result with a random adapter of peft's own making, whatever a run would have trained."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(opened(model), peft.LoraConfig(r=2, **{"lora_alpha": 3} | settings))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    adapted.save_pretrained(out, save_embedding_layers=False)
    tiny.tokenizer().save_pretrained(out)
    shutil.copy(FIXTURE / "out" / "run.json", out)
    return [out, "--base", model]


def test_chat_keeps_the_turns_of_each_model_until_they_are_cleared(out):
    printed = ringlet(
        "chat", out, "--compare", "--max-tokens", 6, typed="red cat\nblue dog\n/clear\nred cat\n"
    )
    first, second = [], []
    for label, folder in ("Base", out.parent / "model"), ("Result", out):
        said = answer(folder, out, [user("red cat")])
        chat = [user("red cat"), {"role": "assistant", "content": said}, user("blue dog")]
        first.append(f"{label}: {shown(said)}\n")
        second.append(f"{label}: {shown(answer(folder, out, chat))}\n")
    assert printed == "".join(first + second + first) and first[0][6:] != first[1][8:]


def test_a_long_chat_forgets_its_start_and_a_prompt_that_cannot_fit_is_refused(adapter, caplog):
    ringlet("chat", adapter, "--max-tokens", 2, typed=f"{'red ' * 40}\n" * 3)
    assert "forgetting the oldest turn" in caplog.text
    assert "takes 1 to 127" in refusal("chat", adapter, "--prompt", "red " * 200)


def in_four_bits(model):
    how = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **how)
    return transformers.AutoModelForCausalLM.from_pretrained(model, quantization_config=config)


def test_a_model_that_does_not_fit_takes_fewer_bits_and_then_points_to_the_export(
    adapter, monkeypatch, caplog
):
    monkeypatch.setattr(loading.devices, "used", lambda device: 0)
    chats, losses = adapter.parent / "chats.jsonl", {}
    for form, memory in ("bfloat16", "150K"), ("4 bits", "80K"):
        found = ringlet("evaluate", adapter, chats, "--max-examples", 4, "--memory", memory, "--json")
        losses[form] = json.loads(found)["result"]["loss"]
        assert f"loading the model in {form}" in caplog.text
    assert 0.002 < abs(losses["4 bits"] - losses["bfloat16"]) < 0.3
    assert ringlet("chat", adapter, "--prompt", "red", "--max-tokens", 3, "--memory", "80K")
    assert f"ringlet export {adapter} --format gguf" in refusal("chat", adapter, "--memory", "20K")


def test_evaluate_gives_the_losses_of_the_run_on_its_validation_data(tmp_path):
    held = tiny.save_chats(tmp_path / "held.jsonl", 5, seed=1)
    for number, method in enumerate([[], ["--full"]]):
        out = train(tmp_path / str(number), "--validation", held, *method)
        losses = json.loads((out / "run.json").read_text())["validation_losses"]
        found = json.loads(ringlet("evaluate", out, held, "--json"))
        assert found["base"] == {"loss": pytest.approx(losses["0"], abs=1e-4), "exact": 0, "answers": 5}
        assert found["result"]["loss"] == pytest.approx(losses["2"], abs=1e-4)
    (text := tmp_path / "text.txt").write_text("red cat runs")
    assert "exact" not in ringlet("evaluate", out, text)


def test_a_merged_model_gives_the_logits_of_the_result(out, tmp_path):
    ringlet("export", out, "--format", "merged", "--output", tmp_path)
    assert torch.allclose(logits(tmp_path), logits(out), atol=1e-4)
    assert str(out.parent) not in (tmp_path / "README.md").read_text()
    assert "not empty" in refusal("export", out, "--format", "merged", "--output", tmp_path)


def test_a_change_too_small_for_bfloat16_survives_the_merge_on_average(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    opened(model).bfloat16().save_pretrained(model)
    result = with_adapter(model, tmp_path / "out", target_modules="all-linear", lora_alpha=0.002)
    weights = {"base": opened(model)}
    for dtype in "float32", "bfloat16":
        ringlet("export", *result, "--format", "merged", "--dtype", dtype, "--output", tmp_path / dtype)
        weights[dtype] = opened(tmp_path / dtype)
    base, exact, rounded = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in weights.values())

    def share(merged):
        return ((merged - base) @ (exact - base) / (exact - base).square().sum()).item()

    assert share(exact.bfloat16()) < 0.6 and share(rounded) == pytest.approx(1, abs=0.1)


def test_a_run_in_four_bits_is_merged_into_the_original(tmp_path):
    out = train(tmp_path, "--quantize", "nf4")
    ringlet("export", out, "--format", "merged", "--output", tmp_path / "merged")
    assert torch.allclose(logits(tmp_path / "merged"), logits(out), atol=1e-4)


def test_a_checkpoint_in_four_bits_is_decoded_for_the_merge(tmp_path):
    packed = in_four_bits(original := tiny.save_model(tmp_path / "original"))
    packed.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    result = with_adapter(original, out := tmp_path / "out", target_modules=["q_proj"])
    result[-1] = tmp_path / "model"
    ringlet("export", *result, "--format", "merged", "--output", tmp_path / "merged")
    with torch.no_grad():
        expected = peft.PeftModel.from_pretrained(packed.dequantize(torch.float32), out)(
            input_ids=TOKENS
        ).logits[0]
    assert torch.allclose(logits(tmp_path / "merged"), expected, atol=1e-3)
    assert ringlet("chat", *result, "--prompt", "red", "--max-tokens", 3)
    assert "Use --format merged" in refusal(
        "export", *result, "--format", "mlx", "--output", tmp_path / "mlx"
    )


def test_a_folder_of_the_first_release_is_used_from_anywhere(tmp_path, monkeypatch):
    out = FIXTURE / "out"
    said = ringlet("chat", out, "--prompt", "red cat", "--max-tokens", 6)
    assert "of 40 answers exact" in ringlet("evaluate", out, FIXTURE / "chats.jsonl")
    ringlet("export", out, "--format", "merged", "--output", tmp_path)
    monkeypatch.chdir(FIXTURE)
    assert said == shown(answer(out, out, [user("red cat")])) + "\n"
    assert torch.allclose(logits(tmp_path), logits(out), atol=1e-4)


def test_a_base_that_is_gone_or_changed_is_refused_until_it_is_named(tmp_path):
    shutil.copytree(FIXTURE / "out", out := tmp_path / "out")
    chat = ["chat", out, "--prompt", "red", "--max-tokens", 2]
    assert "name it with --base" in refusal(*chat)
    weights = shutil.copytree(FIXTURE / "model", tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "is not the model that" in refusal(*chat)
    assert ringlet(*chat, "--base", FIXTURE / "model")
    assert "does not fit" in refusal(*chat, "--base", tiny.save_model(tmp_path / "other"))
    (out / "adapter_model.safetensors").write_bytes(bytes(100))
    assert "is damaged" in refusal(*chat, "--base", FIXTURE / "model")
    assert "has no run.json" in refusal("chat", FIXTURE / "model")


def test_code_that_the_files_point_to_is_not_run(adapter, tmp_path):
    model = shutil.copytree(adapter.parent / "model", tmp_path / "model")
    out = shutil.copytree(adapter, tmp_path / "out")
    classes = {
        "AutoModelForCausalLM": "own.Model",
        "AutoConfig": "own.Config",
        "AutoTokenizer": ["own.T"] * 2,
    }
    for path in model / "config.json", model / "tokenizer_config.json", out / "tokenizer_config.json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    for path in model / "own.py", out / "own.py", model / "custom_generate" / "generate.py":
        path.parent.mkdir(exist_ok=True)
        path.write_text("raise SystemExit('it was run')")
    ringlet("chat", out, "--base", model, "--prompt", "red", "--max-tokens", 2)
    ringlet("export", out, "--base", model, "--format", "merged", "--output", merged := tmp_path / "merged")
    assert not [path for path in merged.iterdir() if path.suffix == ".py" or b"own." in path.read_bytes()]


def mlx_logits(model, adapter=None):
    needs_module("mlx_lm")
    import mlx.core as mx
    import mlx_lm

    loaded, _ = mlx_lm.load(str(model), adapter_path=adapter and str(adapter))
    return torch.tensor(loaded(mx.array(TOKENS.tolist()))[0].tolist())


# What mlx-lm reads in a published config.json, and a tiny model's lacks.
PUBLISHED = {
    "gpt2": {},
    "gemma3": {"vocab_size": 320, "sliding_window_pattern": 2},
    "mistral3": {"tie_word_embeddings": True},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_moe": {"num_experts": 12, "rope_theta": 1e4},
}


@pytest.mark.parametrize("kind", PUBLISHED)
def test_exports_have_the_names_that_each_tool_wants(tmp_path, kind):
    save = tiny.save_model if kind == "gpt2" else test_results.save
    model = save(tmp_path / "model", kind)
    settings = json.loads((model / "config.json").read_text()) | PUBLISHED[kind]
    settings.get("text_config", {}).update(PUBLISHED[kind])
    (model / "config.json").write_text(json.dumps(settings))
    targets = r"(?!.*(vision|visual)).*\.(c_attn|c_proj|[qv]_proj|in_proj_qkv|mlp\.down_proj)"
    result = with_adapter(model, tmp_path / "out", target_modules=targets, fan_in_fan_out=kind == "gpt2")
    ringlet("export", *result, "--format", "merged", "--output", tmp_path / "merged")
    expected = logits(tmp_path / "out")
    assert not torch.allclose(logits(model), expected, atol=0.05)
    assert test_results.shapes(tmp_path / "merged") == test_results.shapes(model)
    assert torch.allclose(logits(tmp_path / "merged"), expected, atol=1e-4)
    to_mlx = ["export", *result, "--format", "mlx", "--output", tmp_path / "mlx"]
    if kind == "gpt2":
        assert "Use --format merged" in refusal(*to_mlx)
    else:
        ringlet(*to_mlx)
        assert torch.allclose(mlx_logits(model, tmp_path / "mlx"), mlx_logits(tmp_path / "merged"), atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    "targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids="+".join
)
@pytest.mark.parametrize("kind", ["tied", "tied, but stored twice", "untied"])
def test_adapters_on_the_embedding_and_the_head(tmp_path, monkeypatch, kind, targets):
    monkeypatch.setattr(merging, "_PART", 1000)
    model = tiny.save_model(tmp_path / "model", "qwen3" if kind == "untied" else "llama")
    if "twice" in kind:
        tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        safetensors.torch.save_file(tensors, model / "model.safetensors")
    result = with_adapter(model, tmp_path / "out", target_modules=[*targets, "q_proj"])
    ringlet("export", *result, "--format", "merged", "--output", tmp_path / "merged")
    expected = logits(tmp_path / "out")
    assert torch.allclose(logits(tmp_path / "merged"), expected, atol=1e-4)
    to_mlx = ["export", *result, "--format", "mlx", "--output", tmp_path / "mlx"]
    if kind != "untied":
        assert "Use --format merged" in refusal(*to_mlx)
        assert torch.allclose(mlx_logits(tmp_path / "merged"), expected, atol=1e-3)
    else:
        ringlet(*to_mlx)
        assert torch.allclose(mlx_logits(model, tmp_path / "mlx"), expected, atol=1e-3)


def test_a_converter_that_is_missing_or_fails_is_explained_and_leaves_nothing(adapter, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    command = ["export", adapter, "--format", "gguf", "--output", tmp_path / "gguf"]
    assert "git clone" in refusal(*command)
    (tmp_path / "convert_hf_to_gguf.py").write_text("import absent_package")
    assert "'absent_package'\nInstall that with pip" in refusal(*command, "--llama-cpp", tmp_path)
    assert not list((tmp_path / "gguf").iterdir())
