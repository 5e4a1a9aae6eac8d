"""Text from peers and users, made safe to show."""

import math
from collections.abc import Sequence
from pathlib import Path

NAMES_SHOWN = 5


def printable(text: str, limit: int = 200) -> str:
    """Return `text` cut to `limit` characters, with control characters spelled out as escapes."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shown(path: Path) -> str:
    return printable(str(path), 1000)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def listed(names: Sequence[str], count: int = 0) -> str:
    """The first few of `names`, which may themselves be only the first of `count`."""
    more = (count or len(names)) - NAMES_SHOWN
    return ", ".join(map(printable, names[:NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")
