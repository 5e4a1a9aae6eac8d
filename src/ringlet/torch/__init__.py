"""PyTorch training on a ringlet group."""

import _ringlet_torch_entry
from ringlet._extras import require

require("torch", "torch")
_ringlet_torch_entry.register()  # torch has done so already, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0.

from ringlet._training.data.balancer import Balancer  # noqa: E402
from ringlet.torch._averager import Averager  # noqa: E402
from ringlet.torch._diloco import DiLoCo  # noqa: E402
from ringlet.torch._hook import compress  # noqa: E402
from ringlet.torch._loader import DataLoader  # noqa: E402
from ringlet.torch._pipeline import Pipeline  # noqa: E402

__all__ = ["Averager", "Balancer", "DataLoader", "DiLoCo", "Pipeline", "compress"]
