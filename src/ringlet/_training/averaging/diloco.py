"""DiLoCo (Douillard and others, 2023), with streamed fragments (2025), for the arrays of any framework.

A round is `local_steps` steps. Each fragment is sent `passes` times in it, as its change from the outer
weights, and the mean is applied `overlap` steps later. What the member has learnt in those steps stays on top
of the new outer weights, and goes out with the next change, so overlap loses nothing. The sends are spread
evenly, and the last is applied in the round's last step: nothing is in flight between rounds.
"""

import hashlib
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import UNSET, UnsetType

from ringlet._arrays import Structure
from ringlet._collectives.compression import Compression
from ringlet._dtypes import Array, dtype_name
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._group.future import Future
from ringlet._kernels.floats import FLOAT_SIZES
from ringlet._numbers import integer
from ringlet._participant import NOT_GIVEN, Participant
from ringlet._text import listed, printable
from ringlet._training.arguments import check_group, twin
from ringlet._training.averaging import outer
from ringlet._training.averaging.matching import kinds, match
from ringlet._training.averaging.opening_broadcast import digest
from ringlet._training.averaging.settings import LOCAL_STEPS, STREAMED, Settings, recorded

T = TypeVar("T")


class _Flight(NamedTuple):
    fragment: list[int]
    due: int
    sent: list[Array] | None  # The weights when they were sent, if training changes them before `due`.
    change: Future[dict[str, Array]]


class DiLoCo:
    """Lets each member train alone for some steps, then moves all along their mean change.

    Call `weights = diloco.step(weights)` after each local update. `weights` is an array or a tree of arrays.
    NumPy arrays and tensors change in place. In `Group.steps`, put this object in the state and make each
    step one round of `local_steps` updates. Only its outer state is then compared for drift.

    With no settings, the changes are streamed: two fragments go seven times a round, as int8, with an overlap
    of 1. With any setting, the others are those of local SGD: the plain mean, whole, once a round.

    Args:
        weights: The starting point. Outside `Group.steps` it must be equal on all members.
        local_steps: The updates in a round, 20 by default.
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
        local_steps: int | UnsetType = UNSET,
        outer_lr: float | UnsetType = UNSET,
        outer_momentum: float | UnsetType = UNSET,
        fragments: int | UnsetType = UNSET,
        overlap: int | UnsetType = UNSET,
        compression: Compression | UnsetType | None = UNSET,
    ) -> None:
        given = (outer_lr, outer_momentum, fragments, overlap, compression)
        self._participant = Rounds(weights, group, STREAMED, local_steps, *given)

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
        """The settings, outer weights and momentum, which are equal on all members between rounds."""
        return self._participant.outer_state() | {"names": tuple(self._participant.names)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Begin a round from `state`, with its settings. One that does not fit only raises ValueError."""
        rounds = self._participant
        if isinstance(state, Mapping) and (odd := set(state.get("names", rounds.names)) ^ set(rounds.names)):
            raise ValueError(f"This is the state of a DiLoCo for other weights: {listed(sorted(odd))}.")
        rounds.load(state)


