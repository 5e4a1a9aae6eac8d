"""A machine's further devices. Each gets a process that joins the job, and that leaves when this one ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial

from ringlet._cli.options import Keywords
from ringlet._network.security.cluster_key import ClusterKey
from ringlet._settings import Settings, as_variables


@contextlib.contextmanager
def workers(devices: Sequence[str], memory: int | None, settings: Keywords) -> Iterator[Keywords]:
    """Gives this process's own settings. A machine that trains alone stays off the network."""
    if devices and (size := Settings.resolve(**settings).size):
        settings = settings | {"size": size + len(devices)}
        if size == 1:
            settings["interface"], os.environ["RINGLET_KEY"] = ["127.0.0.1"], ClusterKey.generate().token()
    variables = os.environ | as_variables(settings | {"size": "", "primary": False, "timeout": 1e6})
    code = "from ringlet._cli import main, workers; workers.follow(); main()"
    command = [sys.executable, "-Pc", code, "finetune", "--join", *[f"--memory={memory}"] * bool(memory)]
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=variables)
    with contextlib.ExitStack() as stack:
        for device in devices:  # In process groups of their own, as Ctrl-C is for this process to pass on.
            stack.enter_context(start([*command, f"--device={device}"], process_group=0))
        yield settings


def follow() -> None:
    def leave() -> None:
        os.read(0, 1)
        os.dup2(1, 2)  # The user did not interrupt this process, so it says nothing of that.
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=leave, name="ringlet-follow", daemon=True).start()
