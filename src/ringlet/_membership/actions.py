"""What the core asks its driver to do."""

from dataclasses import dataclass
from enum import Enum, auto

from ringlet._membership.messages import Message
from ringlet._membership.view import View


class Ending(Enum):
    LEFT = auto()
    EVICTED = auto()
    # The group gave way to another one that is further on.
    DISSOLVED = auto()
    # A fixed group lost a member.
    BROKEN = auto()
    NO_QUORUM = auto()


@dataclass(frozen=True, slots=True)
class Send:
    """Send to each of `peers` that has a link now."""

    peers: tuple[str, ...]
    message: Message


@dataclass(frozen=True, slots=True)
class Installed:
    """This node is a member in `view`. Links of earlier epochs can be closed."""

    view: View


@dataclass(frozen=True, slots=True)
class Ended:
    """This node is no longer a member of `group`."""

    group: str
    ending: Ending
    reason: str


@dataclass(frozen=True, slots=True)
class Warn:
    text: str


Action = Send | Installed | Ended | Warn
