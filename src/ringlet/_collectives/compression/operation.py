"""`Compression`, and the all-reduce that it serves: the weights, the exact leaves, and the method's rounds.

The result is the method's small form, then the exact leaves, then one zero byte. It is empty only if the
weights add up to zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, SupportsFloat

import numpy as np

from ringlet._collectives import calls
from ringlet._collectives.all_reduce import check_weight, reduce_everywhere, share_weights
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.compression.compressor import Compressor
from ringlet._collectives.compression.power_sgd import PowerSGD
from ringlet._collectives.compression.quantize import Quantizer
from ringlet._collectives.compression.top_k import TopK
from ringlet._collectives.forms import Reduction
from ringlet._collectives.leaves import scatter
from ringlet._collectives.operation import Operation
from ringlet._collectives.signatures import METHODS
from ringlet._dtypes import Array, dtype_name
from ringlet._kernels.floats import FLOAT_SIZES
from ringlet._numbers import integer, plain, real
from ringlet._text import printable

_RATIOS = {"topk": 0.01, "sparse": 0.05}  # The defaults.


def refuse_auto(given: object) -> None:
    if isinstance(given, str) and given == "auto":
        raise ValueError(
            '"auto" chooses how a whole training step is shared, so it is no method for this call. Give '
            'compression="auto" to ringlet.torch.Averager, Pipeline or ringlet.transformers.elastic, or use '
            'Compression("int8") here.'
        )


class Compression:
    """Makes `all_reduce` send less, for a sum or a mean.

    | Method                   | Sends                                                          |
    |--------------------------|----------------------------------------------------------------|
    | `"bf16"`, `"fp16"`       | 16 bits a value; fp16 is finer, but overflows beyond 65504     |
    | `"int8"`                 | 8 bits a value, and a scale for every 256                      |
    | `"int4"`                 | 4 bits a value, and a scale for every 256                      |
    | `"sparse"`, `ratio=0.05` | that fraction of every 4,096, the largest, at about 10 bits each |
    | `"topk"`, `ratio=0.01`   | that fraction of the values, the largest, at 6 bytes each      |
    | `"powersgd"`, `rank=4`   | two factors of that rank for each matrix; vectors in full      |

    Every member gets the same bits. Arithmetic is in float32, and integer arrays in a tree travel as they
    are.

    What one call leaves out is added to the next, so use one object for one array or tree, step after step.
    That error feedback takes 8 bytes a value. It is unchanged by a call that raises, and by one in which any
    member passes a NaN or an infinity: then all get a result that is not finite, and can skip the step.

    `feedback` is the share of the left-out part that is carried over. At 1 nothing is ever dropped. Below 1,
    what waits long fades instead of arriving late, which trains better when few values are sent.

    Raises ValueError or TypeError for an unknown method, or a parameter that does not fit it.
    """

    def __init__(
        self, method: str, *, ratio: float | None = None, rank: int | None = None, feedback: float = 1.0
    ) -> None:
        if not isinstance(method, str):
            raise TypeError(f"method must be one of {', '.join(METHODS)}, not {type(method).__name__}")
        refuse_auto(method)
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {printable(repr(method))}")
        for name, value, owners in (("ratio", ratio, _RATIOS), ("rank", rank, ["powersgd"])):
            if value is not None and method not in owners:
                raise ValueError(
                    f"{name}= applies only to {' and '.join(map(repr, owners))}, not to {method!r}"
                )
        self._method = method
        self._ratio = _check_ratio(_RATIOS[method] if ratio is None else ratio) if method in _RATIOS else None
        self._rank = integer("rank", 4 if rank is None else plain(rank), 1) if method == "powersgd" else None
        self._feedback = real("feedback", feedback)
        if not 0 <= self._feedback <= 1:
            raise ValueError(f"feedback is the share of the residual to keep, from 0 to 1, not {feedback}")
        self.reset()

    @property
    def method(self) -> str:
        return self._method

    @property
    def ratio(self) -> float | None:
        """None unless the method is `"topk"` or `"sparse"`."""
        return self._ratio

    @property
    def rank(self) -> int | None:
        """None unless the method is `"powersgd"`."""
        return self._rank

    @property
    def feedback(self) -> float:
        return self._feedback

    def reset(self) -> None:
        """Forget the error feedback, as after loading a checkpoint. It may then serve another array."""
        self._served: tuple[tuple[str, ...], Compressor] | None = None

    def __repr__(self) -> str:
        parameters = "".join(f", {name}={value}" for name, value in self._parameters().items())
        feedback = f", feedback={self._feedback}" if self._feedback < 1 else ""
        return f"Compression({self._method!r}{parameters}{feedback})"

    def _parameters(self) -> dict[str, float]:
        """Those that shape the bytes on the wire, and so must be equal on all members."""
        given = {"ratio": self._ratio, "rank": self._rank}
        return {name: value for name, value in given.items() if value is not None}

    def _compressor(self, leaves: tuple[str, ...], specs: tuple[calls.Spec, ...]) -> Compressor:
        """The one in use, or a new one, which is kept only if its first operation is delivered."""
        self._check_serves(leaves)
        if self._served is not None:
            return self._served[1]
        if self._ratio is not None:
            return TopK(specs, self._method, self._ratio)
        if self._rank is not None:
            return PowerSGD(specs, self._rank)
        return Quantizer(specs, self._method)

    def _check_serves(self, leaves: tuple[str, ...]) -> None:
        if self._served is None or self._served[0] == leaves:
            return
        pairs = zip((*self._served[0], "nothing more"), (*leaves, "nothing more"), strict=False)
        before, now = next(pair for pair in pairs if pair[0] != pair[1])
        raise ValueError(
            f"this {self!r} holds the error feedback of other arrays: it has {printable(before)} where this "
            f"call has {printable(now)}. Use one Compression for each array or tree, or reset() it."
        )


def _check_ratio(ratio: float) -> float:
    if not 0 < (ratio := real("ratio", ratio)) <= 1:
        raise ValueError(f"ratio is the fraction of values to send, above 0 and at most 1, not {ratio}")
    return ratio


@dataclass(frozen=True)
class _Sorted:
    """A call's leaves, by how they travel."""

    call: calls.Call
    mean: bool
    lossy: tuple[int, ...]
    lossy_specs: tuple[calls.Spec, ...]
    exact: tuple[int, ...]  # in the order of `exact_form`
    exact_form: Reduction


