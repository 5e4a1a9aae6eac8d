"""Before training: a machine gets the job if it has none, and finds the group that has the same one."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from ringlet._api import Group
from ringlet._errors import JoinTimeout, MismatchError
from ringlet._finetune.exchange import Exchange
from ringlet._finetune.job import Description, Job
from ringlet._group.engine import Engine
from ringlet._log import log
from ringlet._node.formation import REPORT_AFTER, REPORT_EVERY, form, obstacles
from ringlet._node.loop_thread import start_thread
from ringlet._node.node import Node
from ringlet._recipe import Role

ASK_EVERY = 0.3
# How long a machine that finds another job stays, so that the other machine can find that too.
LINGER = 2.0


class Dropped(KeyboardInterrupt):
    """A helper gives up its job before it has begun. It may come at any moment, as Ctrl-C does."""


def receive_job(exchange: Exchange, timeout: float) -> tuple[Job, str]:
    """The job, and the member that gave it. Time does not count while a machine is preparing one."""
    node, now = exchange.node, time.monotonic()
    node.invitation = "Run `ringlet finetune MODEL DATA` on one machine"
    deadline, next_report = now + timeout, now + REPORT_AFTER
    while True:
        offers = exchange.offers()
        # A running group's job comes first. That of a helper which only waits may be stale.
        running = [peer for peer in offers if (status := node.health(peer).status) and status.members]
        starters = [peer for peer, offer in offers.items() if offer.notice.starter]
        for peer in dict.fromkeys(running + starters):
            try:
                if offers[peer].parts:
                    return exchange.job_of(peer, offers[peer]), peer
            except OSError as error:
                log.warning("the job did not arrive from %s: %s", node.name(peer), error)
        now = time.monotonic()
        if starters:
            deadline = now + timeout
        if now >= min(deadline, next_report):
            report = " ".join(node.call(lambda: obstacles(node)))
            if offers:
                report = (
                    f"Found {node.names(offers)}, with no job either. Give MODEL and DATA on one machine."
                )
            if starters:
                report = f"{node.names(starters)} is reading its data and model."
            if now >= deadline:
                raise JoinTimeout(f"Gave up after {timeout:g} s waiting for a job. {report}")
            log.warning("still waiting for a job. %s", report)
            next_report = now + REPORT_EVERY if timeout < math.inf else math.inf
        time.sleep(ASK_EVERY)


@contextlib.contextmanager
def dropping_without(giver: str, node: Node, throw: Callable[[Dropped], object]) -> Iterator[None]:
    """Until this helper is in a group, it gives up the job if both its giver and any running group go."""
    over, reason = threading.Event(), Dropped(f"{node.name(giver)} has gone, and its job with it.")

    def watch() -> None:
        while not (over.wait(ASK_EVERY / 2) or (search := node.search()).entered):
            if not (node.health(giver).up or search.target or search.pledged):
                throw(reason)
                return

    thread = start_thread("ringlet-giver", watch)
    try:
        yield
    finally:
        over.set()
        thread.join()


def find_group(engine: Engine, exchange: Exchange, description: Description, timeout: float) -> Group:
    """Raises `JoinTimeout`. If a member has another job, a helper gives way, and a starter raises."""
    node = engine.node
    node.invitation = "Run `ringlet finetune --join` on the other machines, or give --size 1 to train alone"
    form(node, node.settings.terms(), timeout)
    node.invitation = "The job may have ended without this machine"
    search = node.search()
    members = (
        search.entered.view.members if search.entered else search.target.members if search.target else ()
    )
    for peer, offer in exchange.offers(set(members) - {node.id}).items():
        with contextlib.suppress(OSError):  # It has gone, and the group will notice.
            theirs = exchange.description_of(peer, offer).recipe
            if differences := description.recipe.differences(theirs, Role.IDENTITY, Role.ADJUSTABLE):
                name = node.name(peer)
                if not exchange.notice.starter:
                    time.sleep(ASK_EVERY)
                    raise Dropped(f"{name} has another job.")
                if search.entered and not offer.notice.starter:
                    continue
                time.sleep(LINGER if search.entered else 0)
                raise MismatchError(
                    f"{name} has another job, which differs in {'; '.join(differences)}. To help with it, "
                    "run `ringlet finetune --join`. To end it, run `ringlet stop`. To run this one beside "
                    "it, give it its own --name."
                )
    return Group(engine)
