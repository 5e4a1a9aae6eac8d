"""The macOS branches run here against a faked platform, with option numbers from Apple's headers."""

import asyncio
import errno
import os
import socket
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from lab import listen, report, results, wait_until
from ringlet._network import platform, profile, tasks
from ringlet._network.addresses import Endpoint
from ringlet._network.interfaces import local_addresses
from ringlet._network.profile import NodeProfile
from ringlet._network.transport import listeners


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
    detected = profile.NodeProfile.detect.__wrapped__()
    assert (detected.chip, detected.gpu_memory) == ("Apple M4 Pro", detected.memory)


def test_macos_keeps_airdrop_s_links_to_itself(macos, monkeypatch):
    names = ["lo0", "awdl0", "bridge0"]
    entry = SimpleNamespace(family=socket.AF_INET6, address="fe80::1%x", netmask="ffff:ffff:ffff:ffff::")
    stats = SimpleNamespace(isup=True, mtu=1500, speed=0)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: dict.fromkeys(names, (entry,)))
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(names, stats))
    assert [address.host for address in local_addresses([])] == ["fe80::1%bridge0"]
    assert [address.host for address in local_addresses(["awdl0"])] == ["fe80::1%awdl0"]


def failing(function, errors):
    def call():
        if errors:
            raise errors.pop()
        return function()

    return call


@pytest.mark.parametrize("failures", [1, 100])
def test_an_interface_may_vanish_while_psutil_lists_it(macos, monkeypatch, failures):
    before, errors = local_addresses(["lo"]), [OSError(errno.ENXIO, "Device not configured")] * failures
    monkeypatch.setattr(psutil, "net_if_stats", failing(psutil.net_if_stats, errors))
    assert local_addresses(["lo"]) == before != []


def follow_addresses():
    import ringlet
    from ringlet._group.collectives import dispatcher_of

    tasks.RESTART_AFTER = 0.1
    with ringlet.join(size=1, elastic=True) as group:
        errors = [OSError(errno.ENOBUFS, "No buffer space available")]
        psutil.net_if_stats = failing(psutil.net_if_stats, errors)
        wait_until(lambda: not errors, 30)
        report("failed")
        wait_until(lambda: "10.77.0.1" in dispatcher_of(group).node.transport.info.ips, 30)


def test_addresses_are_still_followed_after_an_error(lab):
    (host,) = lab.hosts(1)
    process = host.start(follow_addresses)
    process.expect("failed")
    host.interface.add_address("10.77.0.1/24")
    process.result()
    process.expect_output("following the network interfaces failed, and is started again")


def test_a_task_that_fails_is_started_again_and_each_error_is_reported_once(monkeypatch, caplog):
    async def work():
        failing(lambda: None, errors)()

    async def main():
        await tasks.Tasks().keep_running(work, "the work")

    errors = [KeyError("a bug"), OSError(errno.EIO, "again"), OSError(errno.EIO, "first")]
    monkeypatch.setattr(tasks, "RESTART_AFTER", 0)
    asyncio.run(main())
    assert not errors
    assert [bool(record.exc_info) for record in caplog.records] == [False, True]


class BsdSocket(socket.socket):
    """Binds as macOS does with SO_REUSEADDR: only the very same address is taken."""

    bound = None
    address = None

    def bind(self, address):
        if address[:2] in self.bound:
            raise OSError(errno.EADDRINUSE, "Address already in use")
        self.address = address[:2]
        self.bound.add(self.address)

    def getsockname(self):
        return self.address

    def listen(self, backlog):
        pass

    def close(self):
        self.bound.discard(self.address)
        super().close()


@pytest.mark.parametrize(
    ("first", "second"),
    [("::", "127.0.0.1"), ("0.0.0.0", "127.0.0.1"), ("127.0.0.1", "::"), ("::", "10.0.0.1")],
)
def test_macos_listens_neither_over_nor_under_another_listener(macos, monkeypatch, first, second):
    monkeypatch.setattr(BsdSocket, "bound", set())
    monkeypatch.setattr(listeners, "new_socket", BsdSocket)
    with listeners.listen(Endpoint(first, 9000), dual_stack=True):
        with pytest.raises(OSError, match="in use"):
            listeners.listen(Endpoint(second, 9000), dual_stack=True)
        assert BsdSocket.bound == {(first, 9000)}
    listeners.listen(Endpoint(second, 9000), dual_stack=True).close()


CURSOR = "/Applications/Cursor.app/Contents"
PYTHON = "/Library/Frameworks/Python.framework/Versions/3.13/Resources/Python.app/Contents/MacOS/Python"


@pytest.mark.parametrize(
    ("parents", "program", "named"),
    [
        (
            [PYTHON, f"{CURSOR}/Frameworks/Cursor Helper.app/Contents/MacOS/x", "/sbin/launchd"],
            "vscode",
            "Cursor",
        ),
        (["/bin/zsh", None, "/Applications/Ghostty.app/Contents/MacOS/ghostty"], "", "Ghostty"),
        ([PYTHON, "/bin/zsh"], "iTerm.app", "iTerm"),
        (["/opt/homebrew/bin/tmux"], "tmux", "the app that runs Python"),
    ],
)
def test_the_local_network_hint_names_the_app_in_use(macos, monkeypatch, parents, program, named):
    def process(path):
        return SimpleNamespace(exe=failing(lambda: path, [] if path else [psutil.AccessDenied()]))

    monkeypatch.setattr(psutil.Process, "parents", lambda self: list(map(process, parents)))
    monkeypatch.setattr(platform, "_responsible_app", platform._responsible_app.__wrapped__)
    monkeypatch.setenv("TERM_PROGRAM", program)
    assert f"allow {named} in System" in platform.unreachable_hint(OSError(errno.EHOSTUNREACH, ""))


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
