"""This machine's addresses, and which addresses of a peer are worth dialling from them."""

import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from ringlet._network import platform
from ringlet._network.addresses import parse_ip
from ringlet._text import printable

_LOOPBACK_NAMES = {"lo", "lo0", "loopback", "localhost", "127.0.0.1", "::1"}


@dataclass(frozen=True)
class LocalAddress:
    interface: str
    ip: str  # without a scope
    prefix: int

    @property
    def version(self) -> int:
        return 6 if ":" in self.ip else 4

    @property
    def loopback(self) -> bool:
        return self.ip.startswith("127.") or self.ip == "::1"

    @property
    def link_local(self) -> bool:
        return self.ip.startswith(("169.254.", "fe80:"))

    @property
    def host(self) -> str:
        """The address as it is bound or dialled on this machine."""
        return f"{self.ip}%{self.interface}" if self.version == 6 and self.link_local else self.ip


def check_selection(selection: Sequence[str]) -> None:
    """Raise `ValueError` for a name or address that this machine lacks. An interface may still be down."""
    if not selection:
        return
    addresses = _all_addresses()
    names = [name for _, name in socket.if_nameindex()]
    for choice in selection:
        if choice.strip() in names or _means_loopback(choice) or any(_picks(choice, a) for a in addresses):
            continue
        valid = ", ".join(
            f"{name} ({', '.join(a.ip for a in addresses if a.interface == name) or 'no address'})"
            for name in names
        )
        raise ValueError(
            f"this machine has no interface or address '{printable(choice, 80)}'. "
            f"It has: {printable(valid, 4000)}."
        )


def local_addresses(selection: Sequence[str]) -> list[LocalAddress]:
    """The usable addresses that `selection` picks, or all if it is empty, in a stable order."""
    up, unready = platform.interfaces_up(), platform.unready_addresses()

    def wanted(address: LocalAddress) -> bool:
        if not up.get(name := address.interface) or (name, address.ip) in unready:
            return False
        if selection:
            return any(_picks(choice, address) for choice in selection)
        return not platform.is_reserved(name)

    return [address for address in _all_addresses() if wanted(address)]


def advertised(local: Sequence[LocalAddress]) -> list[LocalAddress]:
    """The addresses to tell peers. The list may be cut, so each interface's first of a family leads."""
    counts: Counter[tuple[str, int]] = Counter()
    places = {}
    for address in local:
        counts[address.interface, address.version] += 1
        places[address] = counts[address.interface, address.version]
    return sorted((address for address in local if not address.loopback), key=places.__getitem__)


def _all_addresses() -> list[LocalAddress]:
    found = set()
    for label, entries in psutil.net_if_addrs().items():
        interface = label.partition(":")[0]  # Linux labels further addresses "eth0:1"
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            ip, mask = parse_ip(entry.address.partition("%")[0]), parse_ip(entry.netmask or "")
            # macOS gives its loopback interface fe80::1, which leads nowhere else.
            if ip and not (ip.is_link_local and interface in _LOOPBACK_NAMES):
                prefix = int(mask).bit_count() if mask else ip.max_prefixlen
                found.add(LocalAddress(interface, str(ip), prefix))
    return sorted(found, key=lambda a: (a.loopback, a.version, a.link_local, a.interface, a.ip))


def _means_loopback(choice: str) -> bool:
    return choice.strip().lower() in _LOOPBACK_NAMES


def _picks(choice: str, address: LocalAddress) -> bool:
    if _means_loopback(choice):
        return address.loopback
    text, _, scope = choice.strip().strip("[]").partition("%")
    if ip := parse_ip(text):
        return str(ip) == address.ip and scope in ("", address.interface)
    return choice.strip() == address.interface


def dialable(ip: str, local: Sequence[LocalAddress]) -> list[str]:
    """The hosts to try for a peer's address. None if it is no address, or `local` cannot reach it.

    An IPv6 link-local address may lie behind any interface, unless it has a scope, which must be ours.
    """
    text, _, scope = ip.partition("%")
    address = parse_ip(text)
    if address is None or address.is_unspecified or address.is_multicast:
        return []
    sources = [a for a in local if a.version == address.version and a.loopback == address.is_loopback]
    if address.version == 4 or not address.is_link_local:
        return [str(address)] if sources else []
    names = dict.fromkeys(a.interface for a in sources if a.link_local)
    if scope.isdecimal():
        scope = {str(index): name for index, name in socket.if_nameindex()}.get(scope, scope)
    return [f"{address}%{name}" for name in names if scope in ("", name)]
