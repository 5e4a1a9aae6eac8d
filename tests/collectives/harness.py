"""Members as threads, joined by real sockets with small buffers."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from ringlet._collectives import Communicator, Workspace, executor_name
from ringlet._network.security.aead import AEGIS, CHACHA
from ringlet._network.security.session import Session

EXECUTORS = sorted({"python", executor_name()})


def connection_pair(aead=AEGIS):
    left, right = socket.socketpair()
    for sock in (left, right):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        sock.setblocking(False)
    there, back = os.urandom(32), os.urandom(32)
    return Session(left, there, back, aead), Session(right, back, there, aead)


class Stopped(Exception):
    """Another member failed, or nothing has moved for a long time."""


class Cluster:
    """One epoch. Members take turns at the `executors`; `options` go to each `Communicator`."""

    def __init__(self, size, *, members=None, order=None, executors=EXECUTORS, encrypt=True, **options):
        self.members = members or [f"m{rank}" for rank in range(size)]
        self.number = 0
        self._sessions = {}
        self._lock = threading.Lock()
        self._failed = threading.Event()
        self._pool = ThreadPoolExecutor(size)
        self.comms = [
            Communicator(
                self.members,
                rank,
                order or range(size),
                Workspace(),
                encrypt=encrypt,
                connect=lambda peers, rank=rank: [self.session(rank, peer) for peer in peers],
                check=self._check,
                native=executors[rank % len(executors)] == "c",
                **options,
            )
            for rank in range(size)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._failed.set()
        self._pool.shutdown()
        for session in self._sessions.values():
            session.sock.close()

    def session(self, rank, peer):
        with self._lock:
            if (rank, peer) not in self._sessions:
                aead = CHACHA if (rank + peer) % 3 == 1 else AEGIS  # Both ciphers, from three members on.
                self._sessions[rank, peer], self._sessions[peer, rank] = connection_pair(aead)
            return self._sessions[rank, peer]

    def _check(self, peer, idle):
        if idle > 20 or (self._failed.is_set() and idle > 0.2):
            raise Stopped

    def start(self, rank, operation, flags=0):
        """A future for `execute` on one member."""

        def execute():
            try:
                return self.comms[rank].execute(operation, self.number, flags)
            except BaseException:
                self._failed.set()
                raise

        return self._pool.submit(execute)

    def execute(self, operations):
        """Run a begun operation on each member, check the flags, and return what the workspaces hold."""
        self.number += 1
        futures = [self.start(rank, operation, 1 << rank % 32) for rank, operation in enumerate(operations)]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, Stopped))
        lengths, flags = zip(*(future.result() for future in futures), strict=True)
        assert set(flags) == {(1 << min(len(operations), 32)) - 1}
        results = [comm.workspace.result(length) for comm, length in zip(self.comms, lengths, strict=True)]
        assert all(result == results[0] for result in results), "members hold different bits"
        return results

    def run(self, operations):
        """Begin, execute and deliver."""
        for operation in operations:
            operation.begin(self.members)
        results = self.execute(operations)
        return [op.deliver(result, self.members) for op, result in zip(operations, results, strict=True)]
