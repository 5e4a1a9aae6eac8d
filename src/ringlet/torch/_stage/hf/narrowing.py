"""Narrow copies of a model's configuration. Their depth stays, as layers differ by their number."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from ringlet.torch._stage.hf.architecture import is_a_chance

# The largest value that a copy has of each setting. Nothing else depends on these.
_FREE_SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 64),
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "dff"), 32),
    **dict.fromkeys(("intermediate_size_mlp", "shared_intermediate_size"), 32),
    **dict.fromkeys(("moe_intermediate_size", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 8),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank"), 16),
    # Linear attention and state-space layers keep a matrix for each head and position.
    **dict.fromkeys(("linear_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_heads", "linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("state_size", "ssm_state_size", "mamba_d_state", "chunk_size", "mamba_chunk_size"), 4),
}
_FEW_EXPERTS = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "n_group", "topk_group"), 2),
}
_NARROW_HEADS = {
    **dict.fromkeys(("head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"), 16),
    "qk_head_dim": 32,
    "rotary_dim": 8,
}
# Text never reaches a tower for images or sound.
_TOWERS = {"depth": 1, "embed_dim": 32, "out_hidden_size": 32}
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "num_kv_heads")

Caps = dict[str, int]


def narrow_copies(config: Any) -> Iterator[Callable[[], Any]]:
    """Narrowest first. Widths depend on each other in ways that differ by architecture, so some fail."""
    yield lambda: _copy(config, lambda part: _fewer_heads(part, 16) | _NARROW_HEADS | _FEW_EXPERTS)
    yield lambda: _copy(config, lambda part: _fewer_heads(part, None) | _FEW_EXPERTS)
    yield lambda: _copy(config, lambda part: _fewer_heads(part, None))
    yield lambda: _copy(config, lambda part: {})


def _copy(config: Any, caps_for: Callable[[Any], Caps]) -> Any:
    """It has no dropout, so that two runs of it can be compared."""
    small = copy.deepcopy(config)
    text = small.get_text_config()
    for part in (small, *filter(None, (getattr(small, name, None) for name in small.sub_configs))):
        if by_layer := part.to_dict().get("per_layer_config"):
            part.per_layer_config = None  # Until then, a setting that differs by layer cannot be read.
        caps = _FREE_SIZES | caps_for(part) | ({} if part is small or part is text else _TOWERS)
        for name, largest in caps.items():
            if not isinstance(getattr(type(part), name, None), property) and hasattr(part, name):
                setattr(part, name, _capped(getattr(part, name), largest))
        for name, value in list(vars(part).items()):
            if name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
                setattr(part, name, 1)
            elif is_a_chance(name, value):
                setattr(part, name, 0.0)
        if by_layer:
            part.per_layer_config = {
                layer: {name: _capped(value, caps.get(name)) for name, value in settings.items()}
                for layer, settings in by_layer.items()
            }
    return small


def _fewer_heads(config: Any, width: int | None) -> Caps:
    heads, hidden = getattr(config, "num_attention_heads", None), getattr(config, "hidden_size", None)
    if not isinstance(hidden, int):
        return {}
    narrow = min(heads, 2) * min(hidden // heads, width or hidden) if isinstance(heads, int) else 32
    # OPT projects its embedding only if the two widths differ.
    same = getattr(config, "word_embed_proj_dim", None) == hidden
    caps = {"hidden_size": narrow, "word_embed_proj_dim": narrow if same else narrow // 2}
    return caps | dict.fromkeys(_HEAD_COUNTS, 2) | _fewer_state_space_heads(config, narrow)


def _fewer_state_space_heads(config: Any, hidden: int) -> Caps:
    """Their widths must add up to a multiple of the hidden size."""
    if hasattr(config, "mamba_n_heads"):
        inner = int(config.mamba_expand * hidden)
        return {"mamba_d_ssm": inner, "mamba_d_head": 8, "mamba_n_heads": inner // 8, "mamba_n_groups": 1}
    if hasattr(config, "mamba_num_heads"):
        return {"mamba_head_dim": 8, "mamba_num_heads": 4, "n_groups": 1}
    if hasattr(config, "expand") and hasattr(config, "num_heads"):
        return {"num_heads": int(config.expand * hidden) // 16, "n_groups": 1}
    return {"lru_width": hidden}


def _capped(value: Any, largest: int | None) -> Any:
    if largest is not None and isinstance(value, list):
        return [_capped(each, largest) for each in value]
    return min(value, largest) if largest is not None and isinstance(value, int) else value
