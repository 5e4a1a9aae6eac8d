"""What each way of averaging cost in loss, and a warning, once in a process, for the costly ones."""

import logging
from functools import cache

from ringlet._collectives.compression import Compression

log = logging.getLogger("ringlet")

# Per cent more validation loss than DDP after the same tokens, from benchmarks/training.md. A bare method is
# applied to gradients. Rounds have DDP's learning rate, and both sides AdamW's usual momentum.
COSTS = {"plain": 0, "bf16": 0, "int8": 0, "topk": 46, "powersgd": 18, "diloco": 13}
COSTS |= {"streamed+int8": 2, "streamed+sparse": 2}
# Those are for two hosts. This is the last of them on four.
SPARSE_ON_FOUR = 7
STREAMED = "local_steps=3, outer_lr=1, outer_momentum=0, fragments=2, overlap=1"
SPARSE = 'Compression("sparse", feedback=0.9)'

DEFAULT_OUTER_STEP = (0.8, 0.6)
# The default outer step was measured in rounds up to this length. It may well suit longer ones.
SHORT_ROUND = 50

_AUTO = 'give compression="auto" to ringlet.torch.Averager, with optimizer=, or ringlet.transformers.elastic'


def warn_of_outer_step(local_steps: int, lr: float, momentum: float) -> None:
    if (lr, momentum) == DEFAULT_OUTER_STEP and local_steps <= SHORT_ROUND:
        _warn_once(
            f"DiLoCo's default settings cost {COSTS['diloco']}% in loss in ringlet's benchmark. These did "
            f"far better, and send less: {STREAMED}, compression={SPARSE}. Or {_AUTO}."
        )


def warn_of_gradients(compression: object) -> None:
    if isinstance(compression, Compression) and compression.method in ("topk", "sparse", "powersgd"):
        measured = "powersgd" if compression.method == "powersgd" else "topk"
        _warn_once(
            f'Compression("{compression.method}") sends little of each gradient, which can train badly: in '
            f'ringlet\'s benchmark "{measured}" cost {COSTS[measured]}% in loss, and "int8" nothing. To send '
            f"less than int8 does, {_AUTO}."
        )


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)
