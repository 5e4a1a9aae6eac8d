"""Both sides of a pause between steps: the members that wait, and the newcomer that they wait for."""

import contextlib
from collections.abc import Iterator

from ringlet._errors import Evicted, JoinTimeout, MismatchError, QuorumLost, RingletError
from ringlet._group import failures
from ringlet._group.runner import Runner
from ringlet._log import log
from ringlet._membership.actions import Ending
from ringlet._membership.driver import Driver, GroupHandle
from ringlet._membership.liveness import PROBE_INTERVAL
from ringlet._membership.messages import Offer
from ringlet._membership.view import MAX_MEMBERS, Members
from ringlet._training.loop.ports import Peers, Replica
from ringlet._wording import setting

REPORT_AFTER = 10.0
REPORT_EVERY = 60.0


def park(peers: Peers, runner: Runner, replica: Replica, step: int) -> None:
    """Wait before `step` until a view releases the group. Raises `Evicted` if it goes on without this one."""
    node, membership, limit = peers.node, runner.membership, peers.settings.stall_timeout
    min_size, short_since = membership.terms.min_size, None
    next_probe, next_report = node.now() + PROBE_INTERVAL, 0.0
    since = node.now()

    def check() -> None:
        nonlocal short_since, next_probe, next_report
        if runner.stopped:
            raise failures.stopped(f"step {step}", runner.stopped)
        if end := membership.ended:
            if end.ending is Ending.DISSOLVED:
                log.warning("another group of this job is further on: the %d steps made here are lost", step)
            raise failures.ended(f"step {step}", end)
        size, now = len(membership.view.members), node.now()
        if now >= next_probe:
            next_probe = now + PROBE_INTERVAL
            node.probe(membership.others)
        if size >= min_size:
            short_since = None
            if now >= max(next_report, since + REPORT_AFTER):
                next_report = now + REPORT_EVERY
                log.warning(
                    "paused before step %d for %.0f s, %s", step, now - since, _awaited(node, membership)
                )
            return
        # Time in which a newcomer is taking the state does not count.
        short_since = max([now if short_since is None else short_since, *membership.loading.values()])
        least = setting("min_size")
        if now - short_since >= limit:
            raise QuorumLost(
                f"step {step}: the group has had {size} of the {min_size} members that {least} asks for "
                f"for {limit:g} s. Start another machine sooner, or lower {least}."
            )
        if now >= next_report:
            next_report = now + REPORT_EVERY
            log.warning("paused before step %d with %d members, as %s is %d", step, size, least, min_size)

    try:
        with replica.serving(f"{runner.done}@{step}"):
            node.call(lambda: membership.park(step))
            node.wait(lambda: membership.parked is None and not membership.ended, check)
    except Evicted:
        raise
    except BaseException as error:
        runner.abandon(error)
        raise
    runner.resume()


def _awaited(node: Driver, membership: GroupHandle) -> str:
    """Only the leader knows which members have parked."""
    names, leader = node.names, membership.view.members[0]
    if leader != node.id:
        return f"until all members have ended their step and {node.name(leader)} has served any newcomer"
    if late := membership.unparked():
        return f"waiting for {names(late)} to end the step"
    return "while a newcomer takes the state or another group is compared with this one"


def enter(peers: Peers, replica: Replica, loop: object, *, returning: bool) -> GroupHandle:
    """Be admitted, with the group's state; or else found a group with others."""
    node, settings = peers.node, peers.settings
    # A newcomer fetches frozen entries while the group trains, and asks for a pause only after that.
    applied = returning
    # Whether the last offer's state has arrived, if there was an offer.
    loaded: bool | None = None

    def news() -> bool:
        now = node.search()
        ready = not applied and (now.target is None or now.target.schema)
        return bool(now.entered or now.offered or ready) or bool(now.target) != bool(search.target)

    def seek() -> None:
        if not node.search().active and node.membership() is None:  # An earlier loop has given up.
            node.seek(settings.terms())

    deadline = node.now() + settings.stall_timeout
    try:
        node.call(seek)
        while (search := node.search()).entered is None:
            started = node.now()
            if not applied and (search.target is None or search.target.schema):
                if search.target and search.target.schema == replica.schema:
                    _take_frozen(node, replica, search.target.members)
                peers.set_schema(loop, replica.schema)
                applied = True
            elif offer := node.take_offer():
                deadline = deadline if loaded is not None else started + settings.stall_timeout
                loaded = _take_state(node, replica, *offer)
            else:
                limit = max(deadline - node.now(), 0.0) if search.target else settings.timeout
                node.probe(search.target.members if search.target else ())
                try:
                    peers.wait_to_enter(news, round(limit, 1))
                except JoinTimeout:
                    if not _is_at_work(node, loaded, settings.stall_timeout):
                        raise
                    deadline = node.now() + settings.stall_timeout
                continue
            deadline += node.now() - started
    except BaseException as error:
        with contextlib.suppress(RingletError):  # The group is closed.
            node.stop_seeking()
        if returning and isinstance(error, JoinTimeout):
            raise Evicted(
                f"This process was left out of the group, and cannot get back in. {error}"
            ) from None
        raise
    peers.set_schema(loop, replica.schema)
    return search.entered


def _is_at_work(node: Driver, loaded: bool | None, limit: float) -> bool:
    """Whether the group is still in the step before its first offer, or still serving another newcomer."""
    search = node.search()
    target = search.target
    if not (target and target.schema) or len(target.members) >= MAX_MEMBERS or search.other_primary:
        return False
    if search.unreached or any(node.health(member).quiet_for >= limit for member in target.members):
        return False
    return loaded is None or (loaded and target.parked is not None)


def _take_frozen(node: Driver, replica: Replica, members: Members) -> None:
    """Whatever this fails to fetch comes with the rest of the state."""
    with _loading(node):
        # The leader serves the rest, so the others are asked first.
        for donor in reversed(members):
            if node.health(donor).up:
                try:
                    return replica.fetch_frozen(donor)
                except OSError as error:
                    log.warning("the frozen weights from %s did not arrive: %s", node.name(donor), error)


def _take_state(node: Driver, replica: Replica, donor: str, offer: Offer) -> bool:
    """If this fails, the group makes another offer later, from another member if need be."""
    try:
        with _loading(node):
            replica.fetch(donor, f"{offer.done}@{offer.step}")
            node.state_loaded(offer)
    except MismatchError as error:
        raise MismatchError(f"This process cannot join {node.name(donor)}: {error}") from None
    except OSError as error:
        log.warning("the state from %s did not arrive: %s", node.name(donor), str(error) or "timed out")
        return False
    return True


@contextlib.contextmanager
def _loading(node: Driver) -> Iterator[None]:
    node.note_loading()
    try:
        yield
    except MismatchError as error:
        node.stop_loading(str(error)[:1000])
        raise
    except OSError:
        node.stop_loading()
        raise
    node.stop_loading()
