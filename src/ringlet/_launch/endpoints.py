"""Finding for each machine one address, and free ports, at which all the others reach it.

The engines dial a plain address and leave the rest to the routing table, so each address is tried that way.
"""

import asyncio
import contextlib
import random
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ringlet._errors import RingletError
from ringlet._launch.obstacles import REMEDY
from ringlet._log import log
from ringlet._network.addresses import Endpoint
from ringlet._network.sockets import new_socket
from ringlet._network.transport.dial import CONNECT_TIMEOUT
from ringlet._network.transport.listeners import listen
from ringlet._network.transport.paths import Paths
from ringlet._network.transport.peer import Peer
from ringlet._node.node import Node

LOOPBACK = "127.0.0.1"
# Below the ports that kernels give to outgoing connections, one of which could take a port just released.
PORTS = range(29501, 30500)


@contextlib.contextmanager
def reserve_ports(count: int, wish: int | None, *, loopback: bool) -> Iterator[tuple[int, ...]]:
    """Listen on `count` ports, `wish` first if it is free, so that no other launcher picks them."""
    both = not loopback and socket.has_dualstack_ipv6()
    host = LOOPBACK if loopback else "::" if both else "0.0.0.0"
    ports: list[int] = []
    with contextlib.ExitStack() as held:
        for port in ([wish] if wish else []) + random.SystemRandom().sample(PORTS, len(PORTS)):
            with contextlib.suppress(OSError):
                held.enter_context(listen(Endpoint(host, port), dual_stack=both))
                ports.append(port)
            if len(ports) == count:
                yield tuple(ports)
                return
    raise RingletError(f"Fewer than {count} of the TCP ports {PORTS[0]} to {PORTS[-1]} are free.")


class Trial(NamedTuple):
    # The peer's addresses that lead to it, the best first, each with its spelling on this machine.
    hosts: dict[str, str]
    # Whether a firewall lets ringlet through, but not the port that was tried.
    blocked: bool = False


async def try_addresses(node: Node, peer: Peer, port: int, *, measure: bool) -> Trial:
    hosts = await Paths(node.transport, node.connector, peer).rank_addresses(_awkwardness, measure=measure)
    if blocked := bool(hosts) and not await _accepts(Endpoint(next(iter(hosts.values())), port)):
        log.warning(
            "%s answers ringlet, but not on TCP port %d. Gloo, NCCL and MLX use ports of their own, and will "
            "hang unless its firewall lets this machine in. %s",
            peer.label,
            port,
            REMEDY,
        )
    return Trial(hosts, blocked)


def choose_address(reports: Sequence[Sequence[str]]) -> str | None:
    """Of the addresses that every report has, the one that the first report ranks best."""
    return next((ip for ip in reports[0] if all(ip in report for report in reports)), None)


def _awkwardness(ip: str) -> int:
    """MLX takes only IPv4, and a link-local IPv6 address is spelled differently on each machine."""
    return (":" in ip) + ip.startswith("fe80:")


async def _accepts(endpoint: Endpoint) -> bool:
    with contextlib.suppress(OSError), new_socket(endpoint.family) as sock:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            await asyncio.get_running_loop().sock_connect(sock, endpoint.sockaddr())
        return True
    return False
