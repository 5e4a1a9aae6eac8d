"""How a node introduces itself, inside TLS, on every connection."""

import os
import secrets
import socket
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct, field

from ringlet import _kernels
from ringlet._network import platform
from ringlet._network.profile import NodeProfile
from ringlet._network.security.records import decode
from ringlet._text import printable
from ringlet._version import RELEASE
from ringlet._wire import Packed

# The range of protocol versions that this release speaks. docs/internals/wire.md says what a version covers.
OLDEST_VERSION = 3
PROTOCOL_VERSION = 3
TAG_LENGTH = 16
MAX_IPS = 32

Port = Annotated[int, Meta(ge=0, le=65535)]
Ips = Annotated[tuple[Annotated[str, Meta(max_length=80)], ...], Meta(max_length=MAX_IPS)]
# Addresses, each with the interface that holds it.
Interfaces = Annotated[tuple[tuple[str, str], ...], Meta(max_length=MAX_IPS)]


def tag_of(member_id: str) -> str:
    """The random part of a member id. Unlike the peer id, it is shown to anyone on the network."""
    return member_id[-TAG_LENGTH:]


class NodeInfo(Packed, frozen=True):
    """What a process says about itself. Like `Hello`, it may only gain fields with defaults, at its end."""

    # The range of protocol versions that it speaks.
    oldest: int
    newest: int
    release: str
    host: str
    # The member id: the peer id, a slash and the tag.
    id: str
    job: str
    # Equal for nodes that share a loopback interface.
    machine: str
    pid: int = 0
    ips: Ips = ()
    control_port: Port = 0
    data_port: Port = 0
    profile: NodeProfile = NodeProfile()
    interfaces: Interfaces = ()
    # Whether it has the C executor, which alone can share memory, and stripe a link over several paths.
    compiled: bool = False

    @classmethod
    def new(cls, peer_id: str, job: str, profile: NodeProfile) -> "NodeInfo":
        member_id = f"{peer_id}/{secrets.token_hex(TAG_LENGTH // 2)}"
        host = printable(socket.gethostname().removesuffix(".local"), 63)
        versions = OLDEST_VERSION, PROTOCOL_VERSION, RELEASE
        process = platform.machine_id(), os.getpid()
        return cls(*versions, host, member_id, job, *process, profile=profile, compiled=bool(_kernels.native))

    @property
    def tag(self) -> str:
        return tag_of(self.id)

    @property
    def peer_id(self) -> str:
        return self.id.partition("/")[0]


class Hello(Packed, frozen=True):
    """The first message in each direction. It is sent before a version is agreed, so all must read it."""

    info: NodeInfo
    # From the end that dialled: a `ConnectionKind`, and which connection of that kind this is.
    kind: int = 0
    key: str = ""
    padding: bytes = b""


class _Versions(Struct):
    """Read before the rest, so that any two releases can say which is the older. Its keys never change."""

    newest: int = field(name="protocol")
    release: str
    host: str
    oldest: int


class _Envelope(Struct):
    versions: _Versions = field(name="card")
    hello: Raw


class WrongVersion(ConnectionError):
    """The peer speaks no protocol version that this node does."""


def write_hello(hello: Hello) -> bytes:
    info = hello.info
    versions = _Versions(info.newest, info.release, info.host, info.oldest)
    return msgspec.msgpack.encode(_Envelope(versions, Raw(msgspec.msgpack.encode(hello))))


def read_hello(data: bytes, peer_id: str, own: NodeInfo) -> tuple[Hello, int]:
    """The peer's hello, and the highest version that both ends speak.

    Raises `WrongVersion`, or another `ConnectionError` unless it is well formed and from `peer_id`.
    """
    envelope: _Envelope = decode(data, _Envelope)
    theirs = envelope.versions
    version = min(own.newest, theirs.newest)
    if version < max(own.oldest, theirs.oldest):
        older = "that machine" if theirs.newest < own.newest else f"this machine, {own.host}"
        raise WrongVersion(
            f"runs ringlet {_shown(theirs)}, and this machine runs {_shown(own)}. Upgrade ringlet on {older}"
        )
    hello: Hello = decode(bytes(envelope.hello), Hello)
    info = hello.info
    if info.id != f"{peer_id}/{info.tag}" or not (info.tag.isascii() and info.tag.isalnum()):
        raise ConnectionError("the peer's member id does not match its certificate")
    safe = msgspec.structs.replace(info, host=printable(info.host, 63), release=printable(info.release, 40))
    return msgspec.structs.replace(hello, info=safe), version


def _shown(node: NodeInfo | _Versions) -> str:
    span = node.newest if node.oldest == node.newest else f"{node.oldest} to {node.newest}"
    return f"{printable(node.release, 40)} (protocol {span})"
