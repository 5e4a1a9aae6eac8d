"""Weights that are streamed or in 4 bits give a plain transformers and peft loop's losses and gradients."""

import weakref

import pytest

from lab import needs_module

needs_module("torch", "transformers", "peft", "bitsandbytes")

import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

import ringlet  # noqa: E402
from ringlet.torch._stage import arithmetic, devices  # noqa: E402
from ringlet.torch._stage.hf import four_bits, head, language_model, quantizer  # noqa: E402
from ringlet.torch._stage.units import Pass  # noqa: E402
from tests.pipeline import jobs  # noqa: E402
from tests.pipeline.test_controls import save_adapter  # noqa: E402
from tests.pipeline.test_fast_paths import CPU, assert_close, examples, loaded, ours, plain  # noqa: E402


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(head, "SLICE", 1000)


def stream(model):
    for unit in range(len(model.units)):
        model.stream(unit, True)


@pytest.mark.parametrize("kind", jobs.SETTINGS)
def test_streamed_weights_give_the_plain_loss_and_gradients(tmp_path, kind):
    model, trained = loaded(folder := jobs.save_model(tmp_path, kind))
    expected = plain(folder, model, trained)
    stream(model)
    for fused, recompute in (False, 0), (model.layout.plain_head, 3):
        model.fused = fused
        assert_close(ours(model, trained, 20, Pass(recompute=recompute)), expected)
    matrices = [p for p in model.root.parameters() if p.ndim > 1 and not p.requires_grad]
    assert sum(p.untyped_storage().nbytes() > 4 for p in matrices) == (kind == "gpt2")  # its positions


def test_an_adapter_on_a_streamed_table_gets_the_tokens_own_ids(tmp_path):
    folder = jobs.save_model(tmp_path, "gemma3_text")
    model, trained = loaded(folder, lora_targets="embedding,head,q_proj")
    resident = ours(model, trained, 20)
    stream(model)
    assert_close(ours(model, trained, 20), resident)


def test_a_run_in_4_bits_starts_from_the_adapter_that_it_is_given(tmp_path):
    _, start = save_adapter(folder := jobs.save_model(tmp_path / "model", "llama", hidden_size=64), tmp_path)
    with (
        ringlet.join(size=1) as group,
        jobs.pipeline(group, folder, adapter=tmp_path, quantize="nf4") as pipe,
    ):
        torch.testing.assert_close(jobs.gathered(pipe), start)


@pytest.mark.parametrize("recompute", [0, 9])
@pytest.mark.parametrize("way", [arithmetic.BFLOAT16, arithmetic.EXACT], ids=str)
def test_two_layers_are_in_at_a_time_and_each_comes_once_each_way(tmp_path, monkeypatch, way, recompute):
    monkeypatch.setattr(language_model, "fastest", lambda device: way)
    jobs.save_model(tmp_path, "qwen3", num_hidden_layers=6)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path).bfloat16().save_pretrained(tmp_path)
    model, trained = loaded(tmp_path, "bfloat16")
    resident, store, maps, alive = ours(model, trained, 128), model.weights.store, [], []

    def read(tensor, read=store.read, **options):
        data = read(tensor, **options)
        if "up_proj" in tensor.name:
            maps.append(weakref.ref(data))
            alive.append(sum(each() is not None for each in maps))
        return data

    monkeypatch.setattr(store, "read", read)
    stream(model)
    assert_close(ours(model, trained, 128, Pass(recompute=recompute)), resident, 0.02)
    assert (len(maps), max(alive)) == (11, 2)


def test_a_file_that_changes_under_a_stream_is_named(tmp_path):
    model, trained = loaded(jobs.save_model(tmp_path, "llama"))
    stream(model)
    jobs.save_model(tmp_path, "llama", initializer_range=0.2)
    with pytest.raises(ringlet.RingletError, match=r"model\.safetensors was changed or replaced"):
        ours(model, trained, 128)


def by_bitsandbytes(folder, kind="nf4", nested=True):
    four_bits.library()
    settings = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def assert_as_bitsandbytes(model, trained, base):
    adapted = peft.get_peft_model(base, peft.LoraConfig(**model.adapters.config)).train()
    peft.set_peft_model_state_dict(adapted, {name: tensor.detach() for name, tensor in trained.items()})
    (loss := jobs.mean_loss(adapted, examples())).backward()
    found = {
        name.replace(".default", ""): p.grad for name, p in adapted.named_parameters() if p.requires_grad
    }
    expected = loss.item(), torch.cat([found[name].flatten() for name in sorted(found)])
    assert_close(ours(model, trained, 128), expected)
    stream(model)
    assert_close(ours(model, trained, 20, Pass(recompute=3)), expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_4_bits_give_the_loss_and_gradients_of_bitsandbytes(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("RINGLET_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(four_bits, "_TURN", 512)
    folder = jobs.save_model(tmp_path / "model", kind)
    model, trained = loaded(folder, convert=lambda weights: quantizer.quantized(weights, "0" * 64, print))
    assert_as_bitsandbytes(model, trained, by_bitsandbytes(folder))


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_a_checkpoint_of_bitsandbytes_loads_as_it_is(tmp_path, kind, nested):
    base = by_bitsandbytes(jobs.save_model(tmp_path / "whole", "qwen3"), kind, nested)
    base.save_pretrained(tmp_path / "packed")
    assert_as_bitsandbytes(*loaded(tmp_path / "packed"), base)
    with ringlet.join(size=1) as group, pytest.raises(ValueError, match="only the frozen layers under LoRA"):
        jobs.pipeline(group, tmp_path / "packed")


def test_only_what_is_not_kept_whole_is_quantised_again(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGLET_HOME", str(tmp_path / "home"))
    folder, made, quantize = jobs.save_model(tmp_path / "model", "llama"), [], four_bits.Packing.quantize
    monkeypatch.setattr(four_bits.Packing, "quantize", lambda *call: made.append(call) or quantize(*call))

    def loss():
        with ringlet.join(size=1) as group, jobs.pipeline(group, folder, lora_rank=4, quantize="nf4") as pipe:
            return pipe.evaluate()

    first = loss()
    assert first == pytest.approx(
        jobs.mean_loss(by_bitsandbytes(folder).train(), jobs.VALIDATION).item(), abs=1e-4
    )
    next(file for file in tmp_path.glob("home/models/*/*") if file.stat().st_size == 768).write_bytes(
        bytes(768)
    )
    assert (loss(), len(made)) == (pytest.approx(first), 4 * 7 + 1)


def test_a_process_over_its_limit_plans_for_less_and_then_saves_and_says_what_it_needs(tmp_path, caplog):
    folder, memory = jobs.save_model(tmp_path / "model", "llama"), devices.used(CPU) + (200 << 20)
    settings = {"lora_rank": 4, "checkpoint": tmp_path / "run"}
    with ringlet.join(size=1) as group, jobs.pipeline(group, folder, memory=memory, **settings) as pipe:
        next(steps := pipe.train(2))
        ballast = torch.ones(memory - devices.used(CPU) + (64 << 20), dtype=torch.uint8)
        with pytest.raises(ringlet.RingletError, match=r"would need .* and may use .* Step 1 is saved"):
            next(steps)
    del ballast
    assert "ran out of memory" in caplog.text
    with ringlet.join(size=1) as group, jobs.pipeline(group, folder, **settings) as pipe:
        assert [report.step for report in pipe.train(2)] == [2]
        assert [*pipe.losses.values()] == pytest.approx(jobs.reference(folder, 2, 4)[0], abs=1e-4)
