"""Each fast path gives a plain transformers and peft loop's losses and gradients, or is not taken."""

import logging
import random

import pytest

from lab import needs_module

needs_module("torch", "transformers", "peft")

import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import ringlet  # noqa: E402
from ringlet._models.config import configure  # noqa: E402
from ringlet._pipeline.planning import packing  # noqa: E402
from ringlet._recipe import Recipe  # noqa: E402
from ringlet.torch._stage import arithmetic, compiler, devices, trial  # noqa: E402
from ringlet.torch._stage.hf import attention, blocked_attention, costs, language_model  # noqa: E402
from ringlet.torch._stage.hf.objectives import next_token  # noqa: E402
from ringlet.torch._stage.hf.self_check import verified_layout  # noqa: E402
from ringlet.torch._stage.units import Pass  # noqa: E402
from ringlet.torch._stage.weights import of_language_model  # noqa: E402
from tests.pipeline import jobs  # noqa: E402

CPU = torch.device("cpu")
# Their layers carry a convolution's or a recurrence's state from one token to the next.
STATEFUL = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen3_5_text": {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 10,
}
PACKED = {
    **{kind: {} for kind in jobs.SETTINGS},
    "mistral": {"sliding_window": 5},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 10},
    "qwen3_moe": {"head_dim": 8, "moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2},
}


def examples(lengths=(12, 3, 7, 9, 2, 11)):
    random = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, jobs.VOCABULARY, (1, length), generator=random) for length in lengths]
    return [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(ids.shape[1]) < 1, -100)} for ids in rows
    ]


def loaded(folder, dtype="float32", device=CPU, convert=lambda weights: weights, **settings):
    """With adapters that are not at zero, so that each has a gradient."""
    weights = convert(of_language_model(folder, verified_layout))
    recipe = Recipe(lora_rank=4, dtype=dtype, **settings)
    model = language_model.LanguageModel(
        configure(weights.config), verified_layout(weights.config), weights, recipe, device
    )
    random, trained = torch.Generator().manual_seed(1), {}

    def read(name):
        value = model.initial(name)
        return 0.1 * torch.randn(value.shape, generator=random) if "lora_B" in name else value

    for number, unit in enumerate(model.units):
        trained |= {n: t for n, t in model.load(number, unit.slots, read).items() if t.requires_grad}
    return model, trained


def one_pass(model, given, capacity, how=Pass()):  # noqa: B008
    pieces = model.pieces([model.prepare(batch) for batch in given])
    scale, loss = 1 / sum(piece.count for piece in pieces), 0
    for batch in model.join(pieces, capacity):
        hidden = model.forward(range(len(model.units) - 1), batch.inputs, batch, how)
        loss += scale * next_token(model, hidden, batch, how, scale)
    return loss


def ours(model, trained, capacity, how=Pass()):  # noqa: B008
    for tensor in trained.values():
        tensor.grad = None
    loss = one_pass(model, examples(), capacity, how)
    return loss.item(), torch.cat([trained[name].grad.flatten() for name in sorted(trained)])


