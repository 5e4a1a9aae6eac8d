"""Causal attention within each example of a pack, as matrix products on blocks of queries.

On a CPU, torch's fused kernel gains little from bfloat16, and plain products gain all of it. These are
operators, so that a compiled layer calls them whole. The backward pass makes the scores again.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Of queries. With more, too much of the work is masked away.
BLOCK = 128


@torch.library.custom_op("ringlet::blocked_attention", mutates_args=())
def blocked_attention(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """From [heads, tokens, width] to [tokens, heads, width]. Keys and values may have fewer heads."""
    queries = _grouped(query, key) * scale
    outputs = [weights @ value[:, seen] for _, seen, _, weights in _blocks(queries, key, lengths)]
    return _ungrouped(torch.cat(outputs, 1), query)


@torch.library.custom_op("ringlet::blocked_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    queries, gradient = _grouped(query, key) * scale, _grouped(gradient.transpose(0, 1), key)
    of_queries, of_keys, of_values = [], key.new_zeros(key.shape), value.new_zeros(value.shape)
    for rows, seen, keys, weights in _blocks(queries, key, lengths):
        arrived = gradient[:, rows].contiguous()
        of_weights = arrived @ value[:, seen].mT
        of_scores = torch.ops.aten._softmax_backward_data(of_weights, weights, -1, weights.dtype)
        of_queries.append(of_scores @ keys)
        of_keys[:, seen].add_(of_scores.mT @ queries[:, rows])
        of_values[:, seen].add_(weights.mT @ arrived)
    return _ungrouped(torch.cat(of_queries, 1), query).mul_(scale), of_keys, of_values


def _blocks(queries: Tensor, key: Tensor, lengths: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Each block's rows, the tokens that they see, those tokens' keys, and the weights on them."""
    group = queries.shape[1] // key.shape[1]
    future = queries.new_full((BLOCK, BLOCK), -torch.inf).triu(1).repeat_interleave(group, 0)
    for start, stop in itertools.pairwise([0, *itertools.accumulate(filter(None, lengths.tolist()))]):
        # The weights do not depend on what the keys have in common, which would use up the scores' few bits.
        keys = key[:, start:stop]
        keys = keys - keys.mean(1, keepdim=True)
        for first in range(start, stop, BLOCK):
            count = min(BLOCK, stop - first)
            rows, seen = slice(first * group, (first + count) * group), keys[:, : first + count - start]
            scores = queries[:, rows] @ seen.mT
            scores[:, :, -count:].add_(future[: count * group, :count])
            yield rows, slice(start, first + count), seen, scores.softmax(-1)


def _grouped(heads: Tensor, key: Tensor) -> Tensor:
    """For each head of keys, the rows of all heads that share it, token by token."""
    return torch.unflatten(heads, 0, (len(key), -1)).transpose(1, 2).flatten(1, 2)


def _ungrouped(rows: Tensor, query: Tensor) -> Tensor:
    return torch.unflatten(rows, 1, (query.shape[1], -1)).transpose(0, 1).contiguous().flatten(1, 2)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.scale = inputs[-1]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_query, of_key, of_value = _backward(gradient, *ctx.saved_tensors, ctx.scale)
    return of_query.transpose(0, 1), of_key, of_value, None, None


def _by_token(query: Tensor) -> Tensor:
    return query.new_empty(query.transpose(0, 1).shape)


blocked_attention.register_autograd(_gradients, setup_context=_keep)
blocked_attention.register_fake(lambda query, *_: _by_token(query))
_backward.register_fake(lambda _, query, *rest: (_by_token(query), *(x.new_empty(x.shape) for x in rest[:2])))
