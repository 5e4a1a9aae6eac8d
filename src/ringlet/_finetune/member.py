"""One machine's run from start to end: get the job, find the group, train."""

import contextlib
import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ringlet._finetune import data
from ringlet._finetune.exchange import Exchange, Notice
from ringlet._finetune.meeting import find_group, receive_job
from ringlet._finetune.output import FolderInUse, Output
from ringlet._finetune.preparation import prepare
from ringlet._finetune.reporter import Reporter
from ringlet._finetune.request import Request
from ringlet._finetune.training import Training
from ringlet._finetune.weights import JobWeights, open_store
from ringlet._group.engine import Engine
from ringlet._membership.view import Terms
from ringlet._models import files
from ringlet._node.node import NodeOptions
from ringlet._recipe import Resources
from ringlet._settings import Settings
from ringlet._training.loop.fingerprint import leave_out_program
from ringlet.torch._stage import devices
from ringlet.torch._stage.hf import self_check

log = logging.getLogger("ringlet")

NAME = "finetune"
# The default for the first meeting, which waits for a person to walk to the other machines.
MEETING_TIMEOUT = 600.0


def take_part(
    start: tuple[Request, data.Source] | None,
    folder: Path | None,
    resources: Resources,
    keywords: Mapping[str, Any],
    reporter: Reporter,
) -> None:
    """Start a job, or with None take that of another machine. `keywords` are those of `join`."""
    given = Settings.resolve({"name": NAME, "timeout": MEETING_TIMEOUT, "elastic": True}, **keywords)
    settings = Settings.resolve({"name": NAME, "elastic": given.size != 1}, **keywords)
    if start is None and settings.size == 1:
        raise ValueError(
            "A size of 1 trains alone, so there is no job to join. Leave out --size or RINGLET_SIZE."
        )
    devices.choose(resources.device)  # A wrong one is refused before the others count on this machine.
    leave_out_program()  # The machines' options differ, and they compare their jobs instead.
    alone = settings.size == 1 and not settings.elastic

    with contextlib.ExitStack() as stack:
        output = _open_output(folder, stack, joining=start is None)
        engine = Engine(settings, NodeOptions(offline=alone))
        stack.callback(engine.close, hurry=True)
        reporter.watch(engine.monitor.holdup)
        exchange = Exchange(engine, Notice(preparing=start is not None, keeps_result=output is not None))
        if start:
            job, origin = prepare(*start, settings.terms(), reporter, output.earlier if output else None)
        else:
            reporter.say("Looking for a job...")
            (job, giver), origin = receive_job(exchange, given.timeout), None
            reporter.say(f"Got the job from {giver}.")
            # This machine may have another release of transformers. The others must not count on it then.
            self_check.verified_layout(files.settings(files.CONFIG, job.files[files.CONFIG]))
            engine.node.settings = Settings.resolve(_defaults(job.description.terms), **keywords)
        reporter.job(job.description)
        if output:
            output.claim(job.description)
        store = stack.enter_context(contextlib.closing(open_store(job, origin.folder if origin else None)))
        weights = JobWeights(job, store, exchange, reporter)
        exchange.share(job, store)

        if start and not alone:
            reporter.invite(_join_options(settings))
        group = stack.enter_context(find_group(engine, exchange, job.description, given.timeout))
        stack.callback(weights.closed.set)
        try:
            Training(job, group, exchange, weights, output, reporter).run(resources)
        except KeyboardInterrupt:
            if output and any(output.checkpoints.glob("*")):
                reporter.say(f"Stopped. The same command resumes the run from {output.checkpoints}.")
            raise


def _open_output(folder: Path | None, stack: contextlib.ExitStack, *, joining: bool) -> Output | None:
    if folder is None:
        if not joining:
            log.warning("there is no --output, so this machine keeps no checkpoints to resume from")
        return None
    try:
        return stack.enter_context(contextlib.closing(Output(folder)))
    except FolderInUse as error:  # As when the machines share a disk, and were given the same options.
        log.warning("%s, so this one writes nothing there", error)
        return None


def _defaults(terms: Terms) -> dict[str, Any]:
    """What must agree with the starter. Whether a machine is the primary, or encrypts, is its own choice."""
    shared = {"size": terms.size, "elastic": terms.elastic, "min_size": terms.min_size}
    return {"name": NAME, "on_quorum_loss": "fork" if terms.fork else "wait", **shared}


def _join_options(settings: Settings) -> str:
    return f" --name {shlex.quote(settings.name)}" * (settings.name != NAME) + " --open" * settings.open
