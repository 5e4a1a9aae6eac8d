"""PyTorch training on a ringlet group."""

from ringlet._extras import require

require("torch", "torch")

from ringlet.torch._loader import DataLoader  # noqa: E402

__all__ = ["DataLoader"]