def plain(folder, model, trained):
    """An example at a time, in float32."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    adapted = peft.get_peft_model(base, peft.LoraConfig(**model.adapters.config))
    peft.set_peft_model_state_dict(adapted, {name: tensor.detach() for name, tensor in trained.items()})
    (loss := jobs.mean_loss(adapted, examples())).backward()
    found = {
        name.replace(".default", ""): p.grad for name, p in adapted.named_parameters() if p.requires_grad
    }
    return loss.item(), torch.cat([found[name].flatten() for name in sorted(found)])


def assert_close(found, expected, tolerance=1e-4):
    assert found[0] == pytest.approx(expected[0], abs=tolerance)
    assert (found[1] - expected[1]).norm() <= tolerance * expected[1].norm()


@pytest.mark.parametrize("kind", [*PACKED, *STATEFUL])
def test_any_packing_gives_the_loss_and_the_gradients_of_one_example_at_a_time(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(blocked_attention, "BLOCK", 5)
    model, trained = loaded(folder := jobs.save_model(tmp_path, kind, **(PACKED | STATEFUL)[kind]))
    assert model.layout.packs == (kind in PACKED)
    assert model.layout.plain_head == (kind != "gemma3_text")
    expected = plain(folder, model, trained)
    assert_close(ours(model, trained, 128), expected)
    model.kernel, model.fused = attention.blocked, model.layout.plain_head
    for capacity, recompute in (1, 0), (20, 3), (128, 0):
        assert_close(ours(model, trained, capacity, Pass(recompute=recompute)), expected)


@pytest.mark.parametrize("way", [arithmetic.BFLOAT16, arithmetic.FLOAT16, arithmetic.EXACT], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
def test_weights_stay_in_16_bits_under_each_arithmetic(tmp_path, monkeypatch, kind, way):
    """The choice is dictated, as one machine has only one fastest way."""
    monkeypatch.setattr(language_model, "fastest", lambda device: way)
    monkeypatch.setattr("ringlet.torch._stage.hf.head.SLICE", 1000)
    base = transformers.AutoModelForCausalLM.from_pretrained(jobs.save_model(tmp_path, kind))
    base.bfloat16().save_pretrained(tmp_path)
    model, trained = loaded(tmp_path, "bfloat16")
    model.kernel, model.fused = attention.blocked, model.layout.plain_head
    tolerance = {arithmetic.BFLOAT16: 0.06, arithmetic.FLOAT16: 0.005, arithmetic.EXACT: 1e-4}[way]
    tolerance = max(tolerance, 0.02 * (kind == "gemma3_text"))  # It scales its embeddings in their own type.
    for recompute in 0, 3:
        assert_close(
            ours(model, trained, 128, Pass(recompute=recompute)), plain(tmp_path, model, trained), tolerance
        )
    matrices = [
        p
        for p in model.root.get_submodule(model.layout.layers).parameters()
        if p.ndim > 1 and not p.requires_grad
    ]
    assert {p.dtype for p in (*matrices, model.head.weight)} == {torch.bfloat16}


def test_no_example_is_lost_or_padded_much():
    chance = random.Random(0)
    for capacity in 128, 512, 4096:
        lengths = [chance.randint(20, 480) for _ in range(32)]
        packs = [[lengths[n] for n in pack] for pack in packing.end_to_end(lengths, capacity)]
        assert sorted(length for pack in packs for length in pack) == sorted(lengths)
        assert all(sum(pack) <= capacity or len(pack) == 1 for pack in packs)
        assert sum(packing.rounded(sum(pack)) for pack in packs) < 1.04 * sum(lengths)
        rows = [[lengths[n] for n in group] for group in packing.in_rows(lengths, capacity)]
        assert sorted(length for group in rows for length in group) == sorted(lengths)
        assert sum(max(group) * len(group) for group in rows) < 1.1 * sum(lengths)


def test_padding_that_comes_first_is_kept(tmp_path):
    """GPT-2's positions count it."""
    model, _ = loaded(folder := jobs.save_model(tmp_path, "gpt2"))
    ids, mask = torch.arange(5, 17).view(2, 6), torch.tensor([[1] * 6, [0] * 2 + [1] * 4])
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(torch.arange(6) < 3, -100)}
    for tensor in model.root.parameters():
        tensor.data.mul_(not tensor.requires_grad)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(**batch).loss
    assert one_pass(model, [batch], 128).item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("kernel", [attention.in_turn, attention.blocked])
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_a_pass_never_reads_a_value_back_from_the_device(tmp_path, kind, kernel):
    """Tensors on the meta device have no values, so any read of one raises."""
    model, trained = loaded(jobs.save_model(tmp_path, kind), device=torch.device("meta"))
    model.kernel, model.fused = kernel, model.layout.plain_head
    loss = one_pass(model, examples(), 20, Pass(recompute=2))
    assert all(tensor.grad is not None for tensor in trained.values())
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


def test_a_packed_step_makes_a_tenth_of_the_calls_of_a_plain_loop(tmp_path):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    model, _ = loaded(folder := jobs.save_model(tmp_path, "qwen3", num_hidden_layers=6))
    base, step = transformers.AutoModelForCausalLM.from_pretrained(folder), examples(range(5, 21))
    adapted = peft.get_peft_model(base, peft.LoraConfig(**model.adapters.config))
    with Count() as packed:
        one_pass(model, step, 256)
    with Count() as in_turn:
        jobs.mean_loss(adapted, step).backward()
    assert packed.calls < in_turn.calls / 10


