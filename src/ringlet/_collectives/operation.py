"""One member's part in one collective call, from its arguments to its result."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from ringlet._collectives.calls import Call
from ringlet._collectives.communicator import Communicator
from ringlet._collectives.finite import all_finite
from ringlet._dtypes import Array


class Operation(ABC):
    """`begin` is called once, `run` any number of times, and `deliver` once after some member's run ended."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.kind, self.signature = call.kind, call.signature
        # What `stats` counts its time under: the kind, or else the method of compression.
        self.method = call.kind
        # A short text for errors, such as `all_reduce(float32[1024], op=sum)`.
        self.call = call.text
        # One text for each leaf, such as `['b']: float32[3, 4]`.
        self.leaves = call.leaves
        # The size of this member's input.
        self.nbytes = call.nbytes
        # What this member adds to a reduction, in the order of the call's leaves.
        self.summands: Sequence[Array] = ()
        # Set by a caller that will look for the operation under this key, to repeat it on another array.
        self.repeat_key: Hashable = None

    def adds_finite_values(self) -> bool:
        return not self.summands or all_finite(self.summands, self._call.exponents)

    def begin(self, members: Sequence[str]) -> None:  # noqa: B027
        """Learn whom the ranks in the arguments mean. Raises ValueError if they do not fit `members`."""

    @abstractmethod
    def run(self, comm: Communicator) -> int:
        """Start from the untouched inputs, and return the length of the result left in the workspace."""

    @abstractmethod
    def deliver(self, result: memoryview, contributors: Sequence[str]) -> Any:
        """Hand over the result, which may come from another member. Only this writes the caller's arrays."""
