"""The checks of `ringlet doctor`, in the order that a stuck user needs them."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from ringlet import _collectives, _kernels
from ringlet._diagnosis import network_causes
from ringlet._diagnosis.findings import Finding, fault, ok
from ringlet._diagnosis.network_check import NetworkCheck
from ringlet._errors import RingletError
from ringlet._network import platform
from ringlet._network.interfaces import local_addresses
from ringlet._network.security import aead, cluster_key
from ringlet._network.security.cluster_key import ClusterKey
from ringlet._network.security.identity import own_identity
from ringlet._network.transport.node_info import PROTOCOL_VERSION
from ringlet._settings import Settings
from ringlet._text import shown
from ringlet._version import RELEASE

TIMEOUT = 30.0


def run_checks(arguments: Mapping[str, Any], tell: Callable[[str], None]) -> list[Finding]:
    """`arguments` are keywords of `join`, and `tell` hears of progress. Some faults end the checks early."""
    try:
        settings = Settings.resolve({"timeout": TIMEOUT}, **arguments)
    except ValueError as error:
        return [fault("settings", "bad_setting", str(error), "Correct it, and run this again.")]
    findings = [_interfaces(settings)]
    try:
        key = ClusterKey.load(settings.open)
        own_identity()
    except RingletError as error:
        remedy = "No job can start on this machine until that is mended."
        return [*findings, fault("key", "damaged_key", str(error), remedy), _kernels_in_use()]
    findings.append(_key(settings))
    if findings[0].level != "fail":
        tell(f"Looking for up to {settings.timeout:g} s. Run `ringlet doctor` on another machine now.")
        check = NetworkCheck(settings, key, tell)
        asyncio.run(check.run())
        findings += network_causes.explain(check)
    return [*findings, _kernels_in_use()]


def _interfaces(settings: Settings) -> Finding:
    local = local_addresses(settings.interface)
    usable = [address for address in local if not address.loopback] or (local if settings.interface else [])
    if usable:
        first = {address.interface: address for address in reversed(usable)}
        return ok("interfaces", ", ".join(f"{name} {a.ip}/{a.prefix}" for name, a in sorted(first.items())))
    loopback = {address.interface for address in local}
    states = [
        f"{name} {'has no address' if up else 'is down'}"
        for name, up in sorted(platform.interfaces_up().items())
        if name not in loopback and (not settings.interface or name in settings.interface)
    ]
    which = "The chosen interface is not" if settings.interface else "No network interface is"
    return fault(
        "interfaces",
        "no_interface",
        f"{which} up with an address{': ' if states else ''}{', '.join(states[:8])}.",
        "Connect to the network, or plug in the cable. To stay on this machine, pass --interface loopback.",
    )


def _key(settings: Settings) -> Finding:
    if settings.open:
        source = "the open key, which anyone may use"
    else:
        source = "from RINGLET_KEY" if cluster_key.key_in_environment() else shown(cluster_key.key_path())
    return ok("key", f"{source}; ringlet {RELEASE}, protocol {PROTOCOL_VERSION}")


def _kernels_in_use() -> Finding:
    cipher = aead.fastest()
    text = f"{_kernels.implementation} kernels, {_collectives.executor_name()} executor, "
    text += f"{cipher.name} at {cipher.bytes_per_second / 1e9:.1f} GB/s"
    if _kernels.native is not None:
        return ok("kernels", text)
    remedy = "Unset RINGLET_KERNELS, or install a C compiler and then reinstall ringlet."
    return fault("kernels", "slow_kernels", f"{text}: the same results, but slower.", remedy, fatal=False)
