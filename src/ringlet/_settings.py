"""The keywords of `join`: their defaults, their environment variables and their checks."""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ringlet._membership.view import MAX_MEMBERS, Terms
from ringlet._network.addresses import PeerEntry, parse_peers
from ringlet._network.interfaces import check_selection
from ringlet._numbers import plain, real
from ringlet._text import printable
from ringlet._wording import setting

MAX_NAME = 200
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Settings:
    name: str = "default"
    size: int | None = None
    elastic: bool = False
    min_size: int = 1
    peers: tuple[PeerEntry, ...] = ()
    interface: tuple[str, ...] = ()
    open: bool = False
    encrypt: bool = True
    timeout: float = 60.0
    silence_timeout: float = 10.0
    stall_timeout: float = 600.0
    on_quorum_loss: str = "wait"
    trust_refusals: bool = True
    primary: bool = False
    # No keyword: the machine that starts a fine-tune is the primary unless another asks to be.
    stand_in: bool = False
    # No keyword: of a launcher, the name that the user gave, which the commands' groups take up.
    family: str = ""

    @classmethod
    def resolve(cls, defaults: Mapping[str, Any] | None = None, /, **arguments: Any) -> "Settings":
        """Take each keyword that is missing or None from its RINGLET_* variable, or else its default."""
        if unknown := arguments.keys() - _CHECKS.keys():
            raise TypeError(f"unknown keyword {min(unknown)!r}; the choices are {', '.join(_CHECKS)}")
        values = dict(defaults or {})
        for keyword, check in _CHECKS.items():
            variable = f"RINGLET_{keyword.upper()}"
            if arguments.get(keyword) is not None:
                values[keyword] = check(setting(keyword), arguments[keyword])
            elif text := os.environ.get(variable, "").strip():
                values[keyword] = check(variable, _from_text(variable, text, check))
        settings = cls(**values)
        if not settings.elastic and settings.on_quorum_loss == "fork":
            fork, elastic = setting("on_quorum_loss", "fork"), setting("elastic", True)
            raise ValueError(f"{fork} needs {elastic}: a fixed group never drops a member")
        return settings

    def terms(self) -> Terms:
        least = self.size or 2
        fork = self.on_quorum_loss == "fork"
        roles = None, self.primary, self.stand_in
        return Terms(self.elastic, self.size, least, self.min_size, fork, self.encrypt, *roles)


def as_variables(keywords: Mapping[str, Any]) -> dict[str, str]:
    """For a child process, whose `Settings.resolve` then takes them."""

    def spelled(value: Any) -> str:
        value = int(value) if isinstance(value, bool) else value
        return ",".join(value) if isinstance(value, list) else str(value)

    return {f"RINGLET_{keyword.upper()}": spelled(value) for keyword, value in keywords.items()}


def _from_text(variable: str, text: str, check: object) -> object:
    """A variable's text, as the type that `check` takes."""
    if check is _truth:
        if text.lower() not in _YES + _NO:
            raise ValueError(f"{variable} must be 1 or 0, not '{printable(text)}'")
        return text.lower() in _YES
    if check not in (_count, seconds):
        return text
    try:
        number = float(text)
    except ValueError:
        raise ValueError(f"{variable} must be a number, not '{printable(text)}'") from None
    return int(number) if number.is_integer() else number


def _name(label: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{label} must be a string, not {type(value).__name__}; for a size, write size=")
    if not 0 < len(value) <= MAX_NAME or not value.isprintable():
        raise ValueError(
            f"{label} must be 1 to {MAX_NAME} printable characters, not '{printable(value, 60)}'"
        )
    return value


def whole(label: str, value: object, least: int, most: int | None = None) -> int:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{label} must be a whole number, not {printable(repr(value))}")
    if int(value) < least or (most is not None and int(value) > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{label} must be {bounds}, not {value}")
    return int(value)


def _count(label: str, value: object) -> int:
    return whole(f"{label}, a number of members,", value, 1, MAX_MEMBERS)


def _truth(label: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{label} must be True or False, not {printable(repr(value))}")
    return value


def seconds(label: str, value: object) -> float:
    if not 0 < (number := real(label, value)) < math.inf:
        raise ValueError(f"{label} must be a positive, finite number of seconds, not {plain(value)}")
    return number


def _peers(label: str, value: Any) -> tuple[PeerEntry, ...]:
    try:
        return parse_peers(value)
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None


def _interfaces(label: str, value: object) -> tuple[str, ...]:
    entries = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    selection = []
    for entry in entries:
        if not isinstance(entry, str):
            raise TypeError(f"{label} takes interface names or addresses, not {type(entry).__name__}")
        selection += entry.replace(",", " ").split()
    try:
        check_selection(selection)
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None
    return tuple(selection)


def _on_quorum_loss(label: str, value: object) -> object:
    if value not in ("wait", "fork"):
        raise ValueError(f"{label} must be 'wait' or 'fork', not {printable(repr(value))}")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "name": _name,
    "peers": _peers,
    "interface": _interfaces,
    "on_quorum_loss": _on_quorum_loss,
    **dict.fromkeys(("size", "min_size"), _count),
    **dict.fromkeys(("elastic", "open", "encrypt", "trust_refusals", "primary"), _truth),
    **dict.fromkeys(("timeout", "silence_timeout", "stall_timeout"), seconds),
}