@lru_cache(calls.CACHED_CALLS)
def _sort(layout: calls.Layout, specs: tuple[calls.Spec, ...], op: str, **arguments: Any) -> _Sorted:
    if op not in ("sum", "mean"):
        raise ValueError(f"compression applies only to op='sum' and op='mean', not {printable(repr(op))}")
    call = calls.describe("all_reduce", layout, specs, op=op, **arguments)
    floats = [leaf for leaf, (_, dtype) in enumerate(specs) if dtype_name(dtype) in FLOAT_SIZES]
    exact = [leaf for leaf, (_, dtype) in enumerate(specs) if dtype_name(dtype) not in FLOAT_SIZES]
    for leaf in exact:
        # Integers may come along in a tree, but alone they leave nothing to compress.
        if specs[leaf][1].kind not in "biu" or not floats:
            raise TypeError(
                f"cannot compress {printable(call.leaves[leaf])}: convert it to float16, bfloat16, float32 "
                "or float64 in this machine's byte order, or leave out compression="
            )
    form, order = calls.arrange(tuple(specs[leaf] for leaf in exact), op)
    exact = [exact[index] for index in order] or exact
    lossy = tuple(leaf for leaf in floats if calls.spec_bytes(specs[leaf]))
    return _Sorted(call, op == "mean", lossy, tuple(specs[leaf] for leaf in lossy), tuple(exact), form)


class CompressedAllReduce(Operation):
    """Like `AllReduce`. This, or else `begin`, raises ValueError if `compression` serves other arrays."""

    def __init__(
        self,
        compression: Compression,
        sources: Sequence[Array],
        targets: Sequence[Array],
        layout: calls.Layout,
        op: str,
        weight: SupportsFloat | None = None,
    ) -> None:
        if not isinstance(compression, Compression):
            refuse_auto(compression)
            raise TypeError(
                f"compression must be a ringlet.Compression, not {type(compression).__name__}: make one, "
                "such as Compression('int8'), and pass it at every step"
            )
        self._weight = None if weight is None else check_weight(weight, op)
        method = {"compression": compression.method, **compression._parameters()}
        self._sorted = _sort(layout, calls.specs_of(sources), op, **method, weighted=weight is not None)
        super().__init__(self._sorted.call)
        calls.check_targets(self._call, sources, targets)
        compression._check_serves(self._call.leaves)
        self.method = compression.method
        self.summands = () if self._weight == 0 else sources
        self._compression, self._sources, self._targets = compression, sources, targets
        self._compressor: Compressor | None = None

    def begin(self, members: Sequence[str]) -> None:
        # Only now have the operations that were queued earlier left their feedback.
        if self._sorted.lossy:
            self._compressor = self._compression._compressor(self._call.leaves, self._sorted.lossy_specs)

    def run(self, comm: Communicator) -> int:
        weights = [1.0] * comm.size if self._sorted.mean else None
        if self._weight is not None:
            weights = share_weights(comm, self._weight)
            if not any(weights):
                return 0
        tail = b"\0"
        if self._sorted.exact or not self._sorted.lossy:
            plan = comm.plan(reduce_everywhere, self._sorted.exact_form)
            nbytes = comm.run(plan, [self._sources[leaf] for leaf in self._sorted.exact])
            tail = bytes(comm.workspace.result(nbytes)) + tail
        nbytes = 0
        if self._compressor is not None:
            sources = [self._sources[leaf] for leaf in self._sorted.lossy]
            if self._weight == 0:  # zero times NaN is NaN
                sources = [np.broadcast_to(np.zeros((), source.dtype), source.shape) for source in sources]
            nbytes = self._compressor.run(comm, sources, weights)
        comm.workspace.result(nbytes + len(tail))[nbytes:] = tail
        return nbytes + len(tail)

    def deliver(self, result: memoryview, contributors: Sequence[str]) -> None:
        if not result:
            raise ValueError(f"{self.call}: every member's weight is 0, so there is no mean")
        boundary = len(result) - 1 - self._sorted.exact_form.units
        small, exact = result[:boundary], result[boundary:-1]
        try:
            finite = self._fill(small, exact)
        except BaseException:
            # Ctrl-C must not leave the arrays partly written, and filling them again does no harm.
            self._fill(small, exact)
            raise
        if self._compressor is not None:
            # A step that is not finite gets skipped, so the residual that went into it is still owed.
            if finite:
                self._compressor.commit(small)
                if self._compression.feedback < 1:
                    self._compressor.residual *= self._compression.feedback
            self._compression._served = (self._call.leaves, self._compressor)

    def _fill(self, small: memoryview, exact: memoryview) -> bool:
        finite = True
        if self._compressor is not None:
            targets = [self._targets[leaf] for leaf in self._sorted.lossy]
            outputs = [x if x.flags.c_contiguous else np.empty(x.shape, x.dtype) for x in targets]
            finite = self._compressor.decode(small, outputs)
            for target, output in zip(targets, outputs, strict=True):
                if output is not target:
                    target[...] = output
        scatter(exact, [self._targets[leaf] for leaf in self._sorted.exact])
        return finite
