"""How the training loop and the state reach ringlet's own step-aware objects: Sampler, DiLoCo, Balancer."""

from collections.abc import Sequence
from typing import Any

#: The fact of a setting that the program leaves to the state that it loads, or else to the default.
NOT_GIVEN = "not given"


class Participant:
    """The working part of a public object, which keeps it as `_participant`. For the training thread only."""

    facts: dict[str, Any]  # The settings that must be equal wherever the object's state is loaded.
    parameters: Sequence[Any] = ()  # Of an optimiser: those that its outer state lists, in that order.

    def begin_step(self, members: Sequence[str], me: str) -> None:
        """Called before a step's body. After an eviction, a step may begin without the last having ended."""

    def end_step(self, contributors: Sequence[str]) -> None:
        """Called on all members after a step's body, with those whose work was counted."""

    def align(self) -> None:
        """Called on all members after `end_step`, if the state is about to be saved or the loop to end."""

    def outer_state(self) -> dict[str, Any] | None:
        """If this object lets the members' weights differ on purpose, the part that must still be equal."""
        return None

    def samples(self) -> dict[str, dict[str, bytes]]:
        """What should be equal on all members but is in no state: a phrase for it, then its parts by name."""
        return {}


def participant_of(value: object) -> Participant | None:
    """None for a user's own object, whatever its attributes are called."""
    found = getattr(value, "_participant", None)
    return found if isinstance(found, Participant) else None
