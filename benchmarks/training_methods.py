"""The ways to train that `benchmarks.training` compares, and the settings that are tried for each."""

import math
from dataclasses import dataclass, field

BATCH = 8  # windows of 128 bytes, for each host and step
TOKENS = BATCH * 128
ONE_HOST, DDP, EXACT, STREAMED, BEST = "one-host", "ddp", "exact", "diloco-streamed", "diloco-sparse"
AUTO, DEFAULT = "auto", "diloco-default"
TUNING_SEED = 0
PATIENCE = 3600  # seconds: a run takes long, and may share its cores
# For every method alike. Otherwise glibc hands a step's activations back to the kernel, and in a virtual
# machine the page faults of the next step can cost more than the exchange that is being measured.
KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


@dataclass(frozen=True)
class Method:
    label: str
    kind: str  # alone, ddp, averager or diloco
    trials: list[dict]
    options: dict = field(default_factory=dict)

    @property
    def hosts(self) -> int:
        return 1 if self.kind == "alone" else 2


def _rates(*rates):
    return [{"lr": lr} for lr in rates]


def _outer(*rows):
    return [dict(zip(("lr", "local_steps", "outer_lr", "outer_momentum"), row, strict=True)) for row in rows]


_RATES = _rates(1e-3, 2e-3, 4e-3)
# The two references get as many trials as all forms of streaming together.
_REFERENCE_RATES = _RATES + _rates(7e-4, 1.4e-3)
_INT8 = {"compression": {"method": "int8"}}

METHODS = {
    # At DDP's best rate, as a user who gives no settings would have it.
    DEFAULT: Method("DiLoCo with no settings", "diloco", _rates(1.4e-3)),
    BEST: Method(
        "DiLoCo, streamed, sparse, 3 steps",
        "diloco",
        _outer((2e-3, 3, 1.0, 0.0)),
        {"fragments": 2, "overlap": 1, "compression": {"method": "sparse", "feedback": 0.9}},
    ),
    STREAMED: Method(
        "DiLoCo, streamed, int8, 3 steps",
        "diloco",
        _outer((1.4e-3, 3, 1.0, 0.0)),
        {"fragments": 2, "overlap": 1, **_INT8},
    ),
    "diloco-streamed-4": Method(
        "DiLoCo, streamed, int8, 4 steps",
        "diloco",
        _outer((1.4e-3, 4, 1.0, 0.0)),
        {"fragments": 3, "overlap": 1, **_INT8},
    ),
    "diloco-streamed-10": Method(
        "DiLoCo, streamed, int8, 10 steps",
        "diloco",
        _outer((1.5e-3, 10, 0.8, 0.5), (2e-3, 10, 1.0, 0.0), (1e-3, 10, 1.0, 0.6)),
        {"fragments": 4, "overlap": 1, **_INT8},
    ),
    DDP: Method("DDP on Gloo", "ddp", _REFERENCE_RATES),
    ONE_HOST: Method("One host", "alone", _REFERENCE_RATES),
    "diloco": Method(
        "DiLoCo with outer momentum",
        "diloco",
        _outer((1e-3, 20, 0.7, 0.9), (1.5e-3, 20, 0.8, 0.6), (1.5e-3, 50, 0.8, 0.6)),
    ),
    "local-sgd": Method(
        "Local SGD", "diloco", _RATES, {"local_steps": 20, "outer_lr": 1.0, "outer_momentum": 0.0}
    ),
    "ddp-powersgd": Method("DDP on Gloo, torch's PowerSGD hook", "ddp", _RATES, {"rank": 4}),
    "powersgd": Method("PowerSGD, rank 4", "averager", _RATES, {"compression": {"method": "powersgd"}}),
    "topk": Method("Top-k, 5%", "averager", _RATES, {"compression": {"method": "topk", "ratio": 0.05}}),
    EXACT: Method("Exact averaging", "averager", _rates(1.4e-3), {"compression": None}),
    # At DDP's best rate, as nothing is tuned for it. Its loss depends on the link, so only `race` gives that.
    AUTO: Method('compression="auto"', "averager", _rates(1.4e-3), {"compression": AUTO}),
    "int8": Method("int8", "averager", _RATES, _INT8),
    "bf16": Method("bf16", "averager", _RATES, {"compression": {"method": "bf16"}}),
}


def tuned(runs: list[dict], name: str) -> dict | None:
    """The trial with the lowest final loss on the tuning seed, or None until all have run."""
    if len(METHODS[name].trials) == 1:
        return METHODS[name].trials[0]
    tried = [run for run in runs if run["method"] == name and run["seed"] == TUNING_SEED]
    if any(trial not in [run["settings"] for run in tried] for trial in METHODS[name].trials):
        return None
    finite = [run for run in tried if math.isfinite(run["curve"][-1][1])]
    return min(finite, key=lambda run: run["curve"][-1][1])["settings"]
