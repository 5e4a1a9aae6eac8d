"""DiLoCo (Douillard and others, 2023), with streamed fragments (2025), for the arrays of any framework.

A round is `local_steps` steps. Each fragment is sent once in it, as its change from the outer weights, and
the mean is applied `overlap` steps later. What the member has learnt in those steps stays on top of the new
outer weights, and goes out with the next change, so overlap loses nothing. The sends are spread evenly, and
the last is applied in the round's last step: nothing is in flight between rounds.
"""

import hashlib
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ringlet._arrays import Structure
from ringlet._collectives.compression import Compression
from ringlet._dtypes import Array, dtype_name
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._group.future import Future
from ringlet._kernels.floats import FLOAT_SIZES
from ringlet._numbers import integer, real
from ringlet._participant import Participant
from ringlet._text import listed, printable
from ringlet._training.arguments import check_group, twin
from ringlet._training.averaging import outer
from ringlet._training.averaging.loss_costs import warn_of_outer_step
from ringlet._training.averaging.matching import kinds, match
from ringlet._training.averaging.opening_broadcast import digest

T = TypeVar("T")


class _Flight(NamedTuple):
    fragment: list[int]
    due: int
    sent: list[Array] | None  # The weights when they were sent, if training changes them before `due`.
    change: Future[dict[str, Array]]


