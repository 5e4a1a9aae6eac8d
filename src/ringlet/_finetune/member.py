"""One machine's run from start to end: get the job, find the group, train."""

import contextlib
import math
import shlex
import signal
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from ringlet._errors import RingletError
from ringlet._finetune import data
from ringlet._finetune.exchange import Exchange, Notice
from ringlet._finetune.kept import kept_checkpoints
from ringlet._finetune.meeting import Dropped, dropping_without, find_group, receive_job
from ringlet._finetune.output import FolderInUse, Output
from ringlet._finetune.preparation import prepare
from ringlet._finetune.reporter import Reporter
from ringlet._finetune.training import Training
from ringlet._finetune.weights import JobWeights, open_store
from ringlet._group.engine import Engine
from ringlet._launch.commands import handling
from ringlet._log import log
from ringlet._membership.view import Terms
from ringlet._models import files
from ringlet._node.node import NodeOptions
from ringlet._pipeline.brake import Brake
from ringlet._pipeline.progress import Stopped, Wish
from ringlet._recipe import Request, Resources
from ringlet._settings import Settings
from ringlet._text import printable
from ringlet._training.loop.fingerprint import leave_out_program
from ringlet.torch._stage import devices
from ringlet.torch._stage.hf import self_check

NAME = "finetune"
# The default for the first meeting, which waits for a person to walk to the other machines.
MEETING_TIMEOUT = 600.0
# After a job that failed here, so that this machine does not keep interrupting the others with it.
PAUSE_AFTER_ERROR = 15.0


class Interrupts:
    """Until there is a `brake` to pull, Ctrl-C or SIGTERM raises `KeyboardInterrupt`. So does the second."""

    def __init__(self, *, starter: bool) -> None:
        self._starter, self._thrown = starter, list[KeyboardInterrupt]()
        self.brake: Brake | None = None

    def throw(self, reason: KeyboardInterrupt | None = None) -> None:
        """From another thread: raise `reason` on the main one, whatever that is doing."""
        self._thrown.append(reason or Stopped())
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def handle(self, number: int) -> None:
        if self._thrown:
            raise self._thrown.pop()
        wish = Wish.STOP if self._starter and number == signal.SIGINT else Wish.LEAVE
        if not (self.brake and self.brake.press(wish)):
            raise KeyboardInterrupt


@dataclass
class Member:
    """It handles signals, so it is for the main thread."""

    #: None takes the job of another machine.
    start: tuple[Request, data.Source] | None
    folder: Path | None
    resources: Resources
    #: Those of `join`.
    keywords: Mapping[str, Any]
    reporter: Reporter
    #: A helper waits for a job without limit, and an error in one does not end it.
    stays: bool = False
    #: All other members are this command's own processes, so nobody is invited.
    private: bool = False

    def take_part(self) -> None:
        """In one job. Raises `KeyboardInterrupt` if the user ends it here, or its own job is stopped."""
        self._blames_job, self._interrupts = False, Interrupts(starter=self.start is not None)
        devices.choose(self.resources.device)  # A wrong one is refused before others count on this machine.
        leave_out_program()  # The machines' options differ, and they compare their jobs instead.
        try:
            with handling([signal.SIGINT, signal.SIGTERM], self._interrupts.handle):
                while not self._see_a_job_through():
                    self._interrupts.brake = None
        except Stopped:
            if self.start:
                raise
            self.reporter.say("This machine has left the job." if self._pressed else "The job was stopped.")
        except (RingletError, ValueError) as error:
            if not (self.stays and self._blames_job):
                raise
            log.error("%s", printable(str(error), 2000))
            time.sleep(PAUSE_AFTER_ERROR * (not self._pressed))
        if self._pressed and not self.start:
            raise KeyboardInterrupt

    @property
    def _pressed(self) -> bool:
        return bool(self._interrupts.brake and self._interrupts.brake.pressed)

    def _see_a_job_through(self) -> bool:
        try:
            with contextlib.ExitStack() as stack:
                self._meet(stack).run(self.resources)
        except Dropped as reason:
            self.reporter.say(str(reason))
            return False
        return True

    def _meet(self, stack: contextlib.ExitStack) -> Training:
        start, keywords, reporter, interrupts = self.start, self.keywords, self.reporter, self._interrupts
        defaults = {"name": NAME, "timeout": MEETING_TIMEOUT, "elastic": True, "primary": True}
        given = Settings.resolve(defaults, **keywords)
        defaults = {"name": NAME, "elastic": given.size != 1, "stand_in": bool(start) and given.primary}
        settings = Settings.resolve(defaults, **keywords)
        if start is None and settings.size == 1:
            raise ValueError(
                "A size of 1 trains alone, so there is no job to join. Leave out --size or RINGLET_SIZE."
            )
        alone = settings.size == 1 and not settings.elastic

        output = _open_output(self.folder, stack) if self.folder else None
        engine = Engine(settings, NodeOptions(offline=alone))
        stack.callback(engine.close, hurry=True)
        engine.node.set_repeatable(True)
        exchange = Exchange(engine, Notice(starter=start is not None))
        if start:
            engine.monitor.stop_with(interrupts.throw)
            job, origin = prepare(*start, settings.terms(), reporter, output.earlier if output else None)
            job = replace(job, description=structs.replace(job.description, run=output.run if output else ""))
        else:
            reporter.say("Looking for a job...")
            self._blames_job = True
            (job, giver), origin = receive_job(exchange, math.inf if self.stays else given.timeout), None
            reporter.say(f"Got the job from {engine.node.name(giver)}.")
            stack.enter_context(dropping_without(giver, engine.node, interrupts.throw))
            # This machine may have another release of transformers. The others must not count on it then.
            self_check.verified_layout(files.settings(files.CONFIG, job.files[files.CONFIG]))
            engine.node.settings = Settings.resolve(_defaults(job.description.terms), **keywords)
        reporter.job(job.description)
        if output:
            output.claim(job.description)
        checkpoints = output.checkpoints if output else kept_checkpoints(job.description, stack)
        store = stack.enter_context(contextlib.closing(open_store(job, origin.folder if origin else None)))
        weights = JobWeights(job, store, exchange, reporter)
        exchange.share(job, store)

        if self.private:
            engine.node.absence = "This command's other processes are still starting"
        elif start and not alone:
            reporter.say(_invitation(settings))
        group = stack.enter_context(find_group(engine, exchange, job.description, given.timeout))
        stack.callback(weights.closed.set)
        reporter.watch(engine.monitor.holdup)
        interrupts.brake = brake = Brake(group, interrupts.throw)
        if start and not group.admitted:
            brake.at_stake = 0  # The running group has steps that belong in this machine's folder.
        return Training(job, group, exchange, weights, output, checkpoints, reporter, brake)


def _open_output(folder: Path, stack: contextlib.ExitStack) -> Output | None:
    try:
        return stack.enter_context(contextlib.closing(Output(folder)))
    except FolderInUse as error:  # As when the machines share a disk, and were given the same options.
        log.warning("%s, so this one writes nothing there", error)
        return None


def _defaults(terms: Terms) -> dict[str, Any]:
    """What must agree with the starter. Whether a machine is the primary, or encrypts, is its own choice."""
    shared = {"size": terms.size, "elastic": terms.elastic, "min_size": terms.min_size}
    return {"name": NAME, "on_quorum_loss": "fork" if terms.fork else "wait", **shared}


def _invitation(settings: Settings) -> str:
    options = f" --name {shlex.quote(settings.name)}" * (settings.name != NAME) + " --open" * settings.open
    return f"Waiting for the others (--size 1 trains alone). On each, run: ringlet finetune --join{options}"