def test_a_path_that_is_wrong_or_fails_is_not_taken(monkeypatch):
    def sees_the_whole_pack(query, key, value, pack, scale):
        return attention.in_turn(query, key, value, attention.Pack.of(None, [query.shape[2]], CPU), scale)

    config = transformers.LlamaConfig(hidden_size=32, num_attention_heads=4)
    # On this clock whatever runs later takes less time, so only its results can rule a path out.
    monkeypatch.setattr(devices, "clock", lambda device, ticks=iter(range(10**6)): -1 / (1 + next(ticks)))  # noqa: B008
    right = attention.blocked
    for kernel in right, sees_the_whole_pack, attention.variable_length:  # The last needs CUDA.
        monkeypatch.setattr(attention, "blocked", kernel)
        taken = attention.fastest(config, 20, torch.float32, CPU)
        assert taken is (right if kernel is right else attention.in_turn)
    assert not trial.gain(
        "NaN", lambda: [torch.ones(1)], lambda: [torch.ones(1) * torch.nan], CPU, exact=False
    )


def test_a_sample_is_continued_from_its_cache_past_a_sliding_window(tmp_path):
    folder = jobs.save_model(tmp_path, "gemma3_text")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = base.generate(
        torch.tensor([jobs.PROMPT]), max_new_tokens=9, do_sample=False, eos_token_id=None
    )
    with ringlet.join(size=1) as group, jobs.pipeline(group, folder, lora_rank=4) as pipe:
        widths, layer = [], pipe._model.root.model.layers[0].mlp
        layer.register_forward_hook(lambda module, args, output: widths.append(output.shape[1]))
        assert pipe.generate(jobs.PROMPT, 9) == expected[0, 3:].tolist()
    assert widths == [3] + [1] * 8


def test_a_short_run_compiles_nothing_and_a_long_one_works_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    model, trained = loaded(folder := jobs.save_model(tmp_path, "llama"))
    (batch,) = model.join(model.pieces([model.prepare(each) for each in examples()]), 128)
    assert not list(costs.compiling(model, range(6), batch, 2 * compiler.COLD_SECONDS))
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no-such-compiler"),)}):
        said = list(costs.compiling(model, range(6), batch, 1e6))
    assert said[-1] == "Compiled layers do not work here."
    assert_close(ours(model, trained, 128), plain(folder, model, trained))


@pytest.mark.skipif(not compiler._EAGER_BACKWARD, reason="this release of torch cannot be told so")
def test_a_compiler_that_is_ended_in_the_backward_pass_logs_no_traceback(monkeypatch, caplog):
    from torch._dynamo.backends.common import aot_autograd

    def ended(graph, inputs):
        raise RuntimeError("the compiler was ended")

    torch.compiler.reset()
    real, backend = torch.compile, aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=ended)
    monkeypatch.setattr(
        torch, "compile", lambda run, mode, dynamic: real(run, backend=backend, dynamic=dynamic)
    )
    monkeypatch.setattr(logging.getLogger("torch._functorch"), "handlers", [caplog.handler])
    layers, x = compiler.Compiler(torch.device("cpu"), True), torch.ones(6, 4, requires_grad=True)
    path = trial.with_gradients(lambda: layers.run("kind", lambda x: x.sum(0, keepdim=True).sin(), x), [x])
    assert layers.prove("kind", path) == "Compiled layers do not work here."
    assert not [record for record in caplog.records if record.exc_info]


def test_compiled_layers_share_one_graph_and_give_the_plain_results(tmp_path, monkeypatch):
    """Through all of torch.compile but the making of C++, which takes a minute and is left to the trial."""
    torch.compiler.reset()
    real, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        torch, "compile", lambda forward, mode, dynamic: real(forward, backend=backend, dynamic=dynamic)
    )
    monkeypatch.setattr(compiler, "LEAST_GAIN", 1e-9)
    model, trained = loaded(folder := jobs.save_model(tmp_path, "qwen3"))
    model.kernel = attention.blocked
    (batch,) = model.join(model.pieces([model.prepare(each) for each in examples()]), 128)
    said = list(costs.compiling(model, range(6), batch, 1e6))
    assert said[-1].endswith("times as fast.")
    for_one_layer = len(graphs)
    for capacity, recompute in (128, 0), (20, 3):
        assert_close(ours(model, trained, capacity, Pass(recompute=recompute)), plain(folder, model, trained))
    assert len(graphs) == for_one_layer > 0
