"""Numbers as users pass them."""

import numbers
import operator
from typing import Any


def plain(value: Any) -> Any:
    """The number in a 0-d array of any framework, such as `mask.sum()`. Anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    number = operator.index(value)
    if least is not None and not least <= number <= 1 << 62:
        raise ValueError(f"{name} must be at least {least} and at most 2**62, not {number}.")
    return number


def real(name: str, value: object) -> float:
    number = plain(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        shape = f" of shape {list(shape)}" if (shape := getattr(number, "shape", "")) else ""
        raise TypeError(f"{name} must be a number, not {type(number).__name__}{shape}")
    return float(number)
