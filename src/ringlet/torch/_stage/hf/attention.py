"""Attention for examples that are packed end to end, each of which sees only itself.

It is registered with transformers, whose models hand a `Pack` from their mask function to their attention.
Outside `packed`, both are transformers' own for `sdpa`.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ringlet._extras import require
from ringlet.torch._stage import devices, trial
from ringlet.torch._stage.hf.blocked_attention import blocked_attention

NAME = "ringlet"
# The examples that kernels are tried on are this long at most, and have this many tokens in all.
TRIED_TOKENS = {"cpu": 384, "cuda": 4096}

# From queries, keys and values of shape [1, heads, tokens, width], and a scale,
# to [1, tokens, heads, width].
Kernel = Callable[[Tensor, Tensor, Tensor, "Pack", float], Tensor]


@dataclasses.dataclass(frozen=True)
class Pack:
    kernel: Kernel
    #: Of the examples, on the host. Where each starts, on the device.
    lengths: Tensor
    starts: Tensor
    #: For one example that is being continued: each layer's keys and values so far, and their number.
    cache: dict[Any, tuple[Tensor, Tensor]] | None = None
    past: int = 0
    #: For each example, if any needs more than causality, as one that outgrows a sliding window does.
    masks: Sequence[Tensor | None] = ()

    @classmethod
    def of(cls, kernel: Kernel, lengths: Sequence[int], device: torch.device, **rest: Any) -> "Pack":
        spare = [0] * (-len(lengths) % 16)  # Empty examples keep the shapes few.
        starts = torch.tensor([0, *itertools.accumulate([*lengths, *spare])], dtype=torch.int32)
        return cls(kernel, torch.tensor([*lengths, *spare]), devices.to_device(starts, device), **rest)

    @property
    def sizes(self) -> list[int]:
        return [length for length in self.lengths.tolist() if length]


_current: ContextVar[Pack | None] = ContextVar("pack", default=None)


def install(model: Any) -> None:
    """Raises `ValueError` unless the model would use `sdpa`."""
    transformers = require("transformers", "finetune")
    plain = transformers.AttentionInterface()["sdpa"], transformers.AttentionMaskInterface()["sdpa"]
    if (config := model.config.get_text_config())._attn_implementation != "sdpa":
        raise ValueError("it has an attention of its own")
    transformers.AttentionInterface.register(NAME, functools.partial(_attend, plain[0]))
    transformers.AttentionMaskInterface.register(NAME, functools.partial(_mask, plain[1]))
    config._attn_implementation = NAME


@contextlib.contextmanager
def packed(pack: Pack | None) -> Iterator[None]:
    token = _current.set(pack)
    try:
        yield
    finally:
        _current.reset(token)


def in_turn(
    query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float, dropout: float = 0
) -> Tensor:
    """The plain kernel."""
    if not query.is_cpu or torch.__version__ < "2.9":  # Not all of their kernels share keys among heads.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    parts = ([each] if pack.past else torch.split(each, pack.sizes, 2) for each in (query, key, value))
    attend = functools.partial(functional.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    examples = zip(*parts, pack.masks or itertools.repeat(None), strict=False)
    outputs = [attend(q, k, v, mask, dropout, mask is None) for q, k, v, mask in examples]
    return torch.cat(outputs, 2).transpose(1, 2).contiguous()


def blocked(query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float) -> Tensor:
    return blocked_attention(query[0], key[0], value[0], pack.lengths, scale)[None]  # type: ignore[no-any-return]


def variable_length(query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    rows, most = [each[0].transpose(0, 1) for each in (query, key, value)], query.shape[2]
    spans = pack.starts, pack.starts, most, most
    return varlen_attn(*rows, *spans, scale=scale, window_size=(-1, 0), enable_gqa=True)[None]  # type: ignore[arg-type,call-overload,return-value,misc,unused-ignore]


def fastest(config: Any, length: int, dtype: torch.dtype, device: torch.device) -> Kernel:
    """For examples of about `length` tokens."""
    if (fast := {"cpu": blocked, "cuda": variable_length}.get(device.type)) is None:
        return in_turn
    heads, total = config.num_attention_heads, TRIED_TOKENS[device.type]
    width, length = getattr(config, "head_dim", None) or config.hidden_size // heads, min(length, total)
    lengths = [length] * (total // length) + [5]
    shared = getattr(config, "num_key_value_heads", None) or heads
    query, key, value = inputs = [
        torch.randn(1, count, sum(lengths), width, dtype=dtype, device=device, requires_grad=True)
        for count in (heads, shared, shared)
    ]
    pack = Pack.of(in_turn, lengths, device)
    plain, tried = (
        trial.with_gradients(functools.partial(k, query, key, value, pack, width**-0.5), inputs)
        for k in (in_turn, fast)
    )
    gain = trial.gain(in_words(fast), plain, tried, device, exact=dtype == torch.float32)
    return fast if gain > 1.1 else in_turn


def in_words(kernel: Kernel) -> str:
    return "" if kernel is in_turn else f"{kernel.__name__.replace('_', '-')} attention"


def _mask(plain: Callable[..., Any], **given: Any) -> Any:
    if (pack := _current.get()) is None:
        return plain(**given)
    window, causal = given.get("local_size"), given.get("allow_is_causal_skip", True) and not pack.past

    def mask(length: int) -> Any:
        if causal and length <= (window or length):
            return None
        own = {"batch_size": 1, "q_length": length, "kv_length": pack.past + length, "q_offset": pack.past}
        return plain(**given | own | {"attention_mask": None, "allow_is_causal_skip": False})

    masks = [mask(length) for length in pack.sizes]
    return dataclasses.replace(pack, masks=masks if any(each is not None for each in masks) else ())


def _attend(
    plain: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **given: Any,
) -> Any:
    if not isinstance(pack := attention_mask, Pack):
        return plain(module, query, key, value, attention_mask, **given)
    scale, dropout = given.get("scaling") or query.shape[-1] ** -0.5, given.get("dropout", 0)
    if pack.cache is not None:
        if module in pack.cache:
            key, value = (torch.cat(pair, 2) for pair in zip(pack.cache[module], (key, value), strict=True))
        pack.cache[module] = key, value
    unusual = pack.masks or dropout or query.shape[-1] != value.shape[-1] or query.shape[-1] > 256
    if unusual or pack.kernel is in_turn or not query.dtype == key.dtype == value.dtype:
        plainly = torch.compiler.disable(in_turn) if torch.compiler.is_compiling() else in_turn  # type: ignore[no-untyped-call]
        return plainly(query, key, value, pack, scale, dropout), None
    return pack.kernel(query, key, value, pack, scale), None
