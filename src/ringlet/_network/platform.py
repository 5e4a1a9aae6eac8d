"""Everything that differs between Linux and macOS.

Option numbers are spelled out, from Linux's tcp(7), ip(7) and ipv6(7) and Apple's <netinet/tcp.h>,
<netinet/in.h>, <netinet6/in6.h> and <sys/socket.h>, because Python exports only some of them, and only on
their own platform.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import hashlib
import importlib
import ipaddress
import math
import os
import re
import resource
import secrets
import socket
import sys
import tempfile
import termios
from pathlib import Path

import psutil

from ringlet._text import printable

SYSTEM: str = sys.platform

_LINUX_KEEPALIVE = (4, 5, 6)  # TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT
_LINUX_TCP_USER_TIMEOUT = 18  # milliseconds
_LINUX_TCP_RTO_MAX_MS = 44
_LINUX_TCP_INFO = 11
_LINUX_LAST_ACK_OFFSET = 56  # of tcpi_last_ack_recv, in milliseconds
_LINUX_SO_BINDTODEVICE = 25
_LINUX_IP_MULTICAST_ALL = 49
_LINUX_IPV6_MULTICAST_ALL = 29
_LINUX_ADDRESS_NOT_READY = 0x40 | 0x08  # IFA_F_TENTATIVE, IFA_F_DADFAILED
_LINUX_MFD_CLOEXEC = 1
_MACOS_KEEPALIVE = (0x10, 0x101, 0x102)  # TCP_KEEPALIVE, TCP_KEEPINTVL, TCP_KEEPCNT
_MACOS_TCP_RXT_CONNDROPTIME = 0x80  # seconds
_MACOS_IP_BOUND_IF = 25
_MACOS_IPV6_BOUND_IF = 125
_MACOS_SO_NOSIGPIPE = 0x1022
_MACOS_SO_NWRITE = 0x1024
_SMALL_SEGMENT = 1024
_LONGEST_TIMEOUT = 32767  # seconds; Linux refuses longer keepalive times


def is_macos() -> bool:
    return SYSTEM == "darwin"


def tune_control(sock: socket.socket, dead_after: float) -> None:
    """Have the kernel end the connection about `dead_after` seconds after the peer's stops acknowledging."""
    dead_after = min(dead_after, _LONGEST_TIMEOUT)
    seconds = max(1, math.ceil(dead_after))
    idle, interval = max(1, seconds // 3), max(1, seconds // 10)
    _tune(sock, idle, interval, probes=max(1, math.ceil((seconds - idle) / interval)))
    # Keepalive covers only an idle connection. These cover one with unacknowledged data.
    if is_macos():
        _set(sock, socket.IPPROTO_TCP, _MACOS_TCP_RXT_CONNDROPTIME, seconds)
    else:
        _set(sock, socket.IPPROTO_TCP, _LINUX_TCP_USER_TIMEOUT, max(1, round(dead_after * 1000)))


def tune_data(sock: socket.socket) -> None:
    """A data link may wait long on a slow member, so its keepalive is there only to keep NAT entries alive.

    Buffer sizes are left alone: setting one turns the kernel's autotuning off.
    """
    _tune(sock, idle=30, interval=30, probes=120)


def limit_backoff(sock: socket.socket, silence: float) -> None:
    """Have TCP resend soon after a dropout. Left alone it doubles its waits, and so the dropout's cost.

    Linux offers this from 6.15, and macOS does not. Linux gives up after 15 waits, so they must add up to
    more than `silence`.
    """
    if not is_macos():
        _set(sock, socket.IPPROTO_TCP, _LINUX_TCP_RTO_MAX_MS, round(1000 * min(max(silence / 11, 1), 120)))


def _tune(sock: socket.socket, idle: int, interval: int, probes: int) -> None:
    _set(sock, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _set(sock, socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = _MACOS_KEEPALIVE if is_macos() else _LINUX_KEEPALIVE
    for option, value in zip(options, (idle, interval, probes), strict=True):
        _set(sock, socket.IPPROTO_TCP, option, value)
    if is_macos():
        _set(sock, socket.SOL_SOCKET, _MACOS_SO_NOSIGPIPE, 1)


def _set(sock: socket.socket, level: int, option: int, value: int) -> None:
    # macOS refuses options once the peer has reset the connection, and sandboxes lack some.
    with contextlib.suppress(OSError):
        sock.setsockopt(level, option, value)


def silent_for(sock: socket.socket) -> float | None:
    """Seconds since the peer's kernel last acknowledged anything, where the system says."""
    if is_macos():
        return None
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, _LINUX_TCP_INFO, _LINUX_LAST_ACK_OFFSET + 4)
    except OSError:
        return None
    return int.from_bytes(info[_LINUX_LAST_ACK_OFFSET:], sys.byteorder) / 1000


def unacknowledged(sock: socket.socket) -> int:
    """The bytes written to `sock` that have not reached the peer's kernel. Zero once it is closed."""
    try:
        if is_macos():
            return sock.getsockopt(socket.SOL_SOCKET, _MACOS_SO_NWRITE)
        return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except (OSError, ValueError):
        return 0


def bind_to_interface(sock: socket.socket, interface: str) -> None:
    """Send through `interface` whatever the routing table prefers. Before Linux 5.7 only root may."""
    if is_macos():
        v6 = sock.family == socket.AF_INET6
        level, option = (socket.IPPROTO_IPV6, _MACOS_IPV6_BOUND_IF) if v6 else (0, _MACOS_IP_BOUND_IF)
        _set(sock, level, option, socket.if_nametoindex(interface))
    else:
        with contextlib.suppress(PermissionError):
            sock.setsockopt(socket.SOL_SOCKET, _LINUX_SO_BINDTODEVICE, interface.encode())


def use_small_packets(sock: socket.socket) -> None:
    """Before connecting: have both ends send packets that fit through any tunnel. macOS may refuse."""
    _set(sock, socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SMALL_SEGMENT)


def replies_by_routing_table() -> bool:
    """Whether a reply may leave by another interface than the one that holds its source address."""
    return not is_macos()


def lets_listeners_overlap() -> bool:
    """Whether SO_REUSEADDR lets a socket bind one address beside a listener on all, and take its callers."""
    return is_macos()


def send_flags() -> int:
    """Flags that keep `send` from raising SIGPIPE. Only matters if the host program stops ignoring it."""
    return 0 if is_macos() else socket.MSG_NOSIGNAL


def hear_only_joined_groups(sock: socket.socket) -> None:
    """By default Linux also delivers multicast that other sockets asked for, on any interface."""
    if is_macos():
        return
    _set(sock, socket.IPPROTO_IP, _LINUX_IP_MULTICAST_ALL, 0)
    if sock.family == socket.AF_INET6:
        _set(sock, socket.IPPROTO_IPV6, _LINUX_IPV6_MULTICAST_ALL, 0)


def machine_id() -> str:
    """Equal for processes that share a loopback interface: it names this boot and network namespace."""
    try:
        if is_macos():
            facts = sysctl_text("kern.bootsessionuuid")
        else:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            facts = f"{boot} {os.stat('/proc/thread-self/ns/net').st_ino}"
    except OSError:
        entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
        hardware = sorted(entry.address for entry in entries if entry.family == psutil.AF_LINK)
        facts = f"{socket.gethostname()} {hardware}"
    return hashlib.sha256(facts.encode(errors="replace")).hexdigest()[:12]


def nameless_memory() -> int:
    """The descriptor of an empty file in memory, which no other process can open."""
    if not is_macos():
        # Not `os.memfd_create`: portable builds of Python, such as many of uv's and conda's, lack it.
        create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
        if create is None or (created := int(create(b"ringlet", _LINUX_MFD_CLOEXEC))) < 0:
            code = ctypes.get_errno() if create else errno.ENOSYS
            raise OSError(code, f"memfd_create: {os.strerror(code)}")
        return created
    # `multiprocessing.shared_memory`, which is built on this, would start a process to watch the name.
    posix, name = importlib.import_module("_posixshmem"), f"/ringlet-{secrets.token_hex(10)}"
    descriptor: int = posix.shm_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    posix.shm_unlink(name)
    return descriptor


def unix_address(name: str) -> str:
    """Where to bind a Unix socket. Linux has names that are no files, and start with a zero byte."""
    return os.path.join(tempfile.gettempdir(), name) if is_macos() else f"\0{name}"


def sysctl_text(name: str) -> str:
    """A string from macOS's sysctlbyname(3)."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value) - 1)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)):
        raise OSError(ctypes.get_errno(), f"cannot read {name}")
    return value.value.decode(errors="replace")


def chip_name() -> str:
    with contextlib.suppress(OSError):
        if is_macos():
            return sysctl_text("machdep.cpu.brand_string")
        with open("/proc/cpuinfo", errors="replace") as lines:
            for line in lines:
                label, _, value = line.partition(":")
                if label.strip() in ("model name", "Model", "Hardware"):
                    return " ".join(value.split())
    return os.uname().machine


def has_unified_memory() -> bool:
    """Whether the GPU works in the main memory, as on Apple silicon."""
    return is_macos() and chip_name().startswith("Apple")


def unreachable_hint(error: OSError) -> str:
    if is_macos() and error.errno == errno.EHOSTUNREACH:
        app = _responsible_app()
        return (
            f"macOS may be denying Local Network access: allow {app or 'the app that runs Python'} in "
            f"System Settings > Privacy & Security > Local Network, then restart {app or 'that app'}."
        )
    return ""


@functools.cache
def _responsible_app() -> str:
    """The editor or terminal that started this process, which is the one that macOS asks about."""
    paths = []
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            with contextlib.suppress(psutil.Error):  # `login` belongs to root
                paths.append(parent.exe())
    # The outermost bundle of the oldest ancestor: editors have helper apps inside, and Python is one too.
    bundles = [match[1] for path in paths if (match := re.search(r"([^/]+)\.app/", path))]
    if bundles and bundles[-1] != "Python":
        return printable(bundles[-1], 80)
    # A terminal's server process may have left its parent. Every fork of VS Code calls itself "vscode".
    program = os.environ.get("TERM_PROGRAM", "")
    names = {"Apple_Terminal": "Terminal", "vscode": "your editor", "tmux": "", "screen": ""}
    return printable(names.get(program, program.removesuffix(".app")), 80)


def descriptor_advice(trouble: str) -> str:
    """The remedy, if `trouble` quotes the error for running out of descriptors. It may be a peer's text."""
    if os.strerror(errno.EMFILE).lower() not in trouble.lower():
        return ""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        "A process has run out of file descriptors: close the files that it keeps open, or raise its limit "
        f"with `ulimit -n` (this one may have {limit})."
    )


def is_reserved(interface: str) -> bool:
    """Whether the system keeps it for itself, so that it is used only when asked for by name."""
    # AirDrop's radio links, and the private links to a Mac's own coprocessors.
    return is_macos() and interface.startswith(("awdl", "llw", "anpi"))


def interfaces_up() -> dict[str, bool]:
    """psutil lists the interfaces and then asks about each. One may vanish in between, as a Mac sleeps."""
    for _ in range(3):
        try:
            return {name: stats.isup for name, stats in psutil.net_if_stats().items()}
        except OSError as error:
            if error.errno not in (errno.ENXIO, errno.ENODEV):
                raise
    # An address that is in fact down costs only a dial that fails.
    return dict.fromkeys((label.partition(":")[0] for label in psutil.net_if_addrs()), True)


def unready_addresses() -> set[tuple[str, str]]:
    """The (interface, IPv6 address) pairs that are listed, but not yet or never cleared for use."""
    if is_macos():
        return set()
    try:
        rows = [line.split() for line in Path("/proc/thread-self/net/if_inet6").read_text().splitlines()]
    except (OSError, UnicodeError):
        return set()
    return {
        (row[5], str(ipaddress.IPv6Address(int(row[0], 16))))
        for row in rows
        if int(row[4], 16) & _LINUX_ADDRESS_NOT_READY
    }
