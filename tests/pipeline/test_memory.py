"""Weights that are streamed or in 4 bits give a plain transformers and peft loop's losses and gradients."""

import weakref

import pytest

from lab import needs_module

needs_module("torch", "transformers", "peft")

import transformers  # noqa: E402

from ringlet import RingletError  # noqa: E402
from ringlet.torch._stage import arithmetic  # noqa: E402
from ringlet.torch._stage.hf import head, language_model  # noqa: E402
from ringlet.torch._stage.units import Pass  # noqa: E402
from tests.pipeline import jobs  # noqa: E402
from tests.pipeline.test_fast_paths import assert_close, loaded, ours, plain  # noqa: E402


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
    for model.fused, recompute in (False, 0), (model.layout.plain_head, 3):
        assert_close(ours(model, trained, 20, Pass(recompute=recompute)), expected)
    matrices = [p for p in model.root.parameters() if p.ndim > 1 and not p.requires_grad]
    assert sum(p.untyped_storage().nbytes() > 4 for p in matrices) == (kind == "gpt2")  # its positions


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
    with pytest.raises(RingletError, match=r"model\.safetensors was changed or replaced"):
        ours(model, trained, 128)
