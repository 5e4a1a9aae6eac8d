"""DiLoCo's settings and their defaults, which benchmarks/training.md measures."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ringlet._collectives.compression import Compression
from ringlet._numbers import integer, real
from ringlet._training.arguments import twin

LOCAL_STEPS = 20


class Settings(NamedTuple):
    """These defaults complete the settings of a program that gives some."""

    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    fragments: int = 1
    overlap: int = 0
    compression: Compression | None = None
    #: How often each fragment is sent in a round.
    passes: int = 1
    #: The outer step grows with the root of the number of members, up to this factor.
    most_gain: float = 1.0

    def checked(self) -> "Settings":
        lr, momentum = real("outer_lr", self.outer_lr), real("outer_momentum", self.outer_momentum)
        if not 0 < lr < math.inf:
            raise ValueError(f"outer_lr must be finite and above 0, not {lr}.")
        if not 0 <= momentum < 1:
            raise ValueError(f"outer_momentum must be at least 0 and below 1, not {momentum}.")
        fragments, overlap = integer("fragments", self.fragments, 1), integer("overlap", self.overlap, 0)
        return Settings(lr, momentum, fragments, overlap, twin(self.compression), self.passes, self.most_gain)

    def record(self) -> dict[str, Any]:
        """As plain values, for a state."""
        names, method = ("method", "ratio", "rank", "feedback"), self.compression
        return self._asdict() | {"compression": method and {name: getattr(method, name) for name in names}}


def recorded(record: Mapping[str, Any] | None) -> Settings:
    if record is None:  # Release 0.1.0 kept none, and had these defaults.
        return Settings(outer_lr=0.8, outer_momentum=0.6)
    method = record["compression"]
    return Settings(**{**record, "compression": method and Compression(**method)})


# For a program that gives no setting. The plain mean is as stable as the inner optimiser, whichever that is.
STREAMED = Settings(fragments=2, overlap=1, compression=Compression("int8"), passes=7)
# Adam scales each member's update by that member's own noise, so the mean of n updates is up to sqrt(n) times
# shorter than DDP's. Late and lengthened changes can make SGD with momentum diverge, so these are not for it.
# Less feedback makes the changes less late, which the longer step needs.
FOR_ADAM = STREAMED._replace(compression=Compression("sparse", feedback=0.8), most_gain=2.0)


def is_adam(optimizer: Any) -> bool:
    """Or one of its kin, such as 8-bit AdamW."""
    return all("betas" in group for group in optimizer.param_groups)
