"""The real command on a lab's hosts. Each run is a fork of one process, which has made the slow imports."""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import psutil

from lab import alive, listen, report, wait_until

# Seconds added to a step, so that a fault finds a tiny model's run still under way.
PACE = 0.03


def serve():
    import matplotlib.figure  # noqa: F401
    import torch._dynamo  # noqa: F401
    import transformers

    from ringlet._finetune import member  # noqa: F401

    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.LlamaConfig]
    transformers.AutoTokenizer  # noqa: B018
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while order := listen(3600):
        if child := os.fork():
            report("pid", child)
            continue
        try:
            _run(**order)
        except SystemExit as end:
            Path(order["log"] + ".code").write_text(str(end.code))
        except BaseException:
            traceback.print_exc()
        os._exit(0)


def _run(holder, env, log, words, pace, dies_in_gather):
    from ringlet._cli import main
    from ringlet._finetune.reporter import Reporter
    from ringlet.torch._stage.stage import TorchStage

    for descriptor in [os.open(f"/proc/{holder}/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts", "mnt")]:
        assert ctypes.CDLL(None).setns(descriptor, 0) == 0
    for number, suffix in (1, ".out"), (2, ".err"):
        os.dup2(os.open(log + suffix, os.O_WRONLY | os.O_APPEND), number)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.update(env)
    sys.argv, step = ["ringlet", *words], Reporter.step
    Reporter.step = lambda *arguments: (step(*arguments), time.sleep(pace))
    if dies_in_gather:
        TorchStage.gather = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    main()


def distance(output, other):
    """The most that a weight differs by between two folders' adapters."""
    from safetensors.numpy import load_file

    ours, theirs = (load_file(folder / "adapter_model.safetensors") for folder in (output, other))
    assert ours.keys() == theirs.keys()
    return max(abs(ours[name] - theirs[name]).max() for name in ours)


class Command:
    def __init__(self, pid, log):
        self.process, self._log, self.cpu_seconds = psutil.Process(pid), log, 0.0

    def events(self, kind):
        lines = self._log.with_suffix(".out").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    @property
    def said(self):
        return self._log.with_suffix(".err").read_text()

    @property
    def steps(self):
        return [event["step"] for event in self.events("step")]

    @property
    def running(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.cpu_seconds = sum(self.process.cpu_times()[:2])
        return alive(self.process)

    def until(self, condition, what):
        """It must come true before the command ends."""
        wait_until(lambda: condition() or not self.running, 120, what)
        assert condition(), f"it ended before {what}:\n{self.said}"
        return self

    def reach(self, step):
        return self.until(lambda: max(self.steps, default=0) >= step, f"step {step}")

    def say(self, text, times=1):
        return self.until(lambda: self.said.count(text) >= times, repr(text))

    def signal(self, number=signal.SIGINT):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.running:
                self.process.send_signal(number)
        return self

    def wait(self):
        """Its exit code, or None if it was killed."""
        wait_until(lambda: not self.running, 120, "a command to end")
        assert "Traceback" not in self.said, self.said
        return int(code.read_text()) if (code := self._log.with_suffix(".code")).exists() else None


class Household:
    """A desk, a laptop and a third machine."""

    def __init__(self, lab, **env):
        self._lab, self._env, self.commands, self.cpu_seconds = lab, env, [], 0.0
        self.desk, self.laptop, self.mini = hosts = [lab.host(name) for name in ("desk", "laptop", "mini")]
        for host in hosts:
            lab.plug(host, lab.lan)
        self._server = self.desk.start(serve)

    def finetune(self, host, *words, pace=PACE, dies_in_gather=False):
        log = self._lab.directory / f"command-{len(list(self._lab.directory.glob('command-*.out')))}"
        for suffix in ".out", ".err":
            log.with_suffix(suffix).touch()
        env = host.env | {"RINGLET_SILENCE_TIMEOUT": "2"} | self._env
        words = ["finetune", *map(str, words), "--json"]
        order = {"holder": host.pid, "env": env, "log": log, "words": words}
        self._server.tell(order | {"pace": pace, "dies_in_gather": dies_in_gather})
        self.commands.append(Command(self._server.expect("pid", 120), log))
        return self.commands[-1]

    @contextlib.contextmanager
    def closed_lid(self, host, command):
        host.cut()
        command.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            host.heal()
            command.signal(signal.SIGCONT)

    def clear(self):
        """End every command, and return what they said."""
        said = "".join(f"--- command {number} ---\n{each.said}" for number, each in enumerate(self.commands))
        for command in self.commands:
            command.signal(signal.SIGKILL)
            wait_until(lambda command=command: not command.running)
            self.cpu_seconds += command.cpu_seconds
        self.commands.clear()
        return said
