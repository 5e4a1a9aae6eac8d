"""`ringlet run`: in each launch it starts the commands, watches them and the other launchers, and stops."""

import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ringlet._errors import PeerLost, RingletError
from ringlet._launch import obstacles, variables
from ringlet._launch.accelerator import is_accelerated
from ringlet._launch.commands import Commands, handling
from ringlet._launch.rendezvous import Rendezvous, launcher_settings
from ringlet._launch.states import LaunchResult
from ringlet._launch.takeover import FalseStore, Takeover
from ringlet._launch.world import World
from ringlet._log import log
from ringlet._membership.view import MAX_MEMBERS
from ringlet._text import printable

POLL = 0.05
REPORT_AFTER = 5.0
REPORT_EVERY = 300.0
STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH, signal.SIGTSTP)
# The shell's statuses.
CANNOT_EXECUTE = 126
NOT_FOUND = 127
SIGNALLED = 128

_NOT_DIVERTED = (
    "dialled torch's own store, which is not encrypted, and was stopped. --backend ringlet needs ringlet "
    "installed in the Python that runs the script. It does not carry a TCPStore that the script makes"
)
_TRAINED_ALONE = (
    "trained alone: it never joined the other machines. The script must use Trainer, accelerate, Lightning, "
    "or init_process_group and DistributedDataParallel"
)
_NO_CHECKPOINT = (
    ". If it found no checkpoint: frameworks save on the first machine alone. For accelerate, use "
    "ProjectConfiguration(save_on_each_node=True); for Lightning, a folder that all machines share"
)
_NO_CHECKPOINT_FOR_TRAINER = "; for Trainer, --backend ringlet"


@dataclass(frozen=True)
class RunOptions:
    command: Sequence[str]
    # The keywords of `join` that were typed.
    keywords: dict[str, Any]
    processes: int
    max_restarts: int
    # Seconds between asking the commands to stop and killing them.
    grace: float
    # Whether torch.distributed is diverted to the ringlet backend, and the method for DDP's gradients.
    takeover: bool = False
    compression: str | None = None

    @property
    def backend(self) -> str:
        """As typed."""
        if self.compression:
            return f"--backend ringlet --compression {self.compression}"
        return "--backend ringlet" if self.takeover else ""


