"""One member, on each executor, against a peer whose bytes the test writes by hand."""

import contextlib
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from ringlet import _collectives as collectives
from ringlet._collectives import Communicator, LinkBroken, SignatureDiffers, Workspace
from ringlet._collectives.plan import INBOUND, INPUT, RESULT, Builder, extra
from ringlet._network.security import records
from ringlet._network.security.aead import AEGIS, CHACHA
from ringlet._network.security.records import HEADER, MAX_PAYLOAD, Cipher
from ringlet._network.security.session import Session
from tests.collectives.harness import EXECUTORS, Cluster, Stopped

NUMBER = 7
PREVIOUS = b"\xaa" * 128
THEIRS = np.full(16, 2, "f4").tobytes()


class Scene:
    """Rank 0 sums 32 ones with a peer, in two segments. RESULT holds an earlier result."""

    def __init__(self, executor, encrypt=True, check=None, *, sockets=None, length=32, segment=64):
        self.ours, self.peer = sockets or socket.socketpair()
        self.ours.setblocking(False)
        self.encrypt = encrypt
        executor, _, mode = executor.partition(" ")
        self.aead = CHACHA if mode == "chacha" else AEGIS
        self.cipher = Cipher(self.aead, b"p" * 32)
        self.array = np.ones(length, "f4")
        self.operation = collectives.AllReduce([self.array], [self.array], ("",), "sum")
        workspace = Workspace()
        workspace.result(128)[:] = PREVIOUS
        self.comm = Communicator(
            "ab",
            0,
            [0, 1],
            workspace,
            encrypt=encrypt,
            connect=lambda ranks: [Session(self.ours, b"o" * 32, b"p" * 32, self.aead)],
            check=check or self.stop,
            segment=segment,
            native=executor == "c",
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ours.close()
        self.peer.close()

    def stop(self, rank, idle):
        if idle > 20:
            raise Stopped

    def record(self, payload=THEIRS, *, flags=0, number=NUMBER, signature=None):
        header = HEADER.pack(len(payload), flags, number, signature or self.operation.signature)
        if not self.encrypt:
            return header + payload
        sealed = bytearray(len(payload) + self.aead.tag_size)
        self.cipher.seal_into(header, payload, memoryview(sealed))
        return header + sealed

    def feed(self, stream):
        self.peer.sendall(stream)
        self.peer.shutdown(socket.SHUT_WR)
        return self.comm.execute(self.operation, NUMBER, 1)

    def refuses(self, stream, error=LinkBroken, match=None, accepted=0):
        """Nothing beyond the first `accepted` bytes of RESULT may have changed."""
        with pytest.raises(error, match=match) as raised:
            self.feed(stream)
        assert raised.value.rank == 1
        assert self.comm.workspace.read(accepted, 128 - accepted) == PREVIOUS[accepted:]
        assert (self.array == 1).all()


@pytest.fixture(params=[*EXECUTORS, *(f"{name} chacha" for name in EXECUTORS)])
def executor(request):
    return request.param


both_modes = pytest.mark.parametrize("encrypt", [True, False])


@both_modes
def test_the_bytes_on_the_wire(executor, encrypt):
    with Scene(executor, encrypt) as scene:
        stream = scene.record(flags=4) + scene.record(flags=1 << 31)
        assert scene.feed(stream) == (128, 1 << 31 | 5)
        assert scene.comm.workspace.read(0, 128) == np.full(32, 3, "f4").tobytes()
        scene.cipher = Cipher(scene.aead, b"o" * 32)
        assert scene.peer.recv(4096).startswith(scene.record(scene.array[:16].tobytes(), flags=1))
        assert (scene.comm.sent(1), scene.comm.received(1), scene.comm.sent(0)) == (
            len(stream),
            len(stream),
            0,
        )


@both_modes
@pytest.mark.skipif("c" not in EXECUTORS, reason="the extension is not built")
@pytest.mark.parametrize("whole", [True, False])
def test_a_trickling_record_is_slept_through_until_it_ends_or_its_link_does(encrypt, whole):
    with socket.create_server(("127.0.0.1", 0)) as server:
        sockets = socket.create_connection(server.getsockname()), server.accept()[0]
    scene = Scene("c", encrypt, sockets=sockets, length=10_000, segment=1 << 16)
    theirs = np.full(10_000, 2, "f4")
    record = scene.record(theirs.tobytes())

    def low_water():
        return scene.ours.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT)

    with scene, ThreadPoolExecutor(1) as pool:
        scene.peer.sendall(record[:1000])
        outcome = pool.submit(scene.comm.execute, scene.operation, NUMBER, 0)
        while low_water() != len(record) - 1000:
            assert not wait([outcome], 0.001).done
        scene.peer.sendall(record[1000 : None if whole else 2000])
        scene.peer.shutdown(socket.SHUT_WR)
        if whole:
            outcome.result()
            assert scene.comm.workspace.read(0, theirs.nbytes) == (theirs + 1).tobytes()
        else:
            with pytest.raises(LinkBroken, match="closed"):
                outcome.result()
        assert low_water() == 1


