"""`send` and `recv`: both kinds of link, several threads, limits, and interruptions at every point."""

import gc
import itertools
import socket
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringlet
from lab import listen, report, results, wait_until
from ringlet import _kernels
from ringlet._group.collectives import dispatcher_of
from ringlet._group.mailbox import Receive, Send, link, matcher, outbox
from ringlet._network.security import records
from ringlet._network.security.session import Session
from ringlet._network.transport import connector

MIB = 1 << 20


def noise(seed, nbytes):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def use(way):
    """In a process of the test: between two on one machine, messages take this way."""
    if way == "tcp":
        connector.CARRY_ARRAYS = ()


either_way = pytest.mark.parametrize("way", ["shared memory", "tcp"])


def send_first_then_receive():
    records.RECORDS_PER_KEY = 3

    def message(rank, nbytes):
        return [noise(rank, nbytes), noise(rank + 2, 2 * nbytes)[::-2], noise(rank + 4, 6).reshape(2, 3).T]

    sizes = [0, 1, 16 << 10, records.SNUG_PAYLOAD // 2 - 3, records.SNUG_PAYLOAD, 5 * MIB + 1]
    with ringlet.join(size=2) as group:
        other = 1 - group.rank
        for nbytes in sizes:
            group.send(message(group.rank, nbytes), other)
        group.send(np.empty(0), other)
        for nbytes in sizes:
            got = group.recv(message(9, nbytes), other)
            assert all(map(np.array_equal, got, message(other, nbytes)))
        group.recv(np.empty(0), other)

        # Nothing holds on to the arrays afterwards, not even a cycle.
        gc.disable()
        x, y = np.ones(3), np.zeros(3)
        kept = [weakref.ref(x), weakref.ref(y)]
        group.send_async(x, other).result()
        group.recv(y, other)
        del x, y
        wait_until(lambda: all(each() is None for each in kept))
    return _kernels.native is None


@pytest.mark.parametrize("other", [{}, {"RINGLET_KERNELS": "numpy"}], ids=["c", "python"])
def test_members_with_and_without_the_extension_may_both_send_first(local, other):
    members = [local.start(send_first_then_receive, env=env) for env in ({}, other)]
    assert results(members) == [_kernels.native is None, bool(other) or _kernels.native is None]


@pytest.mark.parametrize("native", [_kernels.native, None], ids=["c", "python"])
@pytest.mark.parametrize("damage", ["payload", "length", "surplus", "end"])
def test_a_damaged_record_breaks_the_link_and_none_of_it_is_taken(monkeypatch, native, damage):
    monkeypatch.setattr(_kernels, "native", native)
    near, far = socket.socketpair()
    near.setblocking(False)
    sealer = records.Cipher(Session.aead, b"a" * 32)
    first, second = sealer.seal(b"\1" * 8), sealer.seal(b"\2" * (9 if damage == "surplus" else 8))
    if damage in ("payload", "length"):
        second[records.HEADER.size if damage == "payload" else 3] ^= 1
    with far:
        far.sendall(first + (second[:-1] if damage == "end" else second))
    out = np.zeros(16, np.uint8)
    receiver = link.new_link(Session(near, b"b" * 32, b"a" * 32))
    with near, pytest.raises(ConnectionError):
        receiver.read(out, 0)
    assert out.tolist() == [1] * 8 + [0] * 8


def talk_on_threads(way):
    def talk(tag):
        for turn in range(40):
            nbytes = 400_000 if turn % 8 == 0 else 100
            if (turn + tag) % 2 == group.rank:
                group.send(noise([tag, turn], nbytes), other, tag=tag)
            else:
                got = group.recv(np.empty(nbytes, np.uint8), other if tag else None, tag=tag)
                assert np.array_equal(got, noise([tag, turn], nbytes))
        return tag

    use(way)
    with ringlet.join(size=2) as group, ThreadPoolExecutor(4) as pool:
        other = 1 - group.rank
        return list(pool.map(talk, range(4)))


@either_way
def test_several_threads_may_wait_for_messages_at_once(local, way):
    assert results([local.start(talk_on_threads, way) for _ in range(2)]) == [[0, 1, 2, 3]] * 2


def overfill(way):
    use(way)
    matcher.MAX_UNCLAIMED = MIB
    with ringlet.join(size=2, silence_timeout=2, stall_timeout=2) as group:
        if group.rank == 0:
            futures = [group.send_async(noise(n, n), 1) for n in (MIB, 1, 8 * MIB)]
            futures[0].result()
            # Longer than both limits together: being held up is no fault.
            with pytest.raises(TimeoutError):
                futures[1].result(4.5)
            group.barrier()
            return [future.result() for future in futures] == [None] * 3
        group.barrier()
        return all(np.array_equal(group.recv(noise(0, n), 0), noise(n, n)) for n in (MIB, 1, 8 * MIB))


@either_way
def test_a_sender_is_held_up_past_the_limit_until_a_receive_waits(local, way):
    assert results([local.start(overfill, way) for _ in range(2)]) == [True, True]


def wait_with_ctrl_c(mailbox, request, point):
    """Raise it at the nth place where Python could run a signal handler. Says whether there was one."""
    places = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(places) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        mailbox.wait(request, 60)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def interrupt_everywhere(direct, way):
    use(way)
    outbox.RETRY_AFTER, nbytes = 0, 300_000
    with ringlet.join(size=2) as group:
        mailbox, other = dispatcher_of(group).engine.mailbox, group.members[1 - group.rank].id
        interrupted = 0
        for point in range(150):
            expected = noise(point, nbytes)
            into = np.zeros(nbytes, np.uint8) if direct else None
            request = (
                Receive("", 0, other, into) if group.rank else Send("", 0, other, 0, "", [expected], nbytes)
            )
            group.barrier()
            mailbox.post(request, wait_follows=True)
            interrupted += wait_with_ctrl_c(mailbox, request, point)
            assert mailbox.wait(request, 60) and request.error is None
            if group.rank:
                assert np.array_equal(into if direct else request.outcome().content, expected), point
        group.barrier()  # An interrupted sender has yet to ask whether the last message arrived.
        return interrupted


@pytest.mark.parametrize("direct", [False, True])
@either_way
def test_ctrl_c_at_any_point_neither_loses_nor_repeats_a_message(local, direct, way):
    assert min(results([local.start(interrupt_everywhere, direct, way) for _ in range(2)])) > 30


def take_directly(role):
    sent = noise(0, 4 * MIB)
    with ringlet.join(size=2) as group:
        mailbox, other = dispatcher_of(group).engine.mailbox, group.members[1 - group.rank].id
        if role == "sender":
            mailbox.run(request := Send("", 0, other, 0, "", [sent], sent.size))
            return request.error is None
        # The first array is given up half way. The second is posted late, and takes over what has arrived.
        first, second = np.zeros_like(sent), np.zeros_like(sent)
        mailbox.post(request := Receive("", 0, other, first))
        wait_until(first[MIB:].any)
        mailbox.cancel(request, TimeoutError())
        left = first.copy()
        report("gave up")
        listen()
        mailbox.post(request := Receive("", 0, other, second))
        wait_until(second.any)
        report("taken over")
        assert mailbox.wait(request, 60)
        return np.array_equal(second, sent) and np.array_equal(first, left) and not left[-MIB:].any()


def test_an_array_that_is_filled_directly_can_be_given_up_or_posted_late(lab):
    hosts = lab.hosts(2, rate="16mbit")
    sender, receiver = map(lambda host, role: host.start(take_directly, role), hosts, ["sender", "receiver"])
    receiver.expect("gave up")
    before = hosts[0].interface.sent
    wait_until(lambda: hosts[0].interface.sent > before + MIB)
    receiver.tell()
    receiver.expect("taken over")
    hosts[1].reset_connections()
    assert results([sender, receiver]) == [True, True]


def lose_the_sender(role):
    x = np.full(16 * MIB, role == "sender")
    with ringlet.join(size=2) as group:
        if role == "sender":
            group.send(x, 1 - group.rank)
            time.sleep(60)
        with pytest.raises(ringlet.PeerLost):
            group.recv(x, 1 - group.rank)
        return bool(x.any())


def test_a_recv_that_fails_half_way_leaves_its_array_unchanged(lab):
    hosts = lab.hosts(2, rate="40mbit")
    sender, receiver = map(
        lambda host, role: host.start(lose_the_sender, role), hosts, ["sender", "receiver"]
    )
    wait_until(lambda: hosts[0].interface.sent > 2 * MIB)
    sender.kill()
    assert receiver.result() is False
