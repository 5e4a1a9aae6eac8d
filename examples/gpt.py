"""A byte-level GPT of 3.3 million parameters, and text for it. The examples and benchmarks share them."""

import shutil
import subprocess
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

CONTEXT = 128


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.attend = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.attend(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width=256, layers=4, heads=4):
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, windows):
        """The mean loss, in nats a byte, of predicting each byte of `windows` from those before it."""
        inputs, targets = windows[:, :-1].long(), windows[:, 1:].long()
        x = self.blocks(self.embed(inputs) + self.positions[: inputs.shape[1]])
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def read_text(path=None):
    """The bytes of a file, or else of the King James Bible, which is in the public domain."""
    if path is not None:
        return Path(path).read_bytes()
    if shutil.which("bible") is None:
        raise SystemExit("Give a text file, or install the `bible` command: apt install bible-kjv")
    return subprocess.run(["bible", "-l80", "gen1:1-rev22:21"], check=True, capture_output=True).stdout


def windows_of(text):
    """`text` as rows of CONTEXT + 1 bytes, each of which starts on the last byte of the one before."""
    if len(text) <= CONTEXT:
        raise SystemExit(f"The text has {len(text)} bytes, and needs more than {CONTEXT}.")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT)
