"""What the user asks for. It imports nothing that is slow to import, so that `--help` is quick."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Request:
    model: str
    data: str
    #: The fields of `Recipe` that the user gave. The others are a stored run's, or else the defaults.
    given: dict[str, Any] = field(default_factory=dict)
    dry_run: bool = False
