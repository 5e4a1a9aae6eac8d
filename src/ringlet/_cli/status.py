"""`ringlet status` and `ringlet stop`. What peers say goes through `_text`, so it is never markup."""

import asyncio
import json
import time

import click
import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ringlet._cli.options import Keywords, join_options, json_option
from ringlet._cli.workload import format_bytes
from ringlet._diagnosis.findings import format_rate
from ringlet._diagnosis.status import ClusterStatus, JobStatus, MemberStatus, StatusCollector
from ringlet._errors import RingletError
from ringlet._settings import Settings
from ringlet._text import duration, printable

TIMEOUT = 3.0
REFRESH = 1.0
REPORT_EVERY = 30.0
_STYLES = {"running": "green", "waiting": "yellow", "paused": "yellow", "recovering": "red"}
_NOTHING = "No job was found. If one is running, try --peers with its address, or `ringlet doctor`."


@click.command()
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C. With --json, a line each time.")
@join_options("name", "peers", "interface", "open", "timeout")
@json_option
def status(watch: bool, settings: Keywords, as_json: bool) -> None:
    """Show the jobs of this cluster, or only the one that --name names.

    It needs the cluster key, and never joins or pauses a job.
    """
    # RINGLET_TIMEOUT is how long a job waits for its members, which is too long for this.
    resolved = Settings.resolve(**{"timeout": TIMEOUT} | settings)
    asyncio.run(_show(resolved, settings.get("name", ""), watch, as_json))


@click.command()
@join_options("name", "peers", "interface", "open", "timeout")
def stop(settings: Keywords) -> None:
    """Save the running fine-tune, and stop it on every machine.

    Any paired machine can. If several jobs run, --name says which. The job's own command resumes it.
    """
    asyncio.run(_stop(Settings.resolve({"name": ""}, **{"timeout": TIMEOUT} | settings)))


async def _stop(settings: Settings) -> None:
    async with StatusCollector(settings) as collector:
        if not (jobs := (await _collect(collector, settings.name, settings.timeout)).jobs):
            raise RingletError("No job was found. If one is running, try --peers with its address.")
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
        answered, _ = await asyncio.wait(stopping.values(), timeout=REFRESH)
    saved = {member for answer in answered for member in answer.result()}
    if lost := [printable(m.name) for job in jobs if job.group for m in job.members if m.id not in saved]:
        raise RingletError(
            f"{', '.join(lost)} did not confirm saving the last step of '{name}', and may still be running. "
            "Look at its terminal, or run `ringlet stop` again once it can be reached."
        )
    click.echo(f"Stopped '{name}'. The command that started it resumes it.")


async def _collect(collector: StatusCollector, name: str, patience: float = 0.0) -> ClusterStatus:
    """The jobs of this name, or all. Waits up to `patience` seconds for one."""
    deadline = time.monotonic() + patience
    while True:
        status = await collector.collect()
        if (jobs := [job for job in status.jobs if name in ("", job.name)]) or time.monotonic() >= deadline:
            return ClusterStatus(jobs, status.notes)
        await asyncio.sleep(REFRESH / 4)


def _with_field_names(value: object) -> object:
    """As `msgspec.to_builtins`, which would leave the parts that are wire messages as bare arrays."""
    if isinstance(value, msgspec.Struct):
        return {name: _with_field_names(field) for name, field in msgspec.structs.asdict(value).items()}
    return list(map(_with_field_names, value)) if isinstance(value, list) else msgspec.to_builtins(value)


async def _show(settings: Settings, name: str, watch: bool, as_json: bool) -> None:
    console = Console(highlight=False)
    async with StatusCollector(settings) as collector:
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                while True:
                    live.update(page(await _collect(collector, name)), refresh=True)
                    await asyncio.sleep(REFRESH)
        while True:
            status = await _collect(collector, name, 0.0 if watch else settings.timeout)
            if as_json:
                click.echo(json.dumps(_with_field_names(status), indent=None if watch else 2))
            else:
                with console.capture() as text:
                    console.print(page(status))
                click.echo("\n".join(line.rstrip() for line in text.get().splitlines()) + "\n" * watch)
            if not watch:
                return
            await asyncio.sleep(REFRESH)


