"""`--dry-run` shows what a run would train on and whether it fits, and a run's answers end."""

import json

import peft
import pytest
import safetensors.torch
from click.testing import CliRunner

from ringlet._cli import main
from tests.finetune import tiny
from tests.finetune.encoded import chat
from tests.finetune.hub import NAME, serving
from tests.finetune.plain import events, validation_loss


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


def run(*arguments):
    result = CliRunner().invoke(main, ["finetune", *map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return result


def test_it_shows_the_examples_and_the_plan_and_writes_nothing(model, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("id,ask,say\n" + "".join(f"{n},cat {n},dog\x1b {n}\n" for n in range(30)))
    (tmp_path / "b.csv").write_text("ask,say\nbird,sings\n")
    monkeypatch.setenv("RINGLET_HOME", str(tmp_path / "home"))
    options = [
        "--columns",
        "prompt=ask,completion=say",
        "--max-examples",
        9,
        "--validation",
        tmp_path / "b.csv",
    ]
    command = [model, tmp_path / "a.csv", *options, "--output", tmp_path / "out", "--dry-run"]
    result = run(*command)
    (counts,), examples = events(result.stdout, "data"), events(result.stdout, "example")
    assert (counts["training"], counts["validation"], len(examples)) == (9, 1, 3)
    assert examples[-1]["parts"] == [
        {"trained": False, "text": "<|start|>user\ncat 8<|end|>\n<|start|>assistant\n"},
        {"trained": True, "text": "dog\x1b 8<|end|>\n"},
    ]
    assert r"TRAINED | dog\x1b 8<|end|>\n" in result.stderr and "`ask` as prompt" in result.stderr
    assert len(events(result.stdout, "plan")) == 1 and events(result.stdout, "dry_run")[0]["fits"]

    (verdict,) = events(run(*command, "--memory", "10M").stdout, "dry_run")
    assert not verdict["fits"] and "of memory is missing" in verdict["reason"]
    assert {path.name for path in tmp_path.iterdir()} == {"a.csv", "b.csv"}


def test_it_downloads_only_the_header_of_the_weights(model, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(model)
        result = run(NAME, tiny.save_chats(tmp_path / "chats.jsonl", 8), "--dry-run")
    header = 8 + int.from_bytes((model / "model.safetensors").read_bytes()[:8], "little")
    assert events(result.stdout, "dry_run")[0]["fits"] and hub.weights_sent() <= header


def test_the_result_has_the_template_that_tools_were_trained_with(tmp_path):
    model, calls = tiny.save_model(tmp_path / "model"), tmp_path / "calls.jsonl"
    listing = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + tiny.CHATML
    tiny.tokenizer({"default": tiny.CHATML, "tool_use": listing}).save_pretrained(model)
    tools = [{"type": "function", "function": {"name": "sings"}}]
    calls.write_text("\n".join(json.dumps({"messages": chat(w, "dog"), "tools": tools}) for w in tiny.WORDS))
    run(model, calls, "--steps", 1, "--batch-size", 1, "--size", 1, "--output", out := tmp_path / "out")
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(out)
    trained = tokenizer.decode(json.loads((out / "validation.jsonl").read_text())["input_ids"])
    asked = tokenizer.apply_chat_template(chat("a"), tools=tools, tokenize=False)
    assert trained.startswith("sings<|start|>") and asked.startswith("sings<|start|>")


def with_untrained_end(folder):
    """Its row is that of the token before it, which greedy decoding would take in its place."""
    weights = safetensors.torch.load_file(tiny.save_model(folder) / "model.safetensors")
    rows = weights["model.embed_tokens.weight"]
    rows[2] = rows[1]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_plain_generate_stops_on_an_end_token_that_the_base_never_saw(tmp_path):
    model, chats, out = with_untrained_end(tmp_path / "model"), tmp_path / "chats.jsonl", tmp_path / "out"
    chats.write_text("\n".join(json.dumps({"messages": chat(word, "cat")}) for word in tiny.WORDS))
    command = model, chats, "--batch-size", 2, "--lr", 0.01, "--size", 1, "--output", out
    run(*command, "--steps", 1)
    last = events(run(*command, "--steps", 20).stdout, "validation")[-1]
    assert validation_loss(out) == pytest.approx(last["validation_loss"], abs=1e-4)

    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(out)
    tuned = peft.PeftModel.from_pretrained(tiny.transformers.AutoModelForCausalLM.from_pretrained(model), out)
    inputs = tokenizer.apply_chat_template(chat("dog"), add_generation_prompt=True, return_tensors="pt")
    answer = tuned.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "cat<|end|>"


def test_with_a_frozen_head_that_token_is_replaced_in_the_examples_and_the_result(tmp_path):
    model, chats = with_untrained_end(tmp_path / "model"), tiny.save_chats(tmp_path / "chats.jsonl", 8)
    options = ["--lora-targets", "all-linear", "--steps", 1, "--batch-size", 1, "--size", 1]
    run(model, chats, *options, "--output", out := tmp_path / "out")
    assert json.loads((out / "validation.jsonl").read_text())["labels"][-1] == 0
    assert 0 in tiny.transformers.GenerationConfig.from_pretrained(out).eos_token_id
    assert tiny.transformers.AutoTokenizer.from_pretrained(out).eos_token == "<|begin|>"
    # With all weights trained, it can be learnt.
    example = events(run(model, chats, "--full", "--dry-run").stdout, "example")[0]
    assert example["parts"][-1]["text"].endswith("<|end|>\n")
