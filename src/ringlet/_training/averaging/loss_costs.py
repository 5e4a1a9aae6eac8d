"""What each way of averaging cost in loss, and a warning, once in a process, for the costly compressions."""

from functools import cache

from ringlet._collectives.compression import Compression
from ringlet._log import log

# Per cent more validation loss than DDP after the same tokens on two hosts, from benchmarks/training.md. A
# bare method is applied to gradients. Rounds have DDP's learning rate, and both sides AdamW's usual momentum.
COSTS = {"plain": 0, "bf16": 0, "int8": 0, "topk": 46, "powersgd": 18}
COSTS |= {"streamed+int8": 2, "streamed+sparse": 1}

_warn_once = cache(log.warning)


def warn_of_gradients(compression: object) -> None:
    if isinstance(compression, Compression) and compression.method in ("topk", "sparse", "powersgd"):
        measured = "powersgd" if compression.method == "powersgd" else "topk"
        _warn_once(
            f'Compression("{compression.method}") sends little of each gradient, which can train badly: in '
            f'ringlet\'s benchmark "{measured}" cost {COSTS[measured]}% in loss, and "int8" nothing. To send '
            'less than int8 does, give compression="auto" to ringlet.torch.Averager, with optimizer=, or '
            "ringlet.transformers.elastic."
        )
