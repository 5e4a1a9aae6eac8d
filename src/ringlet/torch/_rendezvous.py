"""`torchrun --rdzv-backend=ringlet`: torchrun's agents are the launchers, and need no endpoint."""

import atexit
import contextlib
import os
import time
from datetime import timedelta

from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from ringlet._errors import JoinTimeout, PeerLost, RingletError
from ringlet._launch import obstacles, variables
from ringlet._launch.accelerator import is_accelerated
from ringlet._launch.rendezvous import Rendezvous, launcher_settings
from ringlet._launch.states import LaunchResult
from ringlet._launch.world import World
from ringlet._membership.view import MAX_MEMBERS
from ringlet._settings import seconds
from ringlet._text import printable

# How long the agent with the store stays for the others, who may still be reading their way out of a barrier.
LINGER = 2.0


class Handler(rendezvous.RendezvousHandler):
    """One torchrun agent's launcher, and its store for each launch. Called on the agent's main thread."""

    def __init__(self, parameters: rendezvous.RendezvousParameters) -> None:
        """Raises `ValueError` for settings that cannot be met."""
        self._run_id, least, self._most = parameters.run_id, parameters.min_nodes, parameters.max_nodes
        if least > MAX_MEMBERS:
            raise ValueError(f"--nnodes asks for {least}, and ringlet joins at most {MAX_MEMBERS}")
        # An endpoint is one more peer to dial. Its port, meant for another backend, is not used.
        host = parse_rendezvous_endpoint(parameters.endpoint, 0)[0]
        peers = [os.environ.get("RINGLET_PEERS", ""), host if parameters.endpoint.strip() else ""]
        keywords = {"peers": peers, "interface": parameters.local_addr, "timeout": _timeout(parameters)}
        suffix = "" if self._run_id == "none" else f".{printable(self._run_id, 100)}"
        self._settings = launcher_settings(keywords, "ringlet-torchrun", suffix)
        self._inherited = set(os.environ)
        self._accelerated = is_accelerated()
        self._world: World | None = None
        self._store: TCPStore | None = None
        # A spare agent restarts the workers only once. Otherwise one that cannot get in would do so for ever.
        self._invited: set[str] = set()
        self._closed = False
        self._rendezvous = Rendezvous(self._settings, least, self._most, exclusive=least < self._most)
        # torchrun does not call `shutdown` when it gets a signal.
        atexit.register(self._rendezvous.close)

    def get_backend(self) -> str:
        return "ringlet"

    def get_run_id(self) -> str:
        return self._run_id

    @property
    def use_agent_store(self) -> bool:
        """Each launch has a new store, so the workers can share it."""
        return True

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        self._world = self._store = None
        world = self._meet()
        host, port = world.master
        if self._store is None:
            self._store = self._open_store(world)
        self._world = world
        obstacles.warn(world)
        # The workers inherit the agent's environment.
        for name in (obstacles.NO_STORE, obstacles.NO_GLOO):
            os.environ.pop(name, None)
        for name, value in (variables.for_machine(world) | obstacles.find(world)).items():
            if name not in self._inherited:
                os.environ[name] = value
        address = rendezvous.RendezvousStoreInfo(host, port)
        return rendezvous.RendezvousInfo(self._store, world.rank, len(world.machines), address)

    def num_nodes_waiting(self) -> int:
        """Any number but zero makes the agent restart its workers, so lost agents are counted too."""
        if (world := self._world) is None or self.is_closed():
            return 0
        waiting = sum(not result.final for result in self._rendezvous.results(world).values() if result)
        if len(world.machines) < self._most:
            newcomers = self._rendezvous.spares(world) - self._invited
            self._invited |= newcomers
            waiting += len(newcomers)
        return waiting

    def is_closed(self) -> bool:
        return self._closed or self._rendezvous.final_result() is not None

    def set_closed(self) -> None:
        if not self._closed:
            self._closed = True
            reason = f"torchrun on {self._rendezvous.name} has ended the job"
            self._rendezvous.report(LaunchResult(0, reason, final=True))

    def shutdown(self) -> bool:
        world, self._world = self._world, None
        if world is not None:  # An agent that never got into a launch must not end the job.
            self.set_closed()
            deadline = time.monotonic() + LINGER * (world.rank == 0)
            while None in self._rendezvous.results(world).values() and time.monotonic() < deadline:
                time.sleep(0.05)
        self._closed, self._store = True, None
        self._rendezvous.close()
        return True

    def _meet(self) -> World:
        deadline = time.monotonic() + self._settings.timeout
        try:
            while True:
                with contextlib.suppress(PeerLost):
                    return self._rendezvous.meet(
                        1, self._accelerated, self._raise_if_closed, self._serve_store
                    )
                if time.monotonic() > deadline:
                    raise JoinTimeout("Agents kept leaving before the launch began.")
        except JoinTimeout as error:
            raise rendezvous.RendezvousTimeoutError(str(error)) from None
        except RingletError as error:
            raise rendezvous.RendezvousConnectionError(str(error)) from None

    def _serve_store(self, world: World) -> None:
        self._store = self._open_store(world) if world.rank == 0 else None

    def _open_store(self, world: World) -> TCPStore:
        patience = timedelta(seconds=self._settings.stall_timeout)
        return TCPStore(*world.master, is_master=world.rank == 0, timeout=patience)

    def _raise_if_closed(self) -> None:
        last = self._rendezvous.final_result()
        if self._closed or last:
            reason = printable(last.reason, 500) if last else "the rendezvous is closed"
            raise rendezvous.RendezvousClosedError(reason)


def _timeout(parameters: rendezvous.RendezvousParameters) -> float | None:
    """`join_timeout`, then RINGLET_TIMEOUT, then `timeout`, which torchrun always passes."""
    typed = parameters.get_as_int("join_timeout")
    if typed is None and not os.environ.get("RINGLET_TIMEOUT", "").strip():
        typed = parameters.get_as_int("timeout")
    return None if typed is None else seconds("the rendezvous timeout", typed)