def test_a_change_to_any_byte_is_never_summed(executor):
    for position in range(2 * 104):
        with Scene(executor) as scene:
            stream = bytearray(scene.record() + scene.record())
            stream[position] ^= 1 << position % 8
            scene.refuses(stream, accepted=position // 104 * 64)


def test_replayed_dropped_and_reordered_records(executor):
    for picks, accepted in (((0, 0), 64), ((1, 0), 0), ((0, 2), 64)):
        with Scene(executor) as scene:
            stream = [scene.record() for _ in range(3)]
            scene.refuses(b"".join(stream[pick] for pick in picks), match="authentication", accepted=accepted)


@both_modes
def test_records_that_do_not_belong(executor, encrypt):
    cases = [
        ("another operation", lambda scene: scene.record(number=NUMBER + 1)),
        ("wrong length", lambda scene: scene.record(THEIRS[:60])),
        ("wrong length", lambda scene: scene.record(THEIRS * 2)),
        ("over the limit", lambda scene: HEADER.pack(MAX_PAYLOAD + 1, 0, NUMBER, 1)),
        ("over the limit", lambda scene: HEADER.pack(2**32 - 1, 0, NUMBER, scene.operation.signature)),
        *(("closed", lambda scene, cut=cut: scene.record()[:cut]) for cut in (0, 1, 23, 24, 25, -1)),
    ]
    for reason, stream in cases:
        with Scene(executor, encrypt) as scene:
            scene.refuses(stream(scene), match=reason)


@both_modes
@pytest.mark.parametrize("length", [0, 64, 5000])
def test_another_call_is_told_from_a_broken_link(executor, encrypt, length):
    with Scene(executor, encrypt) as scene:
        scene.refuses(scene.record(bytes(length), signature=1) + scene.record(signature=1), SignatureDiffers)


def test_fuzzed_streams(executor):
    rng = random.Random(0)
    for _ in range(200):
        with Scene(executor) as scene:
            first = scene.record()
            stream = bytearray(first + scene.record())
            start = rng.randrange(len(first) - 8)
            stream[start : start + rng.randrange(1, 40)] = rng.randbytes(rng.choice([0, 4, 40, 300]))
            assert not stream.startswith(first)
            scene.refuses(stream)


@both_modes
def test_a_slow_peer_is_watched_and_waited_for(executor, encrypt):
    seen = []

    def check(rank, idle):
        scene.stop(rank, idle)
        if scene.comm.awaited() != 1:
            return
        seen.append((rank, idle, scene.comm.received(1)))
        scene.peer.sendall(pieces.pop(0) if pieces else b"")

    with Scene(executor, encrypt, check) as scene:
        stream = scene.record() + scene.record()
        pieces = [b"", stream[:10], stream[10:30], stream[30:]]
        assert scene.comm.execute(scene.operation, NUMBER, 0) == (128, 0)
        assert scene.comm.workspace.read(0, 128) == np.full(32, 3, "f4").tobytes()
    assert seen[0][0] == seen[1][0] == 1
    assert seen[1][1] > seen[0][1]
    assert {10, 30} <= {received for *_, received in seen}
    assert scene.comm.waited > 0
    assert scene.comm.awaited() == -1


def test_watch_stops_a_run(executor):
    def check(rank, idle):
        raise Stopped

    with Scene(executor, check=check) as scene, pytest.raises(Stopped):
        scene.comm.execute(scene.operation, NUMBER, 0)


@contextlib.contextmanager
def handler(number, function):
    previous = signal.signal(number, function)
    try:
        yield
    finally:
        signal.signal(number, previous)


def test_ctrl_c_ends_a_wait(executor):
    def interrupt():
        scene.peer.recv(1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # `max` runs no bytecode, so it is the executor that must notice the signal.
    with Scene(executor, check=max) as scene, handler(signal.SIGINT, signal.default_int_handler):
        thread = threading.Thread(target=interrupt)
        with pytest.raises(KeyboardInterrupt):
            thread.start()
            scene.comm.execute(scene.operation, NUMBER, 0)
        thread.join()


def test_a_closed_peer_raises_no_sigpipe(executor):
    caught = []
    with Scene(executor) as scene, handler(signal.SIGPIPE, lambda *_: caught.append(True)):
        scene.peer.close()
        with pytest.raises(LinkBroken):
            scene.comm.execute(scene.operation, NUMBER, 0)
    assert not caught


def test_keys_change_in_step_on_both_executors(monkeypatch):
    asked, record_key = [], records.record_key
    monkeypatch.setattr(records, "RECORDS_PER_KEY", 3)
    monkeypatch.setattr(records, "record_key", lambda *args: asked.append(args[2]) or record_key(*args))
    with Cluster(2, segment=64) as cluster:
        arrays = [np.arange(160, dtype="f4") for _ in range(2)]
        cluster.run([collectives.AllReduce([x], [x], ("",), "sum") for x in arrays])
    assert np.array_equal(arrays[0], 2 * np.arange(160))
    assert sorted(asked) == sorted([0, 1, 2, 3] * 4)  # ten records, at each end of each direction


@pytest.mark.parametrize(
    ("out", "source"), [(RESULT, INPUT + 1), (extra(0) + 1, INPUT), (RESULT, extra(0) + 1)]
)
def test_a_plan_cannot_reach_outside_its_buffers(executor, out, source):
    with Scene(executor) as scene, pytest.raises(ValueError, match="does not fit"):
        plan = scene.comm.plan(Builder.copy, INBOUND, out, source, 128)
        scene.comm.run(plan, [scene.array], (memoryview(bytearray(128)),))
