"""`ringlet stop`."""

import asyncio
import time

import click

from ringlet._cli.options import Keywords, join_options
from ringlet._cli.status import REFRESH, TIMEOUT
from ringlet._diagnosis.status import StatusCollector
from ringlet._errors import RingletError
from ringlet._settings import Settings
from ringlet._text import printable

REPORT_EVERY = 30.0


@click.command()
@join_options("name", "peers", "interface", "open", "timeout")
def stop(settings: Keywords) -> None:
    """Save the running fine-tune, and stop it on every machine.

    Any paired machine can. If several jobs run, --name says which. The job's own command resumes it.
    """
    asyncio.run(_stop(Settings.resolve({"name": ""}, **{"timeout": TIMEOUT} | settings)))


async def _stop(settings: Settings) -> None:
    deadline = time.monotonic() + settings.timeout
    async with StatusCollector(settings) as collector:
        while not (jobs := [j for j in (await collector.collect()).jobs if settings.name in ("", j.name)]):
            if time.monotonic() >= deadline:
                raise RingletError("No job was found. If one is running, try --peers with its address.")
            await asyncio.sleep(REFRESH / 4)
        name, *others = sorted({printable(job.name) for job in jobs})
        if others:
            raise RingletError(f"Several jobs are running: {', '.join([name, *others])}. Give --name.")
        stopping = await collector.stop([member.id for job in jobs for member in job.members])
        if not stopping:
            raise RingletError(f"No machine of '{name}' is running a fine-tune or a pipeline.")
        next_report = 0.0
        while left := [
            printable(member.name)
            for job in (await collector.collect()).jobs
            for member in job.members
            if job.group and member.id in stopping
        ]:
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + REPORT_EVERY
                click.echo(f"Waiting for {', '.join(left)} to finish the step and save it...")
            await asyncio.sleep(REFRESH / 4)
    click.echo(f"Stopped '{name}'. The command that started it resumes it.")
