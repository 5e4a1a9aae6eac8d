"""Bytes that are no ringlet, at the ports of a group and in the decoders behind them."""

import contextlib
import random
import socket
import struct

import msgspec

from lab import listen, report
from ringlet._network.profile import NodeProfile
from ringlet._network.security.records import BadRecord
from ringlet._network.transport.connector import DialBack, DialBackFailed
from ringlet._network.transport.dial import MAGIC
from ringlet._network.transport.mesh import Introduce, Known, Moved, Topic
from ringlet._network.transport.node_info import Hello, NodeInfo, read_hello, write_hello
from ringlet._network.transport.peer import contact_of
from ringlet._topology.prober import Path
from ringlet._topology.survey import Findings, ProbeRequest
from ringlet._topology.tracker import Outcome
from tests.connectivity.members import Job

ODD_VALUES = [None, True, -1, 2**63, 1.5, "", "\0", "\x1b[2J", "%", "::%9", "é" * 99, b"\xff", [], [[]], {}]


def babble(addresses):
    rng = random.Random(0)
    hello = struct.pack("!BHH", 22, 0x303, 300)
    frames = [
        b"GET / HTTP/1.1\r\n\r\n",
        MAGIC[:3],
        MAGIC,
        rng.randbytes(1 << 20),
        MAGIC + rng.randbytes(5000),
    ]
    frames += [
        MAGIC + hello + b"\1",
        MAGIC + hello + rng.randbytes(300),
        MAGIC + hello[:3] + b"\xff" * 70_000,
    ]
    targets = [(address, port) for address in addresses for port in (52415, 52416)]
    for target in targets:
        for frame in frames:
            with socket.create_connection(target, 10) as sock, contextlib.suppress(ConnectionError):
                sock.sendall(frame)
    with contextlib.ExitStack() as silent:
        for number in range(800):
            silent.enter_context(socket.create_connection(targets[number % 4], 10)).sendall(
                MAGIC * (number % 3 == 0)
            )
        report("holding")
        listen(60)


def test_garbage_and_silent_callers_do_not_disturb_a_group(lab):
    *hosts, outsider = lab.hosts(3)
    job = Job(hosts)
    job.begin("sums", 100, 1 << 16)
    outsider.start(babble, [host.address for host in hosts]).expect("holding")
    assert job.finish() == job.do("sums") == [2, 2]
    assert [found["view changes"] for found in job.do("describe")] == [0, 0]
    assert hosts[0].reset_connections(52416)  # New links must get through the crowd.
    assert job.do("sums") == [2, 2]
    job.close()
    assert not any("Traceback" in process.stderr for process in job.processes)


def mutations(message, rng, count):
    """Encodings of `message` with a value replaced, or with bytes changed or missing."""

    def change(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
            return rng.choice(ODD_VALUES)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = change(value[key])
        return value

    encoded = msgspec.msgpack.encode(message)
    for _ in range(count):
        yield msgspec.msgpack.encode(change(msgspec.msgpack.decode(encoded)))
        damaged = bytearray(encoded)
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        yield bytes(damaged[: rng.choice([None, rng.randrange(len(damaged))])])
    yield b"\x91" * 50_000


def test_a_hello_is_read_or_refused_cleanly():
    info = NodeInfo.new("peer", "job", NodeProfile())
    info = msgspec.structs.replace(info, ips=("10.0.0.1",), interfaces=(("10.0.0.1", "eth0"),))
    outcomes = set()
    hello = msgspec.msgpack.decode(write_hello(Hello(info, 3, "key")))
    for data in mutations(hello, random.Random(1), 3000):
        try:
            read = read_hello(data, "peer", info)[0].info
        except ConnectionError as error:
            outcomes.add(str(error).isprintable() and "refused")
        else:
            outcomes.add(read.peer_id == "peer" and read.host.isprintable() and "read")
    assert outcomes == {"read", "refused"}


def take_damaged_messages(group):
    """Hand them to the node as its link to the other member would, which a `BadRecord` would end."""
    node = group._dispatcher.engine.node
    [peer] = node.call(node.mesh.linked)
    contact, view = contact_of(peer.info), node.membership().view
    path = Path((peer.info.id, node.id), ("10.1.0.1", "10.1.0.2"), ("eth0", "eth0"), 10**9)
    samples = {
        Topic.MESH: [Known([contact]), Introduce(peer.tag), Moved(contact, peer.interfaces)],
        Topic.DIAL_BACK: [DialBack("1", 99, "key"), DialBackFailed("1", "why")],
        Topic.TOPOLOGY: [
            ProbeRequest(1, view.members),
            Findings(1, [path], (), ()),
            Outcome(view.group, 9, [path], True),
        ],
    }
    rng, refused = random.Random(2), []

    def deliver(topic, data):
        try:
            node.mesh._received(peer.link, topic, bytearray(data))
        except BadRecord:
            refused.append(data)
        group._dispatcher.engine.tracker.snapshot()
        peer.control_targets(node.transport)

    for topic, messages in samples.items():
        for data in (data for message in messages for data in mutations(message, rng, 100)):
            node.call(lambda: deliver(topic, data))  # noqa: B023
    return len(refused)


def test_damaged_control_messages_crash_nothing(lab):
    job = Job(lab.hosts(2))
    assert all(
        0 < refused < 8 * 201 for refused in job.do("tests.connectivity.test_bad_input:take_damaged_messages")
    )
    assert job.do("sums") == [2, 2]
    job.close()
    assert not any("Traceback" in process.stderr for process in job.processes)
