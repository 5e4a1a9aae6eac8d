"""Tells the user how a job goes: in words with a progress bar, and with `--json` also as events."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ringlet._text import printable

if TYPE_CHECKING:
    from ringlet._finetune.data.encoding import Dataset
    from ringlet._finetune.job import Description
    from ringlet._pipeline.planning.plan import Plan

Event = dict[str, Any]

# Where there is no terminal for a bar, a line at most this often, in seconds.
LINE_EVERY = 5.0
RATE_STEPS = 10
# Characters shown at each end of a long part of an example.
EDGE = 400


class Reporter:
    """Any thread may call `say`. The other methods belong to the thread that trains."""

    def __init__(self, console: Console, emit: Callable[[Event], None] | None = None) -> None:
        self._console, self._emit = console, emit or (lambda event: None)
        columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task("", visible=False)
        self._recent: deque[tuple[int, float]] = deque(maxlen=RATE_STEPS)
        self._next_line = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def say(self, text: str) -> None:
        encoding = self._console.encoding
        text = printable(text, 2000).encode(encoding, "backslashreplace").decode(encoding)
        self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def data(self, dataset: "Dataset") -> None:
        counts = {"training": len(dataset.training), "validation": len(dataset.validation)}
        self._emit(
            {
                "event": "data",
                **counts,
                "cut": dataset.cut,
                "dropped": dataset.dropped,
                "notes": dataset.notes,
            }
        )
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
        recipe = job.recipe
        what = f"LoRA of rank {recipe.lora_rank}" if recipe.lora_rank else "all weights"
        self.say(
            f"Job: {job.model_name} on {job.data_name}. {what[0].upper()}{what[1:]}, in {recipe.dtype}, "
            f"for {recipe.steps:,} steps of {recipe.batch_size} examples at a rate of {recipe.lr:g}."
        )

    def invite(self, options: str) -> None:
        self.say(f"Waiting for the others. On each, run: ringlet finetune --join{options}")

    def plan(self, plan: "Plan") -> None:
        stages = [
            {"member": s.name, "device": s.device, "holds": s.holds, "memory": s.memory, "limit": s.limit}
            for s in plan.stages
        ]
        self._emit({"event": "plan", "split": plan.split, "reason": plan.reason, "stages": stages})
        self._recent.clear()
        for line in str(plan).splitlines():
            self.say(line)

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
        if self._console.is_terminal:
            self._bar.update(self._task, total=steps, completed=report.step, description=text, visible=True)
            self._bar.start()
        elif (now := time.monotonic()) >= self._next_line or report.step == steps:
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

    def done(self, steps: int, folder: str | None, full: bool) -> None:
        self._emit({"event": "done", "steps": steps, "output": folder})
        what = "model" if full else "adapter"
        self.say(f"Done. The {what} is in {folder}" if folder else f"Done. The {what} is on another machine.")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
