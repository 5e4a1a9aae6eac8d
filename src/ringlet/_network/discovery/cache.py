"""Turns mDNS answers into announcements. Anyone can send them, so all that is kept here is bounded."""

import functools
import ipaddress
from dataclasses import dataclass, field
from typing import TypeVar

from zeroconf import DNSAddress, DNSIncoming, DNSPointer, DNSService, DNSText, ServiceInfo

MAX_INSTANCES = 512
MAX_ADDRESSES = 16
MAX_TEXT = 900  # with the addresses, this leaves an announcement in one packet

T = TypeVar("T")


@dataclass(frozen=True)
class Announcement:
    """A claim, by anyone, that `instance` listens at `port`. `ips` have no scope."""

    instance: str
    port: int
    ips: tuple[str, ...]
    properties: dict[str, str]


@dataclass
class _Service:
    server: str = ""
    port: int = 0
    properties: dict[str, str] | None = None
    on_this_machine: bool = False


@dataclass
class ServiceCache:
    """What has been heard of one service type. A repeater may spread an answer over several packets."""

    service: str
    _services: dict[str, _Service] = field(default_factory=dict)
    _addresses: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._services)

    def read(self, packet: bytes, *, over_loopback: bool) -> tuple[list[Announcement], list[str]]:
        """The instances in `packet` whose address, port and properties are now known, and its goodbyes."""
        addresses: dict[str, dict[str, None]] = {}
        touched: dict[str, None] = {}
        gone: dict[str, None] = {}
        for record in DNSIncoming(packet).answers():
            if isinstance(record, DNSAddress):
                if record.ttl and (ip := _remote_ip(record.address)):
                    addresses.setdefault(record.key, {})[ip] = None
            elif instance := self._instance(record.alias if isinstance(record, DNSPointer) else record.name):
                if not record.ttl:
                    gone[instance] = None
                elif isinstance(record, DNSService | DNSText):
                    touched[instance] = None
                    self._note(instance, record, over_loopback)
        for server, ips in addresses.items():
            _keep(self._addresses, server, tuple(sorted(ips)[:MAX_ADDRESSES]))
        if not touched:
            touched = {name: None for name, entry in self._services.items() if entry.server in addresses}
        goodbyes = [name for name in gone if self._services.pop(name, None)]
        return [announcement for name in touched if (announcement := self._announcement(name))], goodbyes

    def _instance(self, name: str) -> str:
        label, _, service = name.partition(".")
        return label if service.lower() == self.service and label.isprintable() else ""

    def _note(self, instance: str, record: DNSService | DNSText, over_loopback: bool) -> None:
        entry = self._services.get(instance) or _Service()
        _keep(self._services, instance, entry)
        entry.on_this_machine |= over_loopback
        if isinstance(record, DNSService):
            entry.server, entry.port = record.server_key, record.port
        elif len(record.text) > MAX_TEXT:
            entry.properties = None
        else:
            given = ServiceInfo(self.service, self.service, properties=record.text).decoded_properties
            entry.properties = {key: value or "" for key, value in given.items() if key}

    def _announcement(self, instance: str) -> Announcement | None:
        entry = self._services.get(instance)
        if entry is None or not entry.port or entry.properties is None:
            return None
        # A record can claim any address, so dial loopback only if the packet itself came over loopback.
        ips = ("127.0.0.1",) * entry.on_this_machine + self._addresses.get(entry.server, ())
        return Announcement(instance, entry.port, ips, dict(entry.properties)) if ips else None


@functools.lru_cache(maxsize=1024)
def _remote_ip(packed: bytes) -> str:
    if len(packed) not in (4, 16):
        return ""
    ip = ipaddress.ip_address(packed)
    unusable = ip.is_loopback or ip.is_multicast or ip.is_unspecified or getattr(ip, "ipv4_mapped", None)
    return "" if unusable else str(ip)


def _keep(table: dict[str, T], key: str, value: T) -> None:
    """Store `value`, and forget the entry that was heard of longest ago if the table is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > MAX_INSTANCES:
        del table[next(iter(table))]
