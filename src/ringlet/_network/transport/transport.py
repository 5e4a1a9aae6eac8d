"""A node's two listening ports, and the handshake that turns a socket into an authenticated connection."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from ringlet._errors import RingletError
from ringlet._log import log
from ringlet._network import platform
from ringlet._network.addresses import CONTROL_PORT, DATA_PORT, PORT_PAIRS, Endpoint, host_of
from ringlet._network.interfaces import LocalAddress, advertised, local_addresses
from ringlet._network.routes import Route, ambiguous_interfaces, routes_to
from ringlet._network.security.session import Session
from ringlet._network.security.tls import Credentials, WrongKey, handshake
from ringlet._network.sockets import accept, receive_exactly
from ringlet._network.tasks import Tasks
from ringlet._network.transport import listeners
from ringlet._network.transport.dial import MAGIC, DialResult
from ringlet._network.transport.node_info import (
    MAX_IPS,
    Hello,
    NodeInfo,
    WrongVersion,
    read_hello,
    write_hello,
)
from ringlet._wire import ConnectionKind

HANDSHAKE_TIMEOUT = 15.0
# Past this many unfinished handshakes the oldest is dropped, so that silent callers keep nobody out.
MAX_UNFINISHED = 128
# Fills a jumbo frame, so that a path which loses large packets fails a data connection's handshake.
PADDING = 9000


@dataclass(frozen=True)
class Connection:
    """An authenticated connection, with what the other end said about itself."""

    session: Session
    info: NodeInfo
    key: str
    local_host: str
    remote_host: str
    # Known at the end that dialled.
    route: Route | None = None
    # The highest protocol version that both ends speak.
    version: int = 0
    # Of a data link: the connections on other paths that it owns, and the routes that were tried for them.
    further: tuple["Connection", ...] = ()
    tried: tuple[Route, ...] = ()

    def close(self) -> None:
        for connection in (self, *self.further):
            connection.session.sock.close()


class Transport:
    """Owns a node's listening sockets and its `info`. Authenticates each connection, dialled or accepted.

    Call it on the node's event loop only.
    """

    def __init__(self, info: NodeInfo, credentials: Credentials, selection: Sequence[str]) -> None:
        self.info = info
        self._credentials = credentials
        self._selection = selection
        self.local: list[LocalAddress] = []
        # The longest dropout, in seconds, that connections must outlast.
        self.silence = 0.0
        # The handler for each `ConnectionKind`. It owns the connection that it gets, and must close it.
        self.handlers: dict[int, Callable[[Connection], Awaitable[None]]] = {}
        # Hears of each caller with another key or version.
        self.on_refused: Callable[[str, WrongKey | WrongVersion], None] = lambda host, error: None
        self._listeners: list[socket.socket] = []
        self._on_interfaces: dict[tuple[int, str], list[asyncio.Task[None]]] = {}
        self._unfinished: dict[asyncio.Task[None], None] = {}
        self._tasks = Tasks()
        self.refresh()

    def refresh(self) -> bool:
        """Look at the interfaces again, and say whether their addresses have changed."""
        local = local_addresses(self._selection)
        if local == self.local:
            return False
        self._listen_on_interfaces(local)  # First, so that the change is still news if this raises.
        self.local = local
        shown = advertised(local)[:MAX_IPS]
        ips, interfaces = tuple(dict.fromkeys(a.ip for a in shown)), tuple((a.ip, a.interface) for a in shown)
        self.info = msgspec.structs.replace(self.info, ips=ips, interfaces=interfaces)
        return True

    def holds(self, host: str) -> bool:
        """Whether `host` was an address of this machine at the last `refresh`."""
        return host.startswith("127.") or any(address.host == host for address in self.local)

    def routes(self, ips: Sequence[str]) -> list[Route]:
        return routes_to(ips, self.local, restricted=bool(self._selection))

    def listen(self, control_port: int = CONTROL_PORT, data_port: int = DATA_PORT) -> None:
        """Port 0 is any free port, and both ports may be the same. Raises `RingletError` if one is taken.

        The default pair instead gives way to the next free pair of the range, and then to any free ports.
        """
        pairs = [(control_port, data_port)]
        if control_port != data_port and (control_port == CONTROL_PORT or data_port == DATA_PORT):
            shifts = [2 * (control_port == CONTROL_PORT), 2 * (data_port == DATA_PORT)]
            pairs = [(control_port + shifts[0] * i, data_port + shifts[1] * i) for i in range(PORT_PAIRS)]
            pairs.append((0 if shifts[0] else control_port, 0 if shifts[1] else data_port))
        for pair in pairs:
            try:
                for port in pair[: 1 if pair[0] == pair[1] != 0 else 2]:
                    self._listeners.append(self._bind(port))
                break
            except OSError as error:
                self._close_listeners()
                if error.errno != errno.EADDRINUSE or pair is pairs[-1]:
                    raise RingletError(f"cannot listen on TCP port {port}: {error.strerror}") from None
        ports = [listener.getsockname()[1] for listener in self._listeners]
        self.info = msgspec.structs.replace(self.info, control_port=ports[0], data_port=ports[-1])
        for listener in self._listeners:
            self._tasks.start(self._accept(listener))
        self._listen_on_interfaces(self.local)

    async def secure(self, dialled: DialResult, kind: ConnectionKind, key: str = "") -> Connection:
        """Finish a dial. Raises `WrongKey`, `WrongVersion` or another `OSError`, with the socket closed."""
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                connection, _ = await self._handshake(dialled.sock, Hello(self.info, kind, key), server=False)
            if connection.info.tag != dialled.tag:
                raise ConnectionRefusedError("another ringlet process listens there")
            return replace(connection, route=dialled.target.route)
        except BaseException:
            dialled.sock.close()
            raise

    async def close(self) -> None:
        await self._tasks.close()
        self._close_listeners()

    def _close_listeners(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    def _bind(self, port: int) -> socket.socket:
        if self._selection and self.local and all(address.loopback for address in self.local):
            return listeners.listen(Endpoint("127.0.0.1", port))
        # Addresses come and go, and a refusal counts as proof of death. So listen on all, and filter later.
        return listeners.on_all(port)

    def _listen_on_interfaces(self, local: Sequence[LocalAddress]) -> None:
        wanted = set()
        if self._listeners and platform.replies_by_routing_table():
            # With its index, as an interface that is plugged in again has its old name and is a new one.
            names = ambiguous_interfaces(local_addresses(())) & {address.interface for address in local}
            wanted = {interface for interface in socket.if_nameindex() if interface[1] in names}
        for interface in self._on_interfaces.keys() - wanted:
            for task in self._on_interfaces.pop(interface):
                task.cancel()
        for interface in wanted - self._on_interfaces.keys():
            serving = (self._accept_on(interface[1], general) for general in self._listeners)
            self._on_interfaces[interface] = list(map(self._tasks.start, serving))

    async def _accept_on(self, interface: str, general: socket.socket) -> None:
        with contextlib.suppress(OSError), listeners.on_interface(general, interface) as listener:
            await self._accept(listener)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            sock, _ = await accept(listener)
            self._unfinished[self._tasks.start(self._serve(sock))] = None
            if len(self._unfinished) > MAX_UNFINISHED:
                oldest = next(iter(self._unfinished))
                del self._unfinished[oldest]
                oldest.cancel()

    async def _serve(self, sock: socket.socket) -> None:
        host, handler = "", None
        try:
            host = host_of(sock.getpeername())
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                if not self._is_selected(sock) or await receive_exactly(sock, len(MAGIC)) != MAGIC:
                    return
                platform.tune_data(sock)
                await asyncio.get_running_loop().sock_sendall(sock, MAGIC + self.info.tag.encode())
                connection, kind = await self._handshake(sock, Hello(self.info), server=True)
            handler = self.handlers.get(kind)
        except (WrongKey, WrongVersion) as error:
            self.on_refused(host, error)
        except OSError as error:
            log.debug("dropped a connection from %s: %s", host, error)
        finally:
            self._unfinished.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            if handler is None:
                sock.close()
        if handler:
            await handler(connection)

    def _is_selected(self, sock: socket.socket) -> bool:
        own = host_of(sock.getsockname())
        loopback = own.startswith("127.")
        return not self._selection or any(own == a.host or (loopback and a.loopback) for a in self.local)

    async def _handshake(self, sock: socket.socket, own: Hello, *, server: bool) -> tuple[Connection, int]:
        platform.limit_backoff(sock, self.silence)
        hosts = host_of(sock.getsockname()), host_of(sock.getpeername())
        for_data = (
            sock.getsockname()[1] == self.info.data_port if server else own.kind != ConnectionKind.CONTROL
        )
        hello = write_hello(msgspec.structs.replace(own, padding=bytes(PADDING * for_data)))
        session, peer_id, data = await handshake(sock, self._credentials, server=server, hello=hello)
        theirs, version = read_hello(data, peer_id, self.info)
        if theirs.info.tag == self.info.tag:
            raise ConnectionRefusedError("this very process listens there")
        return Connection(session, theirs.info, theirs.key, *hosts, version=version), theirs.kind