class Rounds(Participant):
    """Owns the outer weights, their momentum and the changes in flight, for both public DiLoCo classes.

    Its lists follow this member's order of the weights. On the wire, each weight goes by its name.
    """

    def __init__(self, weights: Any, group: Collectives, defaults: Settings, steps: Any, *given: Any) -> None:
        """`given` are a program's `Settings`, some UNSET. `defaults` apply if all are, and `steps` too."""
        self._group = check_group(group)
        self.even_share = LOCAL_STEPS if steps is UNSET else integer("local_steps", steps, 1)
        self._given = {name: x for name, x in zip(Settings._fields, given, strict=False) if x is not UNSET}
        settings = Settings(**self._given) if self._given or steps is not UNSET else defaults
        self._settings = settings = settings.checked()
        if (overlap := settings.overlap) >= self.even_share:
            raise ValueError(f"overlap must be less than local_steps, {self.even_share}, not {overlap}.")
        structure = _floats(weights)
        start, self._paths = outer.read(structure.leaves), structure.paths
        self.names, self._order = [f"weights{path}" for path in self._paths], list(range(len(start)))
        self.shares: dict[str, int] = {}  # The local steps that a Balancer has given each member.
        self._same_start, self._position = False, 0
        self.restart(start)
        shapes = hashlib.sha256(repr([array.shape for array in start]).encode()).hexdigest()[:16]
        shared: dict[str, Any] = {"outer_lr": settings.outer_lr, "outer_momentum": settings.outer_momentum}
        shared |= {"fragments": len(self._fragments), "compression": settings.compression}
        self.facts = {"shapes": shapes} | {k: v if k in self._given else NOT_GIVEN for k, v in shared.items()}

    @property
    def local_steps(self) -> int:
        return self.shares.get(dispatcher_of(self._group).node.id, self.even_share)

    def rename(self, names: list[str]) -> None:
        """For weights whose order is this member's own. Call it between rounds."""
        self.names, self._order = names, sorted(range(len(names)), key=names.__getitem__)
        self.restart(self._weights, self._velocity)

    def step(self, weights: T) -> T:
        structure = self._checked(weights)
        leaves = list(structure.leaves)
        steps = self.local_steps
        overlap, count = min(self._settings.overlap, steps - 1), len(self._fragments)
        sends = count * self._settings.passes
        self._position = now = self._position + 1
        for index in range(sends):
            if now == -(-(index + 1) * (steps - overlap) // sends):
                self._land(leaves, count - 1)  # In a short share of a round, its last pass is still out.
                self._send(index % count, leaves, now + overlap, steps)
        self._land(leaves, sum(flight.due > now for flight in self._flights))
        self._position %= steps
        return _rebuilt(weights, structure, leaves)

    def synchronize(self, weights: T) -> T:
        structure = self._checked(weights)
        leaves = list(structure.leaves)
        self._land(leaves)
        self._position = 0
        for index in range(len(self._fragments)):
            self._send(index, leaves, 0, self.local_steps)
        self._land(leaves, plain=True)
        return _rebuilt(weights, structure, leaves)

    def outer_state(self) -> dict[str, Any]:
        state = {"weights": self._weights, "velocity": self._velocity, "shares": dict(self.shares)}
        return state | {"settings": self._settings.record()}

    def load(self, state: Mapping[str, Any]) -> None:
        try:
            weights = self._like_weights(state["weights"])
            settings = recorded(state.get("settings"))._replace(**self._given).checked()
            velocity = self._like_weights(state["velocity"]) if settings.outer_momentum else None
            shares = {member: integer("a share", n, 1) for member, n in state["shares"].items()}
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"This is not the state of such a DiLoCo: {printable(repr(error))}.") from None
        self.shares, self._settings = shares, settings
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
        if velocity is None and self._settings.outer_momentum:
            velocity = [np.zeros_like(array) for array in weights]
        self._weights, self._velocity = weights, velocity
        self._position = 0
        self._flights: deque[_Flight] = deque()
        places = outer.split([weights[leaf].size for leaf in self._order], self._settings.fragments)
        self._fragments: list[list[int]] = [[self._order[place] for place in each] for each in places]
        self._compressions = [twin(self._settings.compression) for _ in places]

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
        alone = self._group.size == 1 and "compression" not in self._given  # Then it is plain training.
        compression = None if alone else self._compressions[index]
        future = self._group.all_reduce_async(change, "mean", weight=weight, compression=compression)
        self._flights.append(_Flight(fragment, due, sent if later else None, future))

    def _land(self, leaves: list[Any], spared: int = 0, *, plain: bool = False) -> None:
        while len(self._flights) > spared:
            self._apply(self._flights.popleft(), leaves, plain)

    def _apply(self, flight: _Flight, leaves: list[Any], plain: bool) -> None:
        changes, settings = flight.change.result().values(), self._settings
        gain = min(math.sqrt(len(flight.change.members)), settings.most_gain)
        lr = 1.0 if plain else settings.outer_lr * gain
        for leaf, change in zip(flight.fragment, changes, strict=True):
            velocity = None if plain or self._velocity is None else self._velocity[leaf]
            outer.nesterov(self._weights[leaf], velocity, change, lr, settings.outer_momentum)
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