def page(status: ClusterStatus) -> RenderableType:
    blocks = [_job(job) for job in status.jobs] or [_text(_NOTHING)]
    if status.notes:
        blocks.append(Group(*(_text(note, "yellow") for note in status.notes)))
    return Group(*(Padding(block, (int(index > 0), 0, 0, 0)) for index, block in enumerate(blocks)))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text, 1000), style)


def _job(job: JobStatus) -> RenderableType:
    count = len(job.members)
    if not job.group:
        facts = [f"{count} of {job.wanted} members" if job.wanted > count else "for a group"]
    else:
        facts = [f"{'elastic' if job.elastic else 'fixed'} group of {count}"]
    if job.step is not None:
        facts.append(f"step {job.step:,}" + (f" of {job.steps:,}" if job.steps else ""))
    if job.loss is not None:
        facts.append(f"loss {job.loss:.4f}")
    if rate := job.steps_per_second:
        facts.append(
            f"{rate:,.{0 if rate >= 100 else 1}f} steps/s" if rate >= 1 else f"{1 / rate:,.1f} s/step"
        )
    if job.seconds_left is not None:
        facts.append(f"{duration(job.seconds_left)} left")
    if job.activity:
        facts.append(job.activity)
    state = _text(job.state, _STYLES.get(job.state, ""))
    heading = Text("  ").join([_text(job.name, "bold"), state, _text(", ".join(facts))])

    details = Table.grid(padding=(0, 2))
    details.add_column(style="dim", no_wrap=True)
    details.add_column(overflow="fold")
    width = max((len(member.name) for member in job.members), default=0)
    sections = {
        "stages": [_text(f"{m.name:{width}}  {m.stage}") for m in job.members if m.stage],
        "ring": [_text(line) for line in _ring(job)],
        "waiting": [_text(f"for {m.name}, which {m.awaited}", "red") for m in job.members if m.awaited],
        "recent": [
            _text(f"{duration(event.seconds_ago) + ' ago':10}  {event.text}") for event in job.events[-5:]
        ],
    }
    for title, lines in sections.items():
        for index, line in enumerate(lines):
            details.add_row("" if index else title, line)
    body: list[RenderableType] = [_members(job)]
    if details.row_count:
        body += [Text(), details]
    return Group(heading, Padding(Group(*body), (0, 0, 0, 2), expand=False))


def _members(job: JobStatus) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in "rank", "member", "address", "hardware", "sent", "on wire":
        numeric = title in ("rank", "sent", "on wire")
        table.add_column(title, justify="right" if numeric else "left", no_wrap=title != "hardware")
    for rank, member in enumerate(job.members):
        sent = format_bytes(member.metrics.sent_bytes) if member.metrics else "?"
        share = f"{member.load.wire_share:.0%}" if member.load else "?"
        cells = str(rank) if job.group else "-", member.name, member.address, _hardware(member), sent, share
        table.add_row(*map(_text, cells))
    return table


def _hardware(member: MemberStatus) -> str:
    profile = member.profile
    chip = profile.chip.replace("(R)", "").replace("(TM)", "").partition(" @")[0]
    parts = [
        " ".join(word for word in chip.split() if word not in ("CPU", "Processor")),
        f"{profile.cores} core{'s' * (profile.cores > 1)}" if profile.cores else "",
        f"{profile.memory / 2**30:.0f} GiB" if profile.memory else "",
        f"GPU {profile.gpu_memory / 2**30:.0f} GiB" if profile.gpu_memory else "",
    ]
    return ", ".join(filter(None, parts))


def _ring(job: JobStatus) -> list[str]:
    names = [member.name for member in job.members]
    if len(set(names)) < len(names):
        names = [f"{name}[{rank}]" for rank, name in enumerate(names)]
    width, lines = max(map(len, names), default=0), []
    for hop in job.ring:
        load = job.members[hop.source].load
        facts = [
            hop.interfaces[0],
            f"measured at {format_rate(hop.bits_per_second)}" if hop.bits_per_second else "",
            f"sends at {format_rate(load.bits_per_second)}" if load and load.bits_per_second else "",
        ]
        ends = f"{names[hop.source]:{width}} -> {names[hop.target]:{width}}"
        lines.append(f"{ends}  {', '.join(filter(None, facts))}")
    return lines
