"""How `ringlet run` ends: statuses, signals, lost launchers and restarts."""

import re
import signal
import sys

import psutil
import pytest

from lab import results, wait_until
from lab.process import alive

# A shell with a child, and a grandchild in a session of its own. All are gone within minutes regardless.
_LEAVE = 'import os, time; os.setsid(); os.write(1, b"pid %d " % os.getpid()); time.sleep(170)'
STRAY = f"{sys.executable} -Sc '{_LEAVE}' &"
FAMILY = "sleep 170 & echo pid $! pid $$; echo ready; wait"


def run(place, script, *options, size=2):
    return place.start(["ringlet", "run", "--size", size, *options, "--", "sh", "-c", script])


def family(process, count=2):
    def pids():
        found = re.findall(r"pid (\d+)\s", process.stdout)
        return found if len(found) == count else None

    return [psutil.Process(int(pid)) for pid in wait_until(pids, what="the command to start")]


def assert_gone(processes):
    wait_until(lambda: not any(map(alive, processes)), 20, "the command's processes to end")


def test_a_failure_stops_every_command_and_is_everyones_status(local):
    failing = run(local, "read _; exit 7", size=4)
    finished = run(local, "sleep 170 & echo pid $!; read _", size=4)
    polite = run(local, f"trap 'echo saved; exit' TERM; {STRAY} {FAMILY}", size=4)
    deaf = run(local, f"trap '' TERM; {FAMILY}", "--grace", 0.2, size=4)
    left_behind, others = family(finished, 1), family(polite, 3) + family(deaf)
    finished.type("\n")
    assert_gone(left_behind)
    assert all(map(alive, others)) and finished.running

    failing.type("\n")
    for process in (failing, finished, polite, deaf):
        assert process.wait() == 7
        assert "exited with status 7" in process.stderr
    assert "saved" in polite.stdout
    assert_gone(others)


def test_a_machine_that_is_done_may_go(local):
    early, late = run(local, "sleep 170 & echo pid $!; read _"), run(local, "read _")
    left_behind = family(early, 1)
    early.type("\n")
    assert_gone(left_behind)
    early.kill()
    late.type("\n")
    assert late.wait() == 0


def test_signals_are_passed_on_and_ctrl_c_ends_the_job_despite_restart(local):
    script = "trap 'echo got USR1' USR1; echo pid $$; while :; do sleep 0.1 & wait; done"
    first, second = run(local, script, "--restart"), run(local, script, "--restart")
    (shell,), _ = family(first, 1), family(second, 1)
    first.send_signal(signal.SIGUSR1)
    first.expect_output("got USR1")
    first.send_signal(signal.SIGTSTP)
    launcher = psutil.Process(first.pid)
    wait_until(lambda: shell.status() == launcher.status() == psutil.STATUS_STOPPED)
    first.cont()
    wait_until(lambda: shell.status() != psutil.STATUS_STOPPED)

    first.interrupt()
    assert [first.wait(), second.wait()] == [130, 130]
    assert "got SIGINT" in second.stderr
    assert "restart" not in first.stderr + second.stderr


def test_a_second_signal_kills(local):
    script = "trap 'echo no' TERM; echo ready; while :; do sleep 0.1 & wait; done"
    process = run(local, script, "--grace", 1000, size=1)
    process.expect_output("ready")
    process.send_signal(signal.SIGTERM)
    wait_until(lambda: "no" in process.stdout)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 128 + signal.SIGKILL


def test_a_killed_launcher_takes_its_command_along_and_can_be_replaced(local):
    script = f'[ "$TORCHELASTIC_RESTART_COUNT" = 1 ] && exit; {FAMILY}'
    killed, survivor = run(local, f"trap '' TERM; {FAMILY}"), run(local, script, "--restart")
    processes = family(killed) + family(survivor)
    killed.kill()
    assert_gone(processes)

    results([survivor, run(local, "true")])
    assert "has died" in survivor.stderr


def test_restarts_are_bounded_and_include_a_machine_that_was_done(local):
    count = "n=$TORCHELASTIC_RESTART_COUNT; echo $n"
    scripts = [f"{count}; touch done$n", f"{count}; until [ -e done$n ]; do sleep 0.1; done; kill -9 $$"]
    processes = [run(local, script, "--max-restarts", 2) for script in scripts]
    for process in processes:
        assert process.wait() == 137
        assert process.stdout.split() == ["0", "1", "2"]
        assert "killed by SIGKILL" in process.stderr
        assert "already full" not in process.stderr


def test_a_host_that_falls_silent_stops_the_job(lab):
    hosts = lab.hosts(2)
    launchers = [run(host, FAMILY, "--silence-timeout", 1, "--stall-timeout", 2) for host in hosts]
    processes = family(launchers[0]) + family(launchers[1])
    hosts[1].cut()
    assert [launcher.wait() for launcher in launchers] == [1, 1]
    assert "the launcher on host1 (10.1.0.2) has been unreachable" in launchers[0].stderr
    assert_gone(processes)


@pytest.mark.parametrize(
    ("program", "status", "text"),
    [("no-such-program", 127, "command not found"), ("./train.py", 126, "ringlet run -- python ./train.py")],
)
def test_a_command_that_cannot_run_is_refused_before_joining(local, program, status, text):
    (local.directory / "train.py").touch()
    process = local.start(["ringlet", "run", program])
    assert process.wait() == status
    assert text in process.stderr


def test_a_command_that_fails_to_start_is_not_restarted(local):
    script = local.directory / "script"
    script.write_text("#!/no/such/interpreter\n")
    script.chmod(0o755)
    processes = [
        local.start(["ringlet", "run", "--restart", script]),
        local.start(["ringlet", "run", "--restart", "sleep", 170]),
    ]
    assert [process.wait() for process in processes] == [127, 127]
    assert "cannot start" in processes[1].stderr


def test_a_launcher_never_starts_alone(local):
    process = run(local, "echo started", "--timeout", 1)
    assert process.wait() == 1
    assert "Gave up after 1 s" in process.stderr
    assert process.stdout == ""
