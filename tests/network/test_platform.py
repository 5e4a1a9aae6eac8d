"""The macOS branches run here against a faked platform, with option numbers from Apple's headers."""

import errno
import os
import socket
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from lab import listen, report, results
from ringlet._network import platform, profile
from ringlet._network.interfaces import local_addresses
from ringlet._network.profile import NodeProfile


@pytest.fixture
def macos(monkeypatch):
    sysctls = {"kern.bootsessionuuid": "A", "machdep.cpu.brand_string": "Apple M4 Pro"}
    monkeypatch.setattr(platform, "SYSTEM", "darwin")
    monkeypatch.setattr(platform, "sysctl_text", sysctls.__getitem__)
    return sysctls


def options_set_by(tune, *arguments):
    options = {}
    tune(SimpleNamespace(setsockopt=lambda *call: options.update({call[:2]: call[2]})), *arguments)
    return options


def test_macos_socket_options(macos):
    tcp, no_sigpipe = socket.IPPROTO_TCP, (socket.SOL_SOCKET, 0x1022)
    control, data = options_set_by(platform.tune_control, 10), options_set_by(platform.tune_data)
    assert control[tcp, 0x10] + control[tcp, 0x101] * control[tcp, 0x102] == control[tcp, 0x80] == 10
    assert control[no_sigpipe] == data[no_sigpipe] == data[tcp, socket.TCP_NODELAY] == 1
    assert control.keys() - data.keys() == {(tcp, 0x80)}
    assert not {(tcp, 18), (socket.SOL_SOCKET, socket.SO_RCVBUF)} & control.keys()


def test_macos_binds_to_an_interface_by_its_index(macos):
    def options(family):
        calls = []
        sock = SimpleNamespace(family=family, setsockopt=lambda *call: calls.append(call))
        platform.bind_to_interface(sock, name)
        return calls

    index, name = socket.if_nameindex()[0]
    assert options(socket.AF_INET) == [(socket.IPPROTO_IP, 25, index)]
    assert options(socket.AF_INET6) == [(socket.IPPROTO_IPV6, 125, index)]
    assert not platform.replies_by_routing_table()


def test_macos_is_not_asked_for_linux_s_tcp_info(macos):
    assert platform.silent_for(SimpleNamespace()) is None


def test_macos_facts(macos):
    first = platform.machine_id()
    macos["kern.bootsessionuuid"] = "B"
    assert platform.machine_id() != first
    assert "Local Network" in platform.unreachable_hint(OSError(errno.EHOSTUNREACH, ""))
    assert platform.unreachable_hint(OSError(errno.ECONNREFUSED, "")) == ""
    detected = profile._detect.__wrapped__()
    assert (detected.chip, detected.gpu_memory) == ("Apple M4 Pro", detected.memory)


def test_macos_keeps_airdrop_s_links_to_itself(macos, monkeypatch):
    names = ["lo0", "awdl0", "bridge0"]
    entry = SimpleNamespace(family=socket.AF_INET6, address="fe80::1%x", netmask="ffff:ffff:ffff:ffff::")
    stats = SimpleNamespace(isup=True, mtu=1500, speed=0)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: dict.fromkeys(names, (entry,)))
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(names, stats))
    assert [address.host for address in local_addresses([])] == ["fe80::1%bridge0"]
    assert [address.host for address in local_addresses(["awdl0"])] == ["fe80::1%awdl0"]


def test_the_profile_describes_this_machine():
    detected = NodeProfile.detect()
    assert detected.memory == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 1 <= detected.cores <= os.cpu_count() and detected.chip
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(detected), type=NodeProfile) == detected


def machine_id():
    return platform.machine_id()


def hold_connection(peer):
    if peer:
        sock = socket.create_connection((peer, 9000))
    else:
        listener = socket.create_server(("", 9000))
        report("listening")
        sock = listener.accept()[0]
    platform.tune_control(sock, 2)
    report("connected", platform.machine_id())
    sock.sendall(listen().encode())
    with pytest.raises(OSError) as caught:
        sock.recv(1)
    assert caught.value.errno in (errno.ETIMEDOUT, errno.EHOSTUNREACH)
    assert 1.5 < platform.silent_for(sock) < 60


def test_the_kernel_ends_a_cut_connection_whether_idle_or_not(lab):
    a, b = lab.hosts(2)
    idle = a.start(hold_connection, None)
    idle.expect("listening")
    busy = b.start(hold_connection, a.address)
    ids = [process.expect("connected") for process in (idle, busy)]
    b.cut()
    idle.tell("")
    busy.tell("ping")
    assert a.start(machine_id).result() == ids[0] != ids[1]
    results([idle, busy], timeout=20)  # the defaults would take 15 minutes and 2 hours
