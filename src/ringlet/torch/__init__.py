"""PyTorch training on a ringlet group."""

from ringlet._extras import require

require("torch", "torch")

from ringlet._training.balancer import Balancer  # noqa: E402
from ringlet.torch._averager import Averager  # noqa: E402
from ringlet.torch._diloco import DiLoCo  # noqa: E402
from ringlet.torch._loader import DataLoader  # noqa: E402

__all__ = ["Averager", "Balancer", "DataLoader", "DiLoCo"]
