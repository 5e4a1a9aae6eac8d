"""What members compare when they meet, to notice that they would not train the same thing.

Versions, optimiser settings and the names of options travel as they are. The script, the values of arguments
and the data may be secret, so they travel as keyed digests. Whatever only one side knows is no difference.
"""

import codecs
import functools
import hmac
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from ringlet._participant import participant_of
from ringlet._text import printable
from ringlet._wire import Packed

_ARRAY_LIBRARIES = ("torch", "jax", "mlx.core")
_TRAINING_LIBRARIES = ("transformers", "peft", "trl", "accelerate", "datasets", "lightning", "flax", "optax")
_OPTION = re.compile(r"(--[A-Za-z][\w.-]{0,60}|-[A-Za-z]{1,3})(?:=(.*))?", re.DOTALL)
_SET_BY_LAUNCHERS = ("--local-rank", "--local_rank")
_SHOWN = 5

_program_counts = True


class Fingerprint(Packed, frozen=True):
    script: bytes | None
    arguments: dict[str, bytes] | None  # By option. What comes before the first is under "".
    versions: dict[str, str]
    settings: dict[str, str]
    samples: dict[str, dict[bytes, bytes]]  # What was sampled, then the name of a part, then its value.


def leave_out_program() -> None:
    """For a program that distributes its own settings: its script and arguments are then not compared."""
    global _program_counts
    _program_counts = False


def fingerprint(
    objects: Iterable[object], settings: Mapping[str, str], key: bytes, streams: Mapping[str, bytes]
) -> Fingerprint:
    """Of this process and the `objects` in its state. It may read a few examples: call it once for a loop.

    `settings` maps a printable name to a value that is no secret. `key` is equal on all members. `streams`
    has the first position of each stream that is not in a `Local`.
    """

    def digest(data: bytes) -> bytes:
        return hmac.digest(key, data, "sha256")[:8]

    script = _script() if _program_counts else None
    # A notebook's arguments are those of its kernel.
    has_arguments = script is not None or (_program_counts and sys.argv[:1] == ["-c"])
    options = {
        name: digest(os.fsencode("\0".join(values))) for name, values in _options(sys.argv[1:]).items()
    }
    samples: dict[str, dict[bytes, bytes]] = {}
    for index, participant in enumerate(filter(None, map(participant_of, objects))):
        for subject, parts in participant.samples().items():
            digests = {digest(os.fsencode(f"{index} {name}")): digest(data) for name, data in parts.items()}
            samples.setdefault(subject, {}).update(digests)
    for name, position in streams.items():
        subject = (
            f"the start of {printable(name)} (all will read the same data, unless it is in ringlet.Local)"
        )
        samples[subject] = {b"": digest(position)}
    return Fingerprint(
        None if script is None else digest(script),
        options if has_arguments else None,
        _versions(),
        dict(settings),
        samples,
    )


def differences(mine: Fingerprint, theirs: Fingerprint) -> list[str]:
    """Printable phrases, such as "the script" and "the version of torch (2.9.0 there, 2.13.0 here)"."""
    found = []
    if mine.script and theirs.script and mine.script != theirs.script:
        found.append("the script")
    if mine.arguments is not None and theirs.arguments is not None and mine.arguments != theirs.arguments:
        names = sorted({name for name, _ in mine.arguments.items() ^ theirs.arguments.items()})
        shown = [printable(name, 64) or "positional" for name in names]
        found.append(f"the arguments ({', '.join(_first(shown))})")
    found += _first([f"the version of {text}" for text in _changed(mine.versions, theirs.versions)])
    found += _first(_changed(mine.settings, theirs.settings))
    for subject, parts in mine.samples.items():
        if any(theirs.samples.get(subject, {}).get(name, value) != value for name, value in parts.items()):
            found.append(subject)
    return found


def portable(text: str) -> str:
    """`text`, or its last part if it is a path that depends on where a machine keeps its files."""
    if text.startswith(("/", "~/", "../")):
        return os.path.basename(text.rstrip("/"))
    return text.removeprefix("./").rstrip("/")


def _changed(mine: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return [
        f"{printable(name)} ({printable(theirs[name], 64)} there, {printable(value, 64)} here)"
        for name, value in mine.items()
        if theirs.get(name, value) != value
    ]


def _first(phrases: list[str]) -> list[str]:
    return phrases if len(phrases) <= _SHOWN else [*phrases[:_SHOWN], f"{len(phrases) - _SHOWN} more"]


@functools.cache  # The file may be edited while the program runs.
def _script() -> bytes | None:
    """The main script, without what an editor, git or an installer changes for one machine."""
    try:
        source = Path(vars(sys.modules["__main__"])["__file__"]).read_bytes()
    except (KeyError, OSError, TypeError):
        return None
    lines = [line.rstrip() for line in source.removeprefix(codecs.BOM_UTF8).splitlines()]
    return b"\n".join(line for line in lines if line and not line.startswith(b"#!"))


def _options(arguments: list[str]) -> dict[str, list[str]]:
    """The values after each option, so that neither their order nor an equals sign matters."""
    options: dict[str, list[str]] = {}
    name = ""
    for argument in arguments:
        if option := _OPTION.fullmatch(argument):
            name = option[1]
            options.setdefault(name, []).extend([] if option[2] is None else [portable(option[2])])
        else:
            options.setdefault(name, []).append("=".join(map(portable, argument.split("=", 1))))
        if name in _SET_BY_LAUNCHERS and options[name]:
            del options[name]
            name = ""
    return options


def _versions() -> dict[str, str]:
    """Without the build, as in `+cpu`. NumPy counts only where no other library holds the arrays."""
    arrays = [name for name in _ARRAY_LIBRARIES if name in sys.modules] or ["numpy"]
    found = {
        name: getattr(sys.modules.get(name), "__version__", "") for name in (*arrays, *_TRAINING_LIBRARIES)
    }
    return {name.partition(".")[0]: str(text).partition("+")[0] for name, text in found.items() if text}
