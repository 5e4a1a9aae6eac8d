"""The mark for a part of the state that is one member's own."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Local(Generic[T]):
    """In the state of `Group.steps`, a value that is this member's own, such as its position in a stream.

    It is saved with this member's checkpoints and loaded from those alone. It is never sent or compared.
    Arrays, lists, dicts and objects are loaded in place. Anything immutable is replaced in `value`.
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Local({self.value!r})"