class _Stop(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class Launcher:
    """Runs a job's launches on this machine. It takes over the signals, so it needs the main thread."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._settings = launcher_settings(options.keywords, "ringlet-run")
        self._signals: deque[int] = deque()
        # The first signal that told this launcher to stop.
        self._stopped_by = 0
        self._restarts = 0
        self._false_store: FalseStore | None = None

    def run(self) -> int:
        """Returns the job's exit status. Raises `RingletError` if no launch can begin."""
        size, accelerated = self._settings.size, is_accelerated()
        caught = [number for number in STOPPING + PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN]
        with handling(caught, self._signals.append):  # One that is ignored, as under nohup, stays so.
            self._rendezvous = Rendezvous(
                self._settings, size or 2, size or MAX_MEMBERS, backend=self._options.backend
            )
            try:
                while True:
                    result = self._launch(accelerated)
                    over = result.status == 0 or result.final or self._stopped_by
                    if over or self._restarts == self._options.max_restarts:
                        return result.status
                    self._restarts += 1
                    log.warning("restart %d of %d", self._restarts, self._options.max_restarts)
            except _Stop as stop:
                return stop.status
            finally:
                self._rendezvous.close()

    def _launch(self, accelerated: bool) -> LaunchResult:
        try:
            world = self._rendezvous.meet(self._options.processes, accelerated, self._check_while_meeting)
        except PeerLost as error:
            log.warning("the commands were not started: %s", error)
            return LaunchResult(1)
        names = ", ".join(machine.name for machine in world.machines[:8])
        names += ", ..." * (len(world.machines) > 8)
        links = "ringlet's links" if self._options.takeover else world.interface
        log.warning("machine %d of %d, on %s: %s", world.rank, len(world.machines), links, names)
        with contextlib.closing(Commands()) as commands, contextlib.ExitStack() as held:
            if not self._options.takeover:
                obstacles.warn(world)
            elif world.world_size <= MAX_MEMBERS:
                self._false_store = held.enter_context(contextlib.closing(FalseStore()))
            else:
                raise RingletError(
                    f"--backend ringlet joins at most {MAX_MEMBERS} processes, not {world.world_size}."
                )
            result = self._start(commands, world) or self._supervise(commands, world)
            self._rendezvous.report(result)
            if result.status:
                log.warning("%s", printable(result.reason, 1000))
            self._stop(commands)
            if self._stopped_by:
                while None in (codes := commands.codes()):
                    time.sleep(POLL)
                # A command may take the signal as a request to save its work, and succeed.
                return LaunchResult(next((_status(code) for code in codes if code), 0))
        return result if result.status else self._await_others(world)

    def _start(self, commands: Commands, world: World) -> LaunchResult | None:
        options, hostfile = self._options, commands.directory / "mlx-hosts.json"
        false_store = self._false_store.port if self._false_store else None
        hostfile.write_text(variables.mlx_hostfile(world, false_store))
        inherited = {name: value for name, value in os.environ.items() if name not in variables.STALE}
        shared = variables.for_machine(world) | variables.for_process_count(world) | inherited
        shared |= variables.for_ringlet(world, options.keywords, list(map(str, self._settings.peers)))
        for local_rank in range(options.processes):
            own = variables.identity(world, local_rank, self._restarts, options.max_restarts, str(hostfile))
            if false_store:
                own |= variables.for_takeover(world, self._request(commands, world, local_rank), false_store)
            else:
                own |= obstacles.find(world)
            replaced = [name for name, value in own.items() if os.environ.get(name, value) != value]
            if replaced and local_rank == self._restarts == 0:
                log.warning("replacing the inherited %s", ", ".join(replaced))
            try:
                commands.start(options.command, shared | own)
            except OSError as error:
                status = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE
                reason = f"{self._rendezvous.name} cannot start {options.command[0]}: {error.strerror}"
                return LaunchResult(status, reason, final=True)
        return None

    def _request(self, commands: Commands, world: World, local_rank: int = 0) -> Takeover:
        rank, accelerated = world.first_rank + local_rank, world.own.resources.accelerated
        return Takeover(
            world.id, rank, world.world_size, accelerated, self._options.compression, str(commands.directory)
        )

    def _supervise(self, commands: Commands, world: World) -> LaunchResult:
        """Until the commands here have all succeeded, or there is a reason to stop them."""
        while True:
            if number := self._take_signals(commands):
                # After a machine is shut down the rest may go on. Ctrl-C is meant for the job.
                reason = f"the launcher on {self._rendezvous.name} got {_signal_name(number)}"
                return LaunchResult(SIGNALLED + number, reason, final=number == signal.SIGINT)
            if self._false_store and self._false_store.was_called():
                return LaunchResult(1, f"the command on {self._rendezvous.name} {_NOT_DIVERTED}", final=True)
            codes = commands.codes()
            for rank, code in enumerate(codes, world.first_rank):
                if code:
                    how = f"exited with status {code}" if code > 0 else f"was killed by {_signal_name(-code)}"
                    # Rank 0 has the checkpoints, so only the other machines can lack them.
                    if self._restarts and world.rank and code == 1:
                        how += _NO_CHECKPOINT + ("" if self._options.takeover else _NO_CHECKPOINT_FOR_TRAINER)
                    return LaunchResult(_status(code), f"rank {rank} on {self._rendezvous.name} {how}")
            if None not in codes:
                return (
                    self._audit(self._request(commands, world)) if self._options.takeover else LaunchResult(0)
                )
            if failure := _first_failure(self._rendezvous.results(world)):
                return failure
            time.sleep(POLL)

    def _audit(self, request: Takeover) -> LaunchResult:
        """Whether commands that succeeded did what the options asked for."""
        if request.size > 1 and not request.has("joined"):
            if request.has("stepped"):
                return LaunchResult(1, f"the command on {self._rendezvous.name} {_TRAINED_ALONE}", final=True)
            log.warning("the command never started torch.distributed, so --backend had no effect")
        elif request.compression and not request.has("compressed"):
            log.warning("the command made no DistributedDataParallel model, so --compression had no effect")
        return LaunchResult(0)

    def _stop(self, commands: Commands) -> None:
        """Send SIGTERM, and SIGKILL after the grace period or a second signal."""
        deadline = time.monotonic() + self._options.grace
        # Until the commands have gone, their helpers in other process groups are theirs to stop.
        swept = False
        if not self._stopped_by and None in commands.codes():
            commands.send_signal(signal.SIGTERM)
        while commands.any_alive():
            if not swept and None not in commands.codes():
                commands.signal_all(signal.SIGTERM)
                swept = True
            if (self._stopped_by and self._take_signals(commands)) or time.monotonic() > deadline:
                log.warning("killing what has not stopped")
                commands.signal_all(signal.SIGKILL)
                return
            if not self._stopped_by:
                self._take_signals(commands)
            time.sleep(POLL)

    def _await_others(self, world: World) -> LaunchResult:
        """Wait for the other machines, so as to exit with the job's status or take part in a restart."""
        report_at = time.monotonic() + REPORT_AFTER
        while True:
            results = self._rendezvous.results(world)
            if failure := _first_failure(results):
                log.warning("%s", printable(failure.reason, 1000))
                return failure
            running = [m.name for m in world.machines if results.get(m.member, True) is None]
            if not running:
                return LaunchResult(0)
            if number := self._take_signals(None):
                return LaunchResult(SIGNALLED + number)
            if time.monotonic() > report_at:
                report_at += REPORT_EVERY
                log.warning("done here; waiting for %s", ", ".join(running))
            time.sleep(POLL)

    def _check_while_meeting(self) -> None:
        if number := self._take_signals(None):
            raise _Stop(SIGNALLED + number)
        if last := self._rendezvous.final_result():
            log.warning("%s", printable(last.reason, 1000))
            raise _Stop(last.status)

    def _take_signals(self, commands: Commands | None) -> int:
        """Pass on the signals that have come. Returns one that means stop, or zero."""
        send = commands.send_signal if commands else lambda number: None
        while self._signals:
            number = self._signals.popleft()
            if number == signal.SIGTSTP:
                # A session without a terminal ignores SIGTSTP.
                send(signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
                send(signal.SIGCONT)
                continue
            send(number)
            if number in STOPPING:
                self._stopped_by = self._stopped_by or number
                return number
        return 0


def _first_failure(results: Mapping[str, LaunchResult | None]) -> LaunchResult | None:
    failures = [result for result in results.values() if result and result.status]
    return max(failures, key=lambda result: result.final, default=None)


def _status(code: int) -> int:
    return code if code >= 0 else SIGNALLED - code


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
