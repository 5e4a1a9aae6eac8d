"""`ringlet demo --finetune`: local processes teach a small real model to turn dates into JSON."""

import calendar
import datetime
import io
import json
import random
import tempfile
from pathlib import Path

import click
from rich.console import Console

from ringlet._cli.finetune import check_installed, take_part
from ringlet._cli.local_nodes import Emit, LocalNodes
from ringlet._cli.options import Keywords
from ringlet._finetune.reporter import Reporter
from ringlet._recipe import Request, Resources

# By Hugging Face, under the Apache-2.0 licence.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 12
_KILL_STEP = STEPS // 2
_SENTENCES = ("We met on {}.", "The shop opened on {}.", "On {} it snowed.", "My ticket is for {}.")


def run(settings: Keywords, chaos: bool, as_json: bool) -> None:
    """The first node starts the job and the others join it. One at a time speaks for all."""
    check_installed()
    with LocalNodes(settings) as nodes:
        data = nodes.directory / "dates.jsonl"
        data.write_text("".join(f"{json.dumps(row)}\n" for row in _rows()))
        click.echo(
            f"Starting {settings['size']} processes, which find each other by mDNS on loopback...", err=True
        )
        speaker, keeper = 0, int(chaos)
        # It is left in place, so that the adapter can be tried.
        output = tempfile.mkdtemp(prefix="ringlet-adapter-")
        for number in range(settings["size"]):
            job = None if number else (MODEL, str(data))
            nodes.start(node, job=job, output=output if number == keeper else f"{nodes.directory}/{number}")

        shown = 0
        for number, event in nodes.events():
            if number != speaker or 0 < event.get("step", 0) <= shown:
                continue
            shown = event.get("step", shown)
            if "text" in event:
                click.echo(event["text"], nl=False, err=as_json)
            elif as_json:
                click.echo(json.dumps(event))
            if speaker != keeper and shown >= _KILL_STEP:
                click.echo(f"Step {shown}: killing the process that started the job with SIGKILL.", err=True)
                nodes.kill(speaker)
                speaker = keeper


def node(settings: Keywords, emit: Emit, job: tuple[str, str] | None, output: str) -> None:
    class Lines(io.StringIO):
        def write(self, text: str) -> int:
            emit({"text": text})
            return len(text)

    asked = Request(*job, {"steps": STEPS, "batch_size": 8, "lr": 1e-3, "split": "pipeline"}) if job else None
    with Reporter(Console(file=Lines(), force_terminal=False), emit) as reporter:
        take_part(asked, Path(output), Resources(), settings, reporter, private=True)


def _rows() -> list[dict[str, str]]:
    chance, rows = random.Random(0), []
    for _ in range(120):
        day = datetime.date(1950, 1, 1) + datetime.timedelta(chance.randrange(30_000))
        sentence = chance.choice(_SENTENCES).format(f"{day.day} {calendar.month_name[day.month]} {day.year}")
        rows.append({"system": "Be brief.", "prompt": sentence, "completion": json.dumps({"date": str(day)})})
    return rows
