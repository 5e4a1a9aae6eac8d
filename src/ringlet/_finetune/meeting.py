"""Before training: a machine gets the job if it has none, and finds the group that has the same one."""

import contextlib
import logging
import time

from ringlet._api import Group
from ringlet._errors import JoinTimeout, MismatchError
from ringlet._finetune.exchange import Exchange
from ringlet._finetune.job import Description, Job
from ringlet._group.engine import Engine
from ringlet._node.formation import REPORT_AFTER, REPORT_EVERY, form, obstacles
from ringlet._recipe import Role

log = logging.getLogger("ringlet")

ASK_EVERY = 0.3
# How long a machine that finds another job stays, so that the other machine can find that too.
LINGER = 2.0


def receive_job(exchange: Exchange, timeout: float) -> tuple[Job, str]:
    """The job, and the name of its giver. Time does not count while a machine is preparing one."""
    node, now = exchange.node, time.monotonic()
    node.invitation = "Run `ringlet finetune MODEL DATA` on one machine"
    deadline, next_report = now + timeout, now + REPORT_AFTER
    while True:
        offers = exchange.offers()
        # A running group's job comes before that of a machine that has only just started another.
        for peer in sorted(
            offers, key=lambda peer: not ((status := node.health(peer).status) and status.members)
        ):
            try:
                if offers[peer].parts:
                    return exchange.job_of(peer, offers[peer]), node.name(peer)
            except OSError as error:
                log.warning("the job did not arrive from %s: %s", node.name(peer), error)
        now = time.monotonic()
        if preparing := [peer for peer, offer in offers.items() if offer.notice.preparing]:
            deadline = now + timeout
        if now >= min(deadline, next_report):
            report = " ".join(node.call(lambda: obstacles(node)))
            if offers:
                report = (
                    f"Found {node.names(offers)}, with no job either. Give MODEL and DATA on one machine."
                )
            if preparing:
                report = f"{node.names(preparing)} is reading its data and model."
            if now >= deadline:
                raise JoinTimeout(f"Gave up after {timeout:g} s waiting for a job. {report}")
            log.warning("still waiting for a job. %s", report)
            next_report = now + REPORT_EVERY
        time.sleep(ASK_EVERY)


def find_group(engine: Engine, exchange: Exchange, description: Description, timeout: float) -> Group:
    """Raises `JoinTimeout`, or `MismatchError` if a member has another job."""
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
                time.sleep(LINGER if search.entered else 0)
                raise MismatchError(
                    f"{name} has another job, which differs in {'; '.join(differences)}. To help with it, "
                    "run `ringlet finetune --join`. To run this one beside it, give it its own --name."
                )
    return Group(engine)
