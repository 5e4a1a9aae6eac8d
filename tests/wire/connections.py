"""Captures of how nodes meet: mDNS, the greeting, TLS, records, pairing, and a short job."""

import asyncio
import functools
import hashlib
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np

import ringlet
from ringlet._collectives import Communicator
from ringlet._network import addresses
from ringlet._network.discovery.finder import PeerFinder
from ringlet._network.discovery.responder import Responder
from ringlet._network.pairing import client, handshake, server
from ringlet._network.profile import NodeProfile
from ringlet._network.security import aead, records, tls
from ringlet._network.security.cluster_key import ClusterKey
from ringlet._network.security.identity import NodeIdentity
from ringlet._network.security.session import Session
from ringlet._network.transport import dial
from ringlet._network.transport.control_link import ControlLink
from ringlet._network.transport.mesh import Mesh
from ringlet._network.transport.node_info import Hello, NodeInfo, write_hello
from ringlet._network.transport.transport import PADDING, Transport

KEY = ClusterKey(bytes(range(32)))
IDENTITY = NodeIdentity(bytes(range(32, 64)))
SECRETS = bytes(range(64, 96)), bytes(range(96, 128))
INFO = NodeInfo(2, 2, "1.0", "studio", f"{IDENTITY.peer_id}/0123456789abcdef", "job", "machine", 7, (), 1, 2)


def _keys():
    yield "token", KEY.token()
    yield "published key", ClusterKey.load(open=True).token()
    yield "peer id", IDENTITY.peer_id
    credentials = tls.Credentials(IDENTITY, KEY)
    for role, context in (("client", credentials.client), ("server", credentials.server)):
        # Ed25519 signs without randomness, so the whole certificate follows from the cluster key.
        (authority,) = context.get_ca_certs(binary_form=True)
        yield f"authority that a {role} trusts", hashlib.sha256(authority).hexdigest()
        yield f"oldest TLS of a {role}", ssl.TLSVersion(context.minimum_version).name
    for mode, algorithm in {"AEGIS": aead.AEGIS, "ChaCha": aead.CHACHA, "GCM": aead.GCM}.items():
        cipher = records.Cipher(algorithm, SECRETS[0])
        sealed = [cipher.seal(b"ringlet", 3).hex() for _ in range(65_537)]
        for count in (0, 65_535, 65_536):
            yield f"{mode} record {count}", sealed[count]
    yield "longest record", str(records.MAX_PAYLOAD)
    yield "longest hello", str(tls.MAX_HELLO)


async def _greeting():
    yield "ports", f"{addresses.CONTROL_PORT} {addresses.DATA_PORT} {addresses.PORT_PAIRS}"
    yield (
        "hello",
        write_hello(Hello(msgspec.structs.replace(INFO, profile=NodeProfile(1, 2, 3, "M4")), 1, "k")).hex(),
    )
    yield "padding of a data connection's hello", str(PADDING)
    transport = Transport(INFO, tls.Credentials(IDENTITY, KEY), ["127.0.0.1"])
    transport.listen(0, 0)
    reader, writer = await asyncio.open_connection("127.0.0.1", transport.info.control_port)
    writer.write(dial.MAGIC)
    yield "banner", repr(await reader.readexactly(24))
    writer.close()

    announced = []

    async def announce(responder, info):
        announced.append(f"{info.name} at {info.server}, with {info.text!r}")

    finder = PeerFinder(SimpleNamespace(transport=transport, withdraw=None, linked=list), [], mdns=True)
    with mock.patch.object(Responder, "announce", announce):
        await finder.start()
    await finder.close()
    await transport.close()
    yield "mDNS record", announced[0]

    near, far = socket.socketpair()
    link = ControlLink(SimpleNamespace(session=Session(near, *SECRETS)), mock.Mock(), mock.Mock())
    link.send(2, b"ringlet")
    yield "control link name", link.name
    yield "control record", far.recv(100).hex()
    link.close()
    far.close()


async def _pairing():
    """Both real sides, with the randomness fixed."""
    sent, send = [], handshake.send

    async def tapped(sock, data):
        sent.append(bytes(data))
        await send(sock, data)

    def fixed(side):
        return functools.partial(side, entropy_f=lambda count: bytes(range(count)))

    with mock.patch.object(server.os, "urandom", lambda count: bytes(count)):
        offer = server.PairingServer(KEY, print)
    offer.code, ends = "12345678", socket.socketpair()
    fetcher = client.PairingClient(offer.code, [], ["127.0.0.1"])
    for end in ends:
        end.setblocking(False)
    sides = {name: fixed(getattr(handshake, name)) for name in ("SPAKE2_A", "SPAKE2_B")}
    with (
        ends[0],
        ends[1],
        mock.patch.multiple(handshake, send=tapped, host_name=lambda: b"studio", **sides),
        mock.patch.object(server, "note_key_shared"),
    ):
        await asyncio.gather(offer.serve(ends[0], "here"), fetcher.exchange(ends[1], "there"))
    yield "pairing service", handshake.SERVICE
    for index, data in enumerate(sent):
        yield f"pairing message {index}", data.hex()


def _job():
    """What only a running group shows: the tags on each topic, and the loop's own operations."""
    topics, calls = {}, set()
    subscribe, execute = Mesh.subscribe, Communicator.execute

    def subscribed(mesh, topic, kind, handler):
        kinds = getattr(kind, "__args__", [kind])
        topics[int(topic)] = sorted(each.__struct_config__.tag or 0 for each in kinds)
        subscribe(mesh, topic, kind, handler)

    def executed(comm, operation, number, flags):
        calls.add((number, operation.signature, flags))
        return execute(comm, operation, number, flags)

    def member(_):
        state = {"weights": np.zeros(3, np.float32)}
        with ringlet.join("capture", size=2, elastic=True, interface="127.0.0.1", timeout=60) as group:
            for step in group.steps(2, state=state):
                if step.index == 0:
                    group.all_reduce(state["weights"])

    with (
        mock.patch.object(Mesh, "subscribe", subscribed),
        mock.patch.object(Communicator, "execute", executed),
        ThreadPoolExecutor(2) as pool,
    ):
        list(pool.map(member, range(2)))
    for topic, tags in sorted(topics.items()):
        yield f"tags of topic {topic}", " ".join(map(str, tags))
    for number, signature, flags in sorted(calls):
        yield f"loop operation {number} with flags {flags}", f"{signature:016x}"


def capture():
    async def collect(part):
        return [line async for line in part()]

    yield from _keys()
    yield from asyncio.run(collect(_greeting))
    yield from asyncio.run(collect(_pairing))
    yield from _job()
