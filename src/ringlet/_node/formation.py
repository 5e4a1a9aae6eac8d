"""Waiting for a group, and saying what stands in the way."""

import errno
import itertools
import time
from collections.abc import Callable

from ringlet._errors import JoinTimeout
from ringlet._log import log
from ringlet._membership.view import MAX_MEMBERS, Terms
from ringlet._network import platform
from ringlet._network.addresses import CONTROL_PORT, CONTROL_PORTS, DATA_PORT
from ringlet._network.transport.dial import advice_for
from ringlet._node.node import Node
from ringlet._text import printable
from ringlet._wording import setting, worded

REPORT_AFTER = 5.0
REPORT_EVERY = 30.0
MOST_NOTES = 12
# A little longer than a node takes to ask for an introduction again.
COMPLAINT_LIFE = 12.0


def wait_and_explain(
    node: Node,
    condition: Callable[[], object],
    timeout: float,
    goal: str,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Wait for `condition`, and log the obstacles now and then. Raises `JoinTimeout` with them."""
    started = time.monotonic()
    until = min(REPORT_AFTER, timeout)

    def over() -> bool:
        return bool(condition()) or time.monotonic() - started >= until

    while True:
        node.wait(over, check)
        report = node.call(lambda: None if condition() else " ".join(obstacles(node)))
        if report is None:
            return
        if until >= timeout:
            raise JoinTimeout(f"Gave up after {timeout:g} s waiting for {goal}. {report}")
        log.warning("still waiting for %s. %s", goal, report)
        until = min(until + REPORT_EVERY, timeout)


def form(node: Node, terms: Terms, timeout: float, check: Callable[[], None] = lambda: None) -> None:
    """Return once this node is in a group, or has found a running elastic one. May be tried again."""

    def found() -> bool:
        search = node.search()
        running = search.target is not None and not search.pledged and not search.other_primary
        return not search.active or running

    def check_and_refuse() -> None:
        check()
        if (search := node.search()).other_primary and not search.pledged:
            raise JoinTimeout(
                f"'{node.settings.name}' has two primaries: {node.names([node.id, search.other_primary])}. "
                f"Give {setting('primary', True)} or RINGLET_PRIMARY to one process only."
            )

    def give_up() -> bool:
        if not (too_late := found()):
            node.stop_seeking()
        return too_late

    node.seek(terms)
    wanted = f"{terms.size}" if terms.size and not terms.elastic else f"at least {terms.least}"
    try:
        wait_and_explain(
            node, found, timeout, f"{wanted} members of '{node.settings.name}'", check_and_refuse
        )
    except Exception:
        if node.closed or not node.call(give_up):
            raise
    target = node.search().target
    if target and len(target.members) >= MAX_MEMBERS:
        raise JoinTimeout(
            f"The group '{node.settings.name}' is full: it has the most, {MAX_MEMBERS} members."
        )


def obstacles(node: Node) -> list[str]:
    """Sentences on who was found, and what is wrong with the others. Runs on the node's thread."""
    usable, notes = _describe_peers(node)
    found = f"Found {len(usable) + 1}: {', '.join(['this process', *map(node.name, usable)])}"
    notes += node.mesh.incompatible.values()
    # A node with another key may be somebody else's, and no reason for the wait.
    explained = len(notes) > len(node.mesh.incompatible)
    notes += [
        f"The peer {entry} gave no answer: {why}" for entry, why in node.finder.unanswered.items() if why
    ]
    del notes[MOST_NOTES:]
    if node.mesh.other_jobs:
        notes.append(f"A job with another name runs on {', '.join(sorted(node.mesh.other_jobs))}")
    if not explained and (shortage := platform.descriptor_advice(" ".join(notes))):
        notes.append(shortage)
    elif not explained:
        notes += _why_nobody_else(node, alone=not usable)
    elif node.finder.discovery and node.finder.discovery.problem:
        notes.append(node.finder.discovery.problem)
    return [f"{printable(note, 1000).rstrip('.')}." for note in [found, *notes]]


def _describe_peers(node: Node) -> tuple[list[str], list[str]]:
    search, name = node.search(), node.name
    terms = search.terms or node.settings.terms()
    usable: list[str] = []
    notes = []
    for peer in node.mesh.peers.values():
        status = node.health(peer.info.id).status if peer.info else None
        if peer.link is None and peer.trouble:
            advice = advice_for(peer.trouble) or (
                f"Let one of them accept TCP ports {CONTROL_PORT} and {DATA_PORT} "
                f"(up to {CONTROL_PORTS[-1] + 1} if it runs several ringlet processes)"
            )
            notes.append(
                f"{peer.label} was seen, but neither it nor {node.transport.info.host} can connect to the "
                f"other ({peer.trouble}). {advice}"
            )
        elif peer.info is None or status is None:
            continue
        elif status.terms and (conflict := terms.conflict(status.terms)):
            notes.append(f"{peer.label} cannot be grouped with: {conflict}")
        elif status.members and not terms.elastic:
            notes.append(f"A group of this name is already full, with {node.names(status.members)}")
        else:
            usable.append(peer.info.id)
            if status.terms is None:
                notes.append(f"{peer.label} is connected, but is not yet ready to join")
    for pair in _cut_off(node):
        notes.append(f"{' and '.join(sorted(map(name, pair)))} cannot connect to each other")
    if search.unreached:
        notes.append(f"The group is running, but this process cannot reach {node.names(search.unreached)}")
    elif search.target:
        steps = worded(program="the steps of `group.steps`", command="its steps")
        notes.append(f"The group is running, and admits newcomers only between {steps}")
    return usable, list(dict.fromkeys(notes))


def _cut_off(node: Node) -> list[tuple[str, str]]:
    """Pairs of peers that have told a founder so, or that both keep asking to be introduced."""
    pairs = [(member, other) for member, missing in node.search().unlinked.items() for other in missing]
    since = node.thread.loop.time() - COMPLAINT_LIFE
    for a, b in itertools.combinations(node.mesh.linked(), 2):
        complained = min(a.cannot_dial.get(b.tag, since), b.cannot_dial.get(a.tag, since))
        if a.info and b.info and complained > since:
            pairs.append((a.info.id, b.info.id))
    return pairs


def _why_nobody_else(node: Node, *, alone: bool) -> list[str]:
    discovery, local = node.finder.discovery, node.transport.local
    if node.absence:
        return [node.absence]
    notes = [node.invitation]
    by_address = f"give the address of one of them with {setting('peers', 'HOST')} or RINGLET_PEERS"
    if all(address.loopback for address in local):
        notes.append("Only the loopback interface is in use, so other machines cannot be found")
    elif discovery and discovery.problem:
        notes.append(f"{discovery.problem.rstrip('.')}; {by_address}")
    elif discovery and not discovery.heard_others:
        notes.append(f"No multicast was heard from any other machine. If they are running, {by_address}")
    elif discovery and alone:
        notes.append(f"If they are running, {by_address}")
    # A Mac that is denied the local network may see no error, only nobody.
    if alone and (hint := platform.unreachable_hint(OSError(errno.EHOSTUNREACH, ""))):
        notes += [] if discovery and hint in discovery.problem else [hint]
    return [*notes, "`ringlet doctor` checks the network"]
