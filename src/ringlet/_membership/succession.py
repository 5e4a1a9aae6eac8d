"""The view that should follow another, given what its frozen members report."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest

from ringlet._membership.messages import Ready, Report
from ringlet._membership.view import MAX_MEMBERS, Call, Cause, Removal, Terms, View

LEFT = Removal(Cause.LEFT, "left")
DISSOLVED = Removal(Cause.DISSOLVED, "gave way to a group that is further on")


def next_view(
    view: View,
    reports: Mapping[str, Report],
    *,
    missing: Mapping[str, Removal],
    ready: Mapping[str, Ready],
    terms: Terms,
    arrange: Callable[[Sequence[str]], Sequence[str]],
    name: Callable[[str], str],
) -> View:
    """`missing` says why each member without a report has none, and `ready` holds the candidates."""
    removed = dict(missing)
    kept = {member: reports[member] for member in view.members if member in reports}
    _drop_leavers(kept, removed)
    _drop_badly_linked(kept, removed, name)

    level = len({report.done for report in kept.values()}) == 1
    if level and terms.elastic:
        _drop_skippers(kept, removed)
    parked = level and all(report.parked for report in kept.values())
    if parked and any(report.yielding for report in kept.values()):
        return View(view.group, view.epoch + 1, (), (), (), removed=removed | dict.fromkeys(kept, DISSOLVED))

    joiners = _joiners(view, kept, ready) if parked else {}
    release = parked and len(kept) + len(joiners) >= terms.min_size
    if not release:
        joiners = {}
    everyone: dict[str, Report | Ready] = {**kept, **joiners}
    primary = _primary(view, everyone) if terms.elastic else ""
    parts = dict(sorted(everyone.items(), key=lambda part: part[0] != primary))
    members = tuple(parts)
    ring = arrange([member for member in view.ring if member in kept] + list(joiners))
    return View(
        view.group,
        view.epoch + 1,
        members,
        done=tuple(part.done for part in parts.values()),
        order=tuple(members.index(member) for member in ring),
        encrypt=any(part.encrypt for part in parts.values()),
        release=release,
        joined=tuple(joiners),
        removed=removed,
        primary=primary,
        # While someone needs a repair, failing the next operation would put it two behind.
        mismatch=_mismatch(kept) if level else {},
    )


def _primary(view: View, parts: Mapping[str, Report | Ready]) -> str:
    """One that asks for the role takes it from a stand-in. Otherwise it stays where it is."""
    claims = {m: (part.primary, m == view.primary, part.stand_in) for m, part in parts.items()}
    return max((member for member in claims if any(claims[member])), key=claims.__getitem__, default="")


def _drop_leavers(kept: dict[str, Report], removed: dict[str, Removal]) -> None:
    """A leaver stays for another epoch only if it alone holds the latest result."""
    staying = [report.done for report in kept.values() if not report.leaving]
    for member, report in list(kept.items()):
        if report.leaving and (not staying or report.done <= max(staying)):
            del kept[member]
            removed[member] = LEFT


def _drop_badly_linked(
    kept: dict[str, Report], removed: dict[str, Removal], name: Callable[[str], str]
) -> None:
    """Drop the member with the most bad links, the highest rank among equals, until none remain."""
    while kept:
        bad: dict[str, set[str]] = {member: set() for member in kept}
        for member, report in kept.items():
            for peer in report.bad:
                if peer in kept:
                    bad[member].add(peer)
                    bad[peer].add(member)
        worst = max(reversed(bad), key=lambda member: len(bad[member]))
        if not bad[worst]:
            return
        del kept[worst]
        removed[worst] = Removal(
            Cause.EVICTED, "has no working link to " + ", ".join(map(name, sorted(bad[worst])))
        )


def _drop_skippers(kept: dict[str, Report], removed: dict[str, Removal]) -> None:
    """Drop the members that have gone past a step in whose body another waits for them."""
    calls = _pending(kept)
    if not calls or any(call.step is None for call in calls.values()):
        return
    last = min(calls.values(), key=lambda call: (call.step, call.past_body))
    for member, report in list(kept.items()) if last.in_body else ():
        call = calls.get(member, last)
        if report.parked or call.past_body or call.step != last.step:
            del kept[member]
            removed[member] = Removal(Cause.SKIPPED, f"left out a collective of step {last.step}")


def _joiners(view: View, kept: Mapping[str, Report], ready: Mapping[str, Ready]) -> dict[str, Ready]:
    """The candidates that hold this boundary's state and reach every member and each other."""
    done = next(iter(kept.values())).done
    joiners: dict[str, Ready] = {}
    for candidate, claim in sorted(ready.items()):
        fits = candidate not in view.members and len(kept) + len(joiners) < MAX_MEMBERS
        has_primary = any(part.primary for parts in (kept, joiners) for part in parts.values())
        fits = fits and not (claim.primary and has_primary)
        # Of two candidates, the one that was ready first may have had no link to the other yet.
        linked = all(other in claim.reach or candidate in joiners[other].reach for other in joiners)
        if fits and linked and claim.done == done and set(claim.reach).issuperset(kept):
            joiners[candidate] = claim
    return joiners


def _pending(kept: Mapping[str, Report]) -> dict[str, Call]:
    return {
        member: report.pending
        for member, report in kept.items()
        if report.pending and report.pending.number == report.done + 1
    }


def _mismatch(kept: Mapping[str, Report]) -> dict[str, str]:
    calls = _pending(kept)
    if len({call.signature for call in calls.values()}) < 2:
        return {}
    texts = {member: call.text for member, call in calls.items()}
    trees = {member: call.leaves for member, call in calls.items() if call.leaves}
    for leaves in zip_longest(*trees.values(), fillvalue="no further array"):
        if len(set(leaves)) > 1:
            for member, leaf in zip(trees, leaves, strict=True):
                if leaf not in texts[member]:
                    texts[member] += f" with {leaf}"
            break
    return texts
