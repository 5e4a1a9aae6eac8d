"""Activations in 16 or 8 bits."""

import pytest

from lab import needs_module

needs_module("torch")

import torch  # noqa: E402

import ringlet  # noqa: E402
from ringlet.torch._stage.encoding import decode, encode  # noqa: E402


def carried(x, form):
    tensor, wants_gradient = decode(*encode(x, form, x.requires_grad), "laptop")
    assert wants_gradient == x.requires_grad
    return tensor


@pytest.mark.parametrize("shape", [(2, 9, 576), (3, 512), (700, 5), (1,), ()])
def test_each_form_rounds_as_torch_would(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.equal(carried(x, "bf16"), x.bfloat16().float())

    rows = x.detach().view(-1, shape[-1] if shape and shape[-1] >= 64 else x.numel())
    blocks = []
    for block in rows.split(256, 1):
        third = torch.nn.functional.pad(block.abs(), (0, 2)).sort(descending=True).values[:, 2:3]
        rounded = (block / (third / 127)).round() * (third / 127)
        blocks.append(torch.where(block.abs() > third, block.bfloat16().float(), rounded))
    torch.testing.assert_close(carried(x, "int8"), torch.cat(blocks, 1).view(shape))


def test_huge_values_harm_no_other_token_and_two_harm_nothing():
    x = torch.randn(64, 576, generator=torch.Generator().manual_seed(0))
    x[0, -3:], x[1, :2] = 2.0**15, -(2.0**15)
    assert (carried(x, "int8") - x)[1:].abs().max() < 0.02
    assert x.nbytes / sum(map(len, encode(x, "int8", False))) > 3.75


def test_what_cannot_be_rounded_arrives_as_it_was():
    for x, form in (
        (torch.arange(6).view(2, 3).T, "int8"),
        (torch.tensor([True, False]), "bf16"),
        (torch.randn(3).half(), "bf16"),
        (torch.empty(0, 300), "int8"),
        (torch.empty(0, 300), None),
        (torch.randn(3, 2).T, None),
        (torch.tensor([torch.inf, -torch.inf, torch.nan, 0]), "int8"),
    ):
        torch.testing.assert_close(carried(x, form), x, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", ["int8", "bf16", None])
def test_a_damaged_message_is_named(form):
    text, content = encode(torch.ones(4, 300), form, False)
    heads = text[1:], text.replace("float32", "float33"), f'["int3"{text[text.index(",") :]}'
    contents = content[:-1], content[4:], content[:0]
    for damaged in *((head, content) for head in heads), *((text, each) for each in contents):
        with pytest.raises(ringlet.MismatchError, match="laptop sent a tensor that cannot be read"):
            decode(*damaged, "laptop")