class DiLoCo:
    """Lets each member train alone for `local_steps` steps, then moves all along their mean change.

    Call `weights = diloco.step(weights)` after each local update. `weights` is an array or a tree of arrays.
    NumPy arrays and tensors change in place. In `Group.steps`, put this object in the state and make each
    step one round of `local_steps` updates. Only its outer state is then compared for drift.

    The defaults cost much in loss, and a warning says so. docs/guides/slow-networks.md has better settings.

    Args:
        weights: The starting point. Outside `Group.steps` it must be equal on all members.
        local_steps: The updates in a round.
        outer_lr, outer_momentum: Of the outer Nesterov step. 1 and 0 give plain local SGD.
        fragments: Send the weights in this many parts, spread over the round.
        overlap: Train on for this many steps while a part travels. With more than one fragment, or any
            overlap, the members' weights are close but not equal until `synchronize`.
        compression: For the changes. It only names the method: each fragment keeps its own feedback.
    """

    def __init__(
        self,
        weights: Any,
        group: Collectives,
        *,
        local_steps: int = 20,
        outer_lr: float = 0.8,
        outer_momentum: float = 0.6,
        fragments: int = 1,
        overlap: int = 0,
        compression: Compression | None = None,
    ) -> None:
        self._participant = Rounds(
            weights, group, local_steps, outer_lr, outer_momentum, fragments, overlap, compression
        )

    @property
    def local_steps(self) -> int:
        """This member's updates in the current round. A `Balancer` changes it between rounds."""
        return self._participant.local_steps

    def step(self, weights: T) -> T:
        """Count one local update, send and apply the fragments that are due, and return the weights.

        Raises what `all_reduce` raises, and ValueError for other names or shapes than at the start.
        """
        return self._participant.step(weights)

    def synchronize(self, weights: T) -> T:
        """Give every member the mean of their weights, and begin a new round. All must call it.

        Call it when training ends, or before an evaluation. It takes no outer step.
        """
        return self._participant.synchronize(weights)

    def state_dict(self) -> dict[str, Any]:
        """The outer weights and momentum, which are equal on all members between rounds."""
        return self._participant.outer_state() | {"names": tuple(self._participant.names)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Begin a round from `state`. Raises ValueError, and changes nothing, if it does not fit."""
        rounds = self._participant
        if isinstance(state, Mapping) and (odd := set(state.get("names", rounds.names)) ^ set(rounds.names)):
            raise ValueError(f"This is the state of a DiLoCo for other weights: {listed(sorted(odd))}.")
        rounds.load(state)


class Rounds(Participant):
    """Owns the outer weights, their momentum and the changes in flight, for both public DiLoCo classes.

    Its lists follow this member's order of the weights. On the wire, each weight goes by its name.
    """

    def __init__(
        self,
        weights: Any,
        group: Collectives,
        local_steps: int,
        outer_lr: float,
        outer_momentum: float,
        fragments: int,
        overlap: int,
        compression: Compression | None,
    ) -> None:
        self._group = check_group(group)
        self.even_share = integer("local_steps", local_steps, 1)
        self._overlap = integer("overlap", overlap, 0)
        if self._overlap >= self.even_share:
            raise ValueError(f"overlap must be less than local_steps, {local_steps}, not {overlap}.")
        self._lr, self._momentum = real("outer_lr", outer_lr), real("outer_momentum", outer_momentum)
        if not 0 < self._lr < math.inf:
            raise ValueError(f"outer_lr must be finite and above 0, not {outer_lr}.")
        if not 0 <= self._momentum < 1:
            raise ValueError(f"outer_momentum must be at least 0 and below 1, not {outer_momentum}.")
        structure = _floats(weights)
        start, self._paths = outer.read(structure.leaves), structure.paths
        self._fragments = outer.split([array.size for array in start], integer("fragments", fragments, 1))
        self.names = [f"weights{path}" for path in self._paths]
        self._compression = twin(compression)
        self.shares: dict[str, int] = {}  # The local steps that a Balancer has given each member.
        self._same_start = False
        self._position = 0
        self.restart(start)
        shapes = hashlib.sha256(repr([array.shape for array in start]).encode()).hexdigest()[:16]
        self.facts = {"shapes": shapes, "outer_lr": self._lr, "outer_momentum": self._momentum}
        self.facts |= {"fragments": len(self._fragments), "compression": self._compression}
        warn_of_outer_step(self.even_share, self._lr, self._momentum)

    @property
    def local_steps(self) -> int:
        return self.shares.get(dispatcher_of(self._group).node.id, self.even_share)

    def rename(self, names: list[str]) -> None:
        """For weights whose order is this member's own. Call it between rounds."""
        order = sorted(range(len(names)), key=names.__getitem__)
        fragments = outer.split([self._weights[leaf].size for leaf in order], len(self._fragments))
        self.names, self._fragments = names, [[order[place] for place in each] for each in fragments]
        self._compressions = [twin(self._compression) for _ in self._fragments]

    def step(self, weights: T) -> T:
        structure = self._checked(weights)
        leaves = list(structure.leaves)
        steps = self.local_steps
        overlap, count = min(self._overlap, steps - 1), len(self._fragments)
        self._position = now = self._position + 1
        for index in range(count):
            if now == -(-(index + 1) * (steps - overlap) // count):
                self._send(index, leaves, now + overlap, steps)
        while self._flights and self._flights[0].due <= now:
            self._apply(self._flights.popleft(), leaves, plain=False)
        self._position %= steps
        return _rebuilt(weights, structure, leaves)

    def synchronize(self, weights: T) -> T:
        structure = self._checked(weights)
        leaves = list(structure.leaves)
        while self._flights:
            self._apply(self._flights.popleft(), leaves, plain=False)
        self._position = 0
        for index in range(len(self._fragments)):
            self._send(index, leaves, 0, self.local_steps)
        while self._flights:
            self._apply(self._flights.popleft(), leaves, plain=True)
        return _rebuilt(weights, structure, leaves)

    def outer_state(self) -> dict[str, Any]:
        return {"weights": self._weights, "velocity": self._velocity, "shares": dict(self.shares)}

    def load(self, state: Mapping[str, Any]) -> None:
        try:
            weights = self._like_weights(state["weights"])
            velocity = self._like_weights(state["velocity"]) if self._momentum else None
            shares = {member: integer("a share", n, 1) for member, n in state["shares"].items()}
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"This is not the state of such a DiLoCo: {printable(repr(error))}.") from None
        self.shares = shares
        self.restart(weights, velocity)

    def begin_step(self, members: Sequence[str], me: str) -> None:
        self._same_start = True

    def end_step(self, contributors: Sequence[str]) -> None:
        if self._position:
            raise RuntimeError(
                f"A step of group.steps must be one whole round of DiLoCo, but this one had {self._position} "
                f"of {self.local_steps} updates. Loop over range(diloco.local_steps) inside each step."
            )

    def restart(self, weights: list[Array], velocity: list[Array] | None = None) -> None:
        if velocity is None and self._momentum:
            velocity = [np.zeros_like(array) for array in weights]
        self._weights, self._velocity = weights, velocity
        self._position = 0
        self._flights: deque[_Flight] = deque()
        self._compressions = [twin(self._compression) for _ in self._fragments]

    def _like_weights(self, arrays: Sequence[Any]) -> list[Array]:
        copies = outer.read(arrays)
        if [(a.shape, a.dtype) for a in copies] != [(a.shape, a.dtype) for a in self._weights]:
            raise ValueError("This is the state of a DiLoCo for other weights.")
        return copies

    def _checked(self, weights: Any) -> Structure:
        structure = Structure(weights)
        if structure.paths != self._paths:
            odd = [f"weights{path}" for path in sorted(set(structure.paths) ^ set(self._paths))]
            raise ValueError(f"These weights have other names than this DiLoCo was made with: {listed(odd)}.")
        pairs = zip(self.names, structure.leaves, self._weights, strict=True)
        if odd := [name for name, leaf, array in pairs if leaf.shape != array.shape]:
            raise ValueError(
                f"These weights have other shapes than this DiLoCo was made with: {listed(odd)}."
            )
        if not self._same_start:
            self._check_start()
        return structure

    def _check_start(self) -> None:
        """Only changes travel, so members who start apart would stay apart without a sign."""
        if dispatcher_of(self._group).node.settings.elastic:
            raise RuntimeError("In an elastic group, put the DiLoCo in the state of group.steps(...).")
        weights = dict(zip(self.names, self._weights, strict=True))
        match(self._group, "DiLoCo", kinds(weights))
        digests = {name: f"digest {digest(array, '').hex()}" for name, array in weights.items()}
        advice = "Seed them alike, or call group.broadcast(weights) before making the DiLoCo."
        match(self._group, "DiLoCo: the members start from different weights", digests, advice)
        self._same_start = True

    def _send(self, index: int, leaves: list[Any], due: int, weight: float) -> None:
        fragment = self._fragments[index]
        sent = outer.read([leaves[leaf] for leaf in fragment])
        later = due > self._position
        change = {
            self.names[leaf]: np.subtract(
                array, self._weights[leaf], out=np.empty_like(array) if later else array
            )
            for leaf, array in zip(fragment, sent, strict=True)
        }
        future = self._group.all_reduce_async(
            change, "mean", weight=weight, compression=self._compressions[index]
        )
        self._flights.append(_Flight(fragment, due, sent if later else None, future))

    def _apply(self, flight: _Flight, leaves: list[Any], *, plain: bool) -> None:
        for leaf, change in zip(flight.fragment, flight.change.result().values(), strict=True):
            velocity = None if plain or self._velocity is None else self._velocity[leaf]
            outer.nesterov(self._weights[leaf], velocity, change, 1.0 if plain else self._lr, self._momentum)
        own = [leaves[leaf] for leaf in flight.fragment]
        values = [self._weights[leaf] for leaf in flight.fragment]
        if flight.sent is not None:
            moved = outer.read(own)
            for now, sent, base in zip(moved, flight.sent, values, strict=True):
                now -= sent
                now += base
            values = moved
        for leaf, written in zip(flight.fragment, outer.write(own, values), strict=True):
            leaves[leaf] = written


def _floats(weights: Any) -> Structure:
    structure = Structure(weights)
    if not structure.leaves:
        raise ValueError("DiLoCo needs at least one array of weights.")
    for path, adapter, leaf in zip(structure.paths, structure.adapters, structure.leaves, strict=True):
        if (kind := dtype_name(adapter.dtype(leaf))) not in FLOAT_SIZES:
            raise TypeError(f"weights{printable(path)} is {kind}. DiLoCo takes only floating-point arrays.")
    return structure


def _rebuilt(weights: T, structure: Structure, leaves: list[Any]) -> T:
    """`weights` itself, unless an immutable leaf was replaced."""
    same = all(new is old for new, old in zip(leaves, structure.leaves, strict=True))
    return weights if same else structure.assemble(leaves)
