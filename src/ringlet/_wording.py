"""Names a setting in a message as its reader would give it: as a keyword in Python, or a command's flag."""

import contextlib
import json
from collections.abc import Collection, Iterator

# Where a flag is not named after its keyword.
_FLAGS = {"--checkpoint": "--output", "--no-elastic": "--fixed"}

# The flags of the command that this process runs. None in a program.
_offered: Collection[str] | None = None


@contextlib.contextmanager
def in_command(flags: Collection[str]) -> Iterator[None]:
    """Meanwhile, the messages of all threads are for someone who typed a command that has these flags."""
    global _offered
    before, _offered = _offered, flags
    try:
        yield
    finally:
        _offered = before


def worded(*, program: str, command: str) -> str:
    return program if _offered is None else command


def setting(keyword: str, value: object = None) -> str:
    """With `value`, if one is given. A command that lacks the flag reads the variable."""
    if _offered is None:
        text = json.dumps(value) if isinstance(value, str) else value
        return keyword if value is None else f"{keyword}={text}"
    flag = f"--{'no-' * (value is False)}{keyword.replace('_', '-')}"
    if (flag := _FLAGS.get(flag, flag)) in _offered:
        return flag if value is None or isinstance(value, bool) else f"{flag} {value}"
    variable = f"RINGLET_{keyword.upper()}"
    return variable if value is None else f"{variable}={int(value) if isinstance(value, bool) else value}"
