"""Finding out whether an architecture can be split, by comparing a narrow copy of it with its own pieces.

Some models repeat layers, change their own weights as they run, or add a routing loss. A list of
such models would be out of date with the next release of transformers, so each is tried instead.
"""

import contextlib
import functools
import json
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ringlet._models.config import Unsupported, configure
from ringlet._recipe import Recipe
from ringlet._text import printable
from ringlet.torch._stage import devices, profile
from ringlet.torch._stage.hf import architecture
from ringlet.torch._stage.hf.batches import IGNORED
from ringlet.torch._stage.hf.cuts import Layout
from ringlet.torch._stage.hf.language_model import LanguageModel
from ringlet.torch._stage.hf.narrowing import narrow_copies
from ringlet.torch._stage.hf.objectives import next_token
from ringlet.torch._stage.hf.tracing import Trace
from ringlet.torch._stage.units import Pass
from ringlet.torch._stage.weights import Weights

CPU = torch.device("cpu")
TOLERANCE = 2e-3
MOST_PARAMETERS = 40_000_000
# A setting that the copy has kept at its full size can make one run of it take gigabytes.
MOST_KEPT_BYTES = 256 << 20


def verified_layout(settings: dict[str, Any]) -> Layout:
    """Raises `Unsupported` unless the model, cut after every unit, gives the whole's loss and gradients."""
    return _verified(json.dumps(settings))


@functools.lru_cache(maxsize=1)  # The command asks before it downloads anything, and its pipeline asks again.
def _verified(settings: str) -> Layout:
    config = configure(json.loads(settings))
    if getattr(config.get_text_config(), "layerdrop", 0):
        raise Unsupported(config.model_type, "it skips layers at random. Set layerdrop to 0 in config.json")
    failure: Exception | None = None
    with devices.using(CPU), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        for narrow_copy in narrow_copies(config):
            try:
                small = narrow_copy()
                whole = _Whole(small)
            except Unsupported:
                raise
            except Exception as error:
                failure = failure or error
                continue
            with contextlib.suppress(Exception):  # It is then padded, which is tried below.
                if not _compare(small, whole, packed := replace(whole.layout, packs=True)):
                    return packed
            try:
                difference = _compare(small, whole, whole.layout)
            except Exception as error:
                reason = (
                    "it does not run when it is cut between its layers, which may share more than their "
                    f"output ({_brief(error)})"
                )
                raise Unsupported(config.model_type, reason) from error
            if difference:
                raise Unsupported(config.model_type, difference)
            return whole.layout
    assert failure is not None
    reason = f"no small copy of it runs, so a split cannot be checked ({_brief(failure)})"
    raise Unsupported(config.model_type, reason) from failure


class _Whole(Weights):
    """An untouched model with random weights, and one run of it. It is the pieces' source of weights."""

    def __init__(self, config: Any) -> None:
        size = sum(p.numel() for p in architecture.build(config, torch.float32, empty=True).parameters())
        if size > MOST_PARAMETERS:
            raise ValueError(f"it would have {size / 1e6:.0f}M parameters")
        torch.default_generator.manual_seed(0)
        model = architecture.build(config, torch.float32, empty=False).requires_grad_()
        model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"  # The default, with no warning.
        parameters = dict(model.named_parameters())
        for parameter in parameters.values():  # A gate that starts at zero would hide what passes through it.
            parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
        self._tensors: dict[str, Tensor] = {name: each.clone() for name, each in model.state_dict().items()}
        super().__init__({}, {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}, "")
        ids = torch.randint(3, model.get_input_embeddings().num_embeddings, (2, 6))
        mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
        self.batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORED)}
        self.training = self._probe(model, ids)

        trace = Trace(model)
        head, made = model.get_output_embeddings(), []
        head.register_forward_hook(lambda module, args, logits: made.append(logits.clone()))
        with profile.keeping(MOST_KEPT_BYTES):
            output = model.train(self.training)(**self.batch, use_cache=False)
        self.loss = output.loss
        plain = type(head) is nn.Linear and len(made) == 1 and torch.equal(made[0], output.logits)
        self.layout = replace(trace.layout(self.loss), plain_head=plain)
        found = torch.autograd.grad(self.loss, list(parameters.values()), allow_unused=True)
        self.gradients = {name: g for name, g in zip(parameters, found, strict=True) if g is not None}

    @torch.no_grad()
    def _probe(self, model: Any, ids: Tensor) -> bool:
        """Refuse what no split could train. Returns whether runs in training mode can be compared."""
        changed, kind = ids.clone(), model.config.model_type
        changed[0, -1] = 0
        logits = [model.eval()(input_ids=each, use_cache=False).logits[0, :-1] for each in (ids, changed)]
        if not torch.allclose(logits[0], logits[1], atol=1e-4):
            raise Unsupported(kind, "it looks at later tokens, so it is not a causal model")
        self._require_unchanged(model)
        losses = [model.train()(**self.batch, use_cache=False).loss for _ in range(2)]
        self._require_unchanged(model)
        return torch.equal(*losses)

    def _require_unchanged(self, model: Any) -> None:
        for name, tensor in model.state_dict().items():
            if not torch.equal(tensor, self._tensors[name]):
                raise Unsupported(model.config.model_type, f"running it changes {name}")

    def read(self, name: str, *, mapped: bool = False) -> Tensor:
        return self._tensors[name].clone()


def _compare(config: Any, whole: _Whole, layout: Layout) -> str:
    """How the pieces differ from the whole, if they do. Each runs while no other is loaded."""
    model = LanguageModel(config, layout, whole, Recipe(lora_rank=None), CPU)
    model.root.train(whole.training)
    batch, last, embedded = model.prepare(whole.batch), len(model.units) - 1, []
    if layout.packs:
        (batch,) = model.join(model.pieces([batch]), whole.batch["input_ids"].numel())
        model.root.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[-1]))
    hidden, pieces = batch.inputs, []
    for unit in range(last + 1):
        held = {0, last} if model.tied and unit in (0, last) else {unit}
        for each in held:
            pieces.append(model.load(each, model.units[each].slots, model.initial))
        if unit < last:
            hidden = model.forward(range(unit, unit + 1), hidden, batch, Pass())
        elif layout.packs and _leaks(embedded[0], hidden, batch.lengths[0]):
            return "one example sees another"
        else:
            loss = next_token(model, hidden, batch, Pass(), 1 / batch.count) / batch.count
        for each in held:
            model.unload(each)
    if not torch.allclose(loss, whole.loss, rtol=1e-5, atol=1e-5):
        return (
            "cut between its layers it gives another loss than when whole. Its layers may share more than "
            "their output, or its loss may have another term than cross-entropy"
        )
    floor = 1e-3 * max(float(gradient.norm()) for gradient in whole.gradients.values())
    for name, expected in whole.gradients.items():
        parts = [piece[name].grad for piece in pieces if name in piece]
        found = sum(part for part in parts if part is not None)
        if not (expected - found).norm() <= TOLERANCE * max(float(expected.norm()), floor):
            return f"cut between its layers it gives another gradient for {name} than when whole"
    return ""


def _leaks(embedded: Tensor, hidden: Tensor, length: int) -> bool:
    """A convolution or a recurrent state may carry too little over for the loss to show it."""
    later = hidden[0, length:]
    (gradient,) = torch.autograd.grad(later, embedded, torch.randn_like(later), retain_graph=True)
    return bool(gradient[0, :length].any())


def _brief(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0])
