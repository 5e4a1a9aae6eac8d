"""What a fine-tune shows on a terminal."""

import contextlib
import logging
import os
import pty
import re
import sys
import threading

import pytest
from rich.console import Console

from lab import wait_until
from ringlet import _cli
from ringlet._finetune import reporter
from ringlet._pipeline.progress import Report


@pytest.fixture
def terminal():
    """A terminal, and a function for the lines on it. One that is drawn over counts as its last text."""
    screen, device = pty.openpty()
    data = bytearray()

    def read():
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                data.extend(chunk)

    def lines():
        rows = [row.rpartition("\x1b[2K")[2] for row in data.decode(errors="replace").split("\r\n")]
        return [re.sub(r"\x1b\[[0-9;?]*\w|\r", "", row) for row in rows]

    (reader := threading.Thread(target=read)).start()
    with open(device, "w", encoding="utf-8") as file:
        yield file, lines
    reader.join()
    os.close(screen)


def test_holdups_replace_the_forecast_and_warnings_and_losses_stay_above_the_bar(terminal, monkeypatch):
    (file, lines), cause = terminal, [""]
    monkeypatch.setattr(sys, "stderr", file)
    monkeypatch.setattr(reporter, "HELD_UP", 0.0)
    monkeypatch.setattr(reporter, "LOOK_EVERY", 0.02)
    with reporter.Reporter(Console(file=file, width=120, _environ={"TERM": "xterm"})) as shown:
        shown.watch(lambda: cause[0])
        for step in range(1, 5):
            shown.step(Report(step, float(step), 100, 2, "pipeline", 1.5, 1.0), 40)
        wait_until(lambda: lines()[-1].endswith("2 members, 54 s left"))
        cause[0] = "waiting for [b]laptop\x1b[2J"
        wait_until(lambda: re.search(r"4/40 no new step for \d+ s: waiting for \[b]laptop\\x1b", lines()[-1]))
        assert "left" not in lines()[-1]
        _cli._HANDLER.emit(logging.makeLogRecord({"msg": "laptop has died"}))
        cause[0] = ""
        wait_until(lambda: lines()[-1].endswith("54 s left"))
        shown.done(40, "my runs/out", False, None)
    wait_until(lambda: "To try it, run: ringlet chat 'my runs/out'" in lines())
    assert lines()[:3] == [
        "step 2/40: loss 1.5000 (mean of 2)",
        "step 4/40: loss 3.5000 (mean of 2)",
        "ringlet: laptop has died",
    ]
