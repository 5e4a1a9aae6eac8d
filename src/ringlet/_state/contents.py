"""What is in a state's arrays: their digests, whether they are finite, and which are still frozen."""

import enum
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ringlet._arrays.adapter import Guard
from ringlet._dtypes import INFINITY, Array, dtype_name
from ringlet._state.capture import Leaf
from ringlet._state.manifest import Keys
from ringlet._transfer import entry_digest

_BLOCK = 1 << 18
_SCRUBBED_BYTES = 4 << 20


class Worst(enum.IntEnum):
    """The worst value in an array."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


def worst_in(data: Array, dtype: np.dtype[Any]) -> Worst:
    """`data` is flat bytes. Bits are compared, as NumPy lacks bfloat16 and is slow at float16."""
    width, infinity = INFINITY.get(dtype_name(dtype), (0, 0))
    if not width:
        return Worst.FINITE
    bits = data.view(f"u{width}")
    magnitude = bits.dtype.type((1 << 8 * width - 1) - 1)
    blocks = (bits[start : start + _BLOCK] for start in range(0, bits.size, _BLOCK))
    largest = max((int((block & magnitude).max()) for block in blocks), default=0)
    return Worst((largest >= infinity) + (largest > infinity))


@dataclass
class Findings:
    """What has been worked out about an array's values, for as long as they stay the same."""

    digest: bytes | None = None
    worst: Worst | None = None
    outdated: bool = False  # A frozen array turned out to have been written unseen.

    def digest_of(self, leaf: Leaf) -> bytes:
        if self.digest is None:
            self.digest = entry_digest(str(leaf), leaf.read().data)
        return self.digest


#: The lasting findings of a leaf, if it is frozen.
FindFrozen = Callable[[Leaf], Findings | None]


class Frozen:
    """The frozen parameters of one state, with their findings. For the thread that trains.

    A parameter that changes although it is marked as frozen, as an averaged teacher does, cannot be found on
    anyone's disk. It stops counting as frozen, and so does one that is thawed.
    """

    def __init__(self, leaves: Iterable[Leaf]) -> None:
        self._known: dict[Keys, tuple[Guard | None, Findings]] = {}
        self._next_scrubbed = self._scrub_credit = 0
        tied: dict[Hashable, Findings] = {}  # Shared, so that a write is not noticed under one name alone.
        for leaf in leaves:
            self.remember(leaf, tied.setdefault(leaf.identity, Findings()))

    def remember(self, leaf: Leaf, findings: Findings) -> None:
        if leaf.is_frozen:
            self._known[leaf.keys] = leaf.adapter.guard(leaf.array), findings

    def guard(self, leaf: Leaf) -> Guard | None:
        """The test that `findings` last passed for `leaf`. Later loads do not renew it."""
        return self._known[leaf.keys][0]

    def scrub(self, leaves: list[Leaf]) -> None:
        """Hash the next few MiB again, so that a write that the guards missed is found in the end."""
        known = [(leaf, self._known[leaf.keys][1]) for leaf in leaves if leaf.keys in self._known]
        self._scrub_credit += _SCRUBBED_BYTES
        for _ in known:
            leaf, findings = known[self._next_scrubbed % len(known)]
            if leaf.nbytes > self._scrub_credit:
                return
            self._scrub_credit -= leaf.nbytes
            self._next_scrubbed += 1
            if findings.digest and findings.digest != Findings().digest_of(leaf):
                findings.outdated = True
        self._scrub_credit = 0

    def forget(self, leaf: Leaf) -> None:
        self._known.pop(leaf.keys, None)

    def findings(self, leaf: Leaf) -> Findings | None:
        """None unless `leaf` is frozen and has its first values."""
        guard, findings = self._known.get(leaf.keys, (None, None))
        if findings is None:
            return None
        if leaf.is_frozen and not findings.outdated:
            if guard is not None and guard(leaf.array):
                return findings
            # It may only have been moved to another device, or have no guard.
            if (guard is None and not findings.digest) or (
                findings.digest and findings.digest == Findings().digest_of(leaf)
            ):
                findings.digest_of(leaf)
                self.remember(leaf, findings)
                return findings
        self.forget(leaf)
        return None


class Contents:
    """Findings about `leaves`, which must not change meanwhile. Tied arrays share theirs."""

    def __init__(self, leaves: list[Leaf], frozen: FindFrozen | None = None) -> None:
        self.tied: dict[Hashable, list[Leaf]] = {}
        for leaf in leaves:
            self.tied.setdefault(leaf.identity, []).append(leaf)
        self._frozen: set[Hashable] = set()
        self._findings: dict[Hashable, Findings] = {}
        for identity, group in self.tied.items():
            known = next(filter(None, map(frozen, group)), None) if frozen else None
            self._findings[identity] = known or Findings()
            if known:
                self._frozen.add(identity)

    def is_frozen(self, leaf: Leaf) -> bool:
        return leaf.identity in self._frozen

    def findings(self, leaf: Leaf) -> Findings:
        return self._findings[leaf.identity]

    def digest(self, leaf: Leaf) -> bytes:
        return self.findings(leaf).digest_of(leaf)

    def worst(self, leaf: Leaf) -> Worst:
        if (findings := self.findings(leaf)).worst is None:
            floating = dtype_name(leaf.dtype) in INFINITY
            findings.worst = worst_in(leaf.read(), leaf.dtype) if floating else Worst.FINITE
        return findings.worst

    def distrust(self, leaf: Leaf) -> None:
        """Work the findings of a frozen `leaf` out again, as a guard can miss a write."""
        self._findings[leaf.identity] = Findings()
