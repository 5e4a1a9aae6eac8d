"""Decides whether one state can be loaded into another, from their manifests' trees.

Arrays and objects must be in the same places, and equal in shape and facts. Plain values are free, and
may give way to arrays, as a step count does in a jitted function. An object's own state may be filled in as
it trains, so there only what both sides already have is compared.
"""

from typing import Any

import numpy as np

from ringlet._arrays.frameworks import is_imported
from ringlet._participant import NOT_GIVEN
from ringlet._state.manifest import ArrayNote, Keys, SavedObject, entry_name, notes_in, walk
from ringlet._text import listed, printable

_OBJECT = "an object with a state_dict"
_PLAIN = "no array or object itself"
# What release 0.1.0 stored for the settings that a DiLoCo was not given.
_FORMER = {("outer_lr", "0.8"), ("outer_momentum", "0.6"), ("fragments", "1"), ("compression", "None")}


def _fixed_parts(root: dict[str, Any]) -> dict[Keys, Any]:
    nodes = walk(root, into_objects=False)
    return {keys: node for keys, node in nodes if isinstance(node, ArrayNote | SavedObject)}


def facts(root: dict[str, Any]) -> dict[str, str]:
    """What is true of a state both before and after training, by name."""
    found = {entry_name((name,)): _PLAIN for name in root}
    return found | _facts_of(_fixed_parts(root))


def _facts_of(parts: dict[Keys, Any]) -> dict[str, str]:
    found = {}
    for keys, node in parts.items():
        name = entry_name(keys)
        if isinstance(node, ArrayNote):
            found[name] = str(node)
        else:
            found[name] = _OBJECT
            found.update({name + rest: fact for rest, fact in node.facts.items()})
    return found


def compare(
    mine: dict[str, str], theirs: dict[str, str], *, there: str = "the state to load", at: str = "in"
) -> str | None:
    """How two sets of facts differ, or None if they do not. `theirs` are found `at` `there`."""
    if changed := [name for name in mine if theirs.get(name, mine[name]) != mine[name]]:
        name, ours, other = map(printable, (changed[0], mine[changed[0]], theirs[changed[0]]))
        also = f" (also different: {listed(changed[1:])})" if changed[1:] else ""
        return f"{name} is {ours} here and {other} {at} {there}{also}"
    sides = (("this machine", mine.keys() - theirs.keys()), (there, theirs.keys() - mine.keys()))
    return "; ".join(f"only {side} has {listed(sorted(names))}" for side, names in sides if names) or None


def _compare_object(keys: Keys, mine: Any, theirs: Any) -> str | None:
    here, there = notes_in(mine, keys), notes_in(theirs, keys)
    # An empty array is a placeholder for one of any shape.
    both = [at for at in here if at in there and here[at].nbytes and there[at].nbytes]
    unlike = [at for at in both if str(here[at]) != str(there[at])]
    ours, others = ({entry_name(at): str(side[at]) for at in unlike} for side in (here, there))
    # Arrays that an object lists directly are its weights, unless one side has none yet.
    direct = [[at for at in side if len(at) == len(keys) + 1] for side in (here, there)]
    if all(direct) and isinstance(mine, dict) and isinstance(theirs, dict):
        ours |= {entry_name(at): "" for at in direct[0] if at[-1] not in theirs}
        others |= {entry_name(at): "" for at in direct[1] if at[-1] not in mine}
    return compare(ours, others)


def _foreign(mine: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    here = notes_in(mine)
    for keys, note in notes_in(theirs).items():
        if keys not in here and not is_imported(note.framework):
            return f"{printable(entry_name(keys))} is an array of {note.framework}, which is not in use here"
    return None


def _fills_in(mine: Any, keys: Keys, node: Any) -> bool:
    """Whether `node` is an array for which `mine` has a placeholder: None, an empty container or a number."""
    if not isinstance(node, ArrayNote):
        return False
    for key in keys:
        if mine is None or (isinstance(mine, dict | list) and not mine):
            return True
        try:
            mine = mine[key]
        except (LookupError, TypeError):
            return False
    return mine is None or (node.shape == () and isinstance(mine, int | float | np.number))


def difference(mine: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """Why `theirs` cannot be loaded into `mine`, or None if it can."""
    names = [{entry_name((name,)): "" for name in root} for root in (mine, theirs)]
    incoming = _fixed_parts(theirs)
    incoming = {keys: node for keys, node in incoming.items() if not _fills_in(mine, keys, node)}
    expected = dict.fromkeys(names[1], _PLAIN) | _facts_of(incoming)
    own = facts(mine)
    for name, fact in expected.items():
        if own.get(name) == NOT_GIVEN and (name.rpartition(".")[2], fact) in _FORMER:
            own[name] = fact
    if reason := compare(*names) or compare(own, expected):
        return reason
    for keys, node in _fixed_parts(mine).items():
        other: Any = incoming.get(keys)
        if not isinstance(other, ArrayNote if isinstance(node, ArrayNote) else SavedObject):
            return f"only this machine has {printable(entry_name(keys))}"
        if isinstance(other, SavedObject) and (reason := _compare_object(keys, node.state, other.state)):
            return reason
    return _foreign(mine, theirs)


def local_difference(mine: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """The same for `Local` values. Nobody else needs their shapes, so arrays may come and go."""
    both = mine.keys() & theirs.keys()
    mine, theirs = ({name: root[name] for name in both} for root in (mine, theirs))
    here, there = _fixed_parts(mine), _fixed_parts(theirs)
    fixed = [
        {
            keys: node
            for keys, node in side.items()
            if isinstance(node, SavedObject)
            or (keys in other and node.nbytes and getattr(other[keys], "nbytes", 1))
        }
        for side, other in ((here, there), (there, here))
    ]
    return compare(*map(_facts_of, fixed)) or _foreign(mine, theirs)
