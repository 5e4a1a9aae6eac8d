"""The errors of operations, in words that name the machine, the operation and what to do next."""

from collections.abc import Callable, Mapping

from ringlet._errors import Evicted, MismatchError, PeerLost, QuorumLost, RingletError
from ringlet._membership.actions import Ended, Ending
from ringlet._text import printable
from ringlet._wording import setting, worded

AFTER_LOSS = "Restart the job on every machine, or use join(elastic=True) to carry on without a member."


def peer_lost(operation: str, reason: str) -> PeerLost:
    advice = worded(program=AFTER_LOSS, command="Run the command again on every machine.")
    return PeerLost(f"{operation}: {printable(reason, 2000)}. {advice}")


def mismatch(operation: str, calls: Mapping[str, str], name: Callable[[str], str]) -> MismatchError:
    callers: dict[str, list[str]] = {}
    for member, call in calls.items():
        callers.setdefault(printable(call, 500), []).append(name(member))
    if len(callers) == 1:  # The difference is in a part that the texts leave out.
        listed = f"{', '.join(map(name, calls))} passed different arrays to {next(iter(callers))}"
    else:
        listed = "; ".join(f"{', '.join(names)} called {call}" for call, names in callers.items())
    return MismatchError(f"{operation}: {listed}. Every member must make the same calls in the same order.")


def ended(operation: str, end: Ended) -> RingletError:
    reason = printable(end.reason, 2000)
    match end.ending:
        case Ending.BROKEN:
            return peer_lost(operation, end.reason)
        case Ending.NO_QUORUM:
            return QuorumLost(
                f"{operation}: only {reason}. Going on could leave two groups training. Restart the job, "
                f"with {setting('primary', True)} on the machine that should win an even split, or with "
                f"{setting('on_quorum_loss', 'fork')} to go on regardless."
            )
        case Ending.EVICTED | Ending.DISSOLVED:
            advice = worded(
                program="Inside `with step:` in `group.steps` it rejoins by itself.",
                command="Run the command again to rejoin.",
            )
            return Evicted(f"{operation}: the group went on without this process, which {reason}. {advice}")
        case Ending.LEFT:
            return RingletError(f"{operation}: this process has left the group.")


def stopped(operation: str, reason: str) -> RingletError:
    return RingletError(f"{operation}: {reason}.")
