"""Tells the user how a job goes: in words with a progress bar, and with `--json` also as events."""

import contextlib
import shlex
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from ringlet._text import duration, printable

if TYPE_CHECKING:
    from ringlet._finetune.data.encoding import Dataset
    from ringlet._finetune.job import Description
    from ringlet._pipeline.planning.plan import Plan

Event = dict[str, Any]

# Where there is no terminal for a bar, a line at most this often, in seconds.
LINE_EVERY = 5.0
RATE_STEPS = 10
# On a terminal, a run leaves about this many lines of its loss above the bar.
LOSS_LINES = 20
# A holdup is shown once no step has been made for this many seconds, and one of unknown cause after more.
HELD_UP, OVERDUE = 2.0, 10.0
LOOK_EVERY, REPEAT_EVERY = 0.5, 30.0
# Characters shown at each end of a long part of an example.
EDGE = 400


class Reporter(contextlib.AbstractContextManager["Reporter"]):
    """Any thread may call `say`. The other methods belong to the thread that trains.

    `emit` is also called by the thread that `watch` starts.
    """

    def __init__(self, console: Console, emit: Callable[[Event], None] | None = None) -> None:
        self._console, self._emit = console, emit or (lambda event: None)
        console.soft_wrap = True
        text = TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
        columns = BarColumn(20), MofNCompleteColumn(), text
        self._bar = Progress(*columns, console=console, transient=True, redirect_stderr=sys.stderr.isatty())
        self._task = self._bar.add_task("", visible=False)
        self._recent: deque[tuple[int, float]] = deque(maxlen=RATE_STEPS)
        self._next_line, self._steps = 0.0, 0
        self._losses: list[float] = []  # Since the last line of the loss.
        # Guards the bar's text, and when the next step counts as held up or overdue.
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._stepped_at: float | None = None
        self._overdue, self._text = OVERDUE, ""

    def __exit__(self, *_: object) -> None:
        self._end_bar()

    def watch(self, holdup: Callable[[], str]) -> None:
        """From the first step on, show what `holdup` says whenever no step comes. A thread calls it."""

        def look() -> None:
            said, said_at = "", 0.0
            while not self._ended.wait(LOOK_EVERY):
                cause, now = printable(holdup(), 500), time.monotonic()
                with self._lock:
                    idle = 0.0 if self._stepped_at is None else now - self._stepped_at
                    if idle < (HELD_UP if cause else self._overdue):
                        self._bar.update(self._task, description=self._text)
                        said = ""
                        continue
                    text = f"no new step for {duration(idle)}{': ' * bool(cause)}{cause}"
                    self._bar.update(self._task, description=text)
                    kind = cause.partition(" ")[0] or "unknown"
                    if kind != said or now - said_at >= REPEAT_EVERY:
                        said, said_at = kind, now
                        self._emit({"event": "holdup", "seconds": round(idle), "cause": cause})
                        if not self._console.is_terminal:
                            self.say(text)

        threading.Thread(target=look, name="ringlet-holdups", daemon=True).start()

    def _end_bar(self) -> None:
        self._ended.set()
        with self._lock:
            self._stepped_at = None
            if self._bar.live.is_started:
                self._bar.stop()

    def say(self, text: str) -> None:
        encoding = self._console.encoding
        text = printable(text, 2000).encode(encoding, "backslashreplace").decode(encoding)
        self._console.print(text, markup=False, highlight=False, emoji=False)

    def data(self, dataset: "Dataset") -> None:
        counts = {"training": len(dataset.training), "validation": len(dataset.validation)}
        faults = {"cut": dataset.cut, "dropped": dataset.dropped, "notes": dataset.notes}
        self._emit({"event": "data", **counts, **faults})
        self.say(
            f"Examples: {counts['training']:,} to train on ({len(dataset.training.tokens):,} tokens) and "
            f"{counts['validation']:,} held out. {dataset.cut:,} cut, {dataset.dropped:,} dropped."
        )
        for note in dataset.notes:
            self.say(f"  {note}.")

    def example(self, number: int, tokens: int, parts: list[tuple[bool, str]]) -> None:
        """`parts` are runs of text, each with whether it is trained on."""
        fields = [{"trained": trained, "text": text} for trained, text in parts]
        self._emit({"event": "example", "tokens": tokens, "parts": fields})
        self.say(f"Example {number:,}, of {tokens:,} tokens:")
        for trained, text in parts:
            text = text if len(text) <= 2 * EDGE else f"{text[:EDGE]} [...] {text[-EDGE:]}"
            self.say(f"  {'TRAINED' if trained else 'given':7} | {text}")

    def dry_run(self, shortage: str | None) -> None:
        self._emit({"event": "dry_run", "fits": shortage is None, "reason": shortage})
        verdict = f"On this machine alone: {shortage}" if shortage else "It fits this machine."
        self.say(f"{verdict} This was a dry run, so nothing was trained or written.")

    def job(self, job: "Description") -> None:
        recipe, self._steps = job.recipe, job.recipe.steps
        what = f"LoRA of rank {recipe.lora_rank}" if recipe.lora_rank else "all weights"
        self.say(
            f"Job: {job.model_name} on {job.data_name}. {what[0].upper()}{what[1:]}, in {recipe.dtype}, "
            f"for {recipe.steps:,} steps of {recipe.batch_size} examples at a rate of {recipe.lr:g}."
        )

    def plan(self, plan: "Plan") -> None:
        stages = [
            {"member": s.name, "device": s.device, "holds": s.holds, "memory": s.memory, "limit": s.limit}
            for s in plan.stages
        ]
        self._emit({"event": "plan", "split": plan.split, "reason": plan.reason, "stages": stages})
        self._recent.clear()
        for line in str(plan).splitlines():
            self.say(line)
        self.say(f"At that speed, all {self._steps:,} steps take {duration(self._steps * plan.seconds)}.")

    def compression(self, choice: str) -> None:
        self._emit({"event": "compression", "choice": choice})
        self.say(f"{choice}.")

    def step(self, report: Any, steps: int) -> None:
        self._recent.append((report.tokens, report.seconds))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        rate, left = tokens / max(seconds, 1e-9), (steps - report.step) * seconds / len(self._recent)
        facts = {name: getattr(report, name) for name in ("step", "loss", "tokens", "members", "split")}
        self._emit(
            {"event": "step", **facts, "tokens_per_second": round(rate, 1), "seconds_left": round(left)}
        )
        members = f"{report.members} member{'s' * (report.members != 1)}"
        text = f"loss {report.loss:.4f}, {rate:,.0f} tokens/s, {members}, {duration(left)} left"
        with self._lock:
            self._stepped_at = now = time.monotonic()
            self._overdue, self._text = max(OVERDUE, 3 * seconds / len(self._recent)), text
            self._bar.update(self._task, total=steps, completed=report.step, description=text, visible=True)
        if self._console.is_terminal:
            self._bar.start()
            self._losses.append(report.loss)
            if report.step % max(1, steps // LOSS_LINES) == 0 or report.step == steps:
                count, mean = len(self._losses), sum(self._losses) / len(self._losses)
                self.say(f"step {report.step}/{steps}: loss {mean:.4f}" + f" (mean of {count})" * (count > 1))
                self._losses.clear()
        elif now >= self._next_line or report.step == steps:
            self._next_line = now + LINE_EVERY
            self.say(f"step {report.step}/{steps}: {text}")

    def validation(self, done: int, loss: float) -> None:
        self._emit({"event": "validation", "after": done, "validation_loss": loss})
        self.say(f"Validation loss {f'after step {done}' if done else 'before training'}: {loss:.4f}")

    def sample(self, prompt: str, before: str | None, after: str | None) -> None:
        self._emit({"event": "sample", "prompt": prompt, "before": before, "after": after})
        for label, text in ("Prompt", prompt[-300:]), ("Before", before), ("After", after):
            if text is not None:
                self.say(f"{label + ':':8}{' '.join(text.split())}")

    def done(self, steps: int, folder: str, full: bool, machine: str | None) -> None:
        """`machine` is the one that has the folder, if that is another."""
        self._end_bar()
        self._emit({"event": "done", "steps": steps, "output": None if machine else folder})
        self.say(
            f"Done. The {'model' if full else 'adapter'} is in {folder}" + f" on {machine}" * bool(machine)
        )
        if not machine:
            self.say(f"To try it, run: ringlet chat {shlex.quote(folder)}")

    def stopped(self, steps: int, folder: str | None) -> None:
        """This machine has a checkpoint of so many `steps`, and their result if there is a `folder`."""
        self._end_bar()
        self._emit({"event": "stopped", "steps": steps, "output": folder})
        saved = f" Step {steps:,} is saved" + f", and its result is in {folder}" * bool(folder) + "."
        self.say(f"Stopped.{saved * bool(steps)} The same command resumes the run.")
