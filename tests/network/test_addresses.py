import asyncio
import random
import socket
import threading

import pytest

from ringlet._network.addresses import Endpoint, parse_peers, resolve
from ringlet._network.interfaces import LocalAddress, check_selection, dialable, local_addresses


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("", []),
        ("[]", []),
        (" Studio.local , gpu_box:7,", [("studio.local", None), ("gpu_box", 7)]),
        ("a b\nc;a", [("a", None), ("b", None), ("c", None)]),
        (["10.0.0.7:52415", "a,b"], [("10.0.0.7", 52415), ("a", None), ("b", None)]),
        ("FD00:0::7,[fd00::8],[fd00::9]:80", [("fd00::7", None), ("fd00::8", None), ("fd00::9", 80)]),
        ("fe80::1%en0 [fe80::1%en0]:9", [("fe80::1%en0", None), ("fe80::1%en0", 9)]),
        ("""["a:1", '[::1]:2']""", [("a", 1), ("::1", 2)]),
        ("b\u00fcro.example.", [("b\u00fcro.example.", None)]),
    ],
)
def test_peers_as_people_type_them(typed, meant):
    assert list(parse_peers(typed)) == meant


@pytest.mark.parametrize(
    "entry",
    [
        *[
            "a:",
            "a:0",
            "a:65536",
            "a:http",
            ":80",
            "a:1:2",
            "[::1",
            "a..b",
            "-a",
            "x" * 64,
            "tcp://a:1",
            "me@a",
        ],
        *["10.0.7", "10.0.0.256", "10.0.0.0/24", "0.0.0.0", "224.0.0.251"],
    ],
)
def test_a_bad_peer_is_named(entry):
    with pytest.raises(ValueError, match=r"10\.0\.0\.7:52415") as caught:
        parse_peers(f"good,{entry}")
    assert f"'{entry}'" in str(caught.value)


@pytest.mark.parametrize("value", [5, None, b"a", [("a", 1)]])
def test_peers_of_another_type_are_refused(value):
    with pytest.raises(TypeError, match="peers"):
        parse_peers(value)


def test_any_text_parses_to_what_prints_back_or_is_refused_printably():
    rng, pieces = random.Random(3), [*"[]:.%,' a1f-\x1b\u00e9\udc80", "::", "fe80::1", "10.0.0.1"]
    for _ in range(5000):
        try:
            entries = parse_peers("".join(rng.choices(pieces, k=rng.randrange(7))))
        except ValueError as error:
            assert str(error).isprintable() and str(error).startswith("the peer")
        else:
            assert parse_peers(map(str, entries)) == entries


def test_ports_and_endpoints():
    bare, exact = parse_peers("a,b:9")
    assert (bare.ports[:2], bare.ports[-1], exact.ports) == ((52415, 52417), 52445, (9,))
    index, name = socket.if_nameindex()[0]
    assert Endpoint(f"fe80::1%{name}", 9).sockaddr() == ("fe80::1", 9, 0, index)
    assert [str(Endpoint(host, 9)) for host in ("::1", "a")] == ["[::1]:9", "a:9"]


def resolve_with_a_hung_resolver():
    socket.getaddrinfo = lambda *_, **__: threading.Event().wait()
    assert asyncio.run(resolve("fe80::1%en0")) == ["fe80::1%en0"]
    asyncio.run(asyncio.wait_for(resolve("studio"), 0.05))


def test_a_hung_resolver_blocks_neither_closing_nor_exit(local):
    assert local.start(resolve_with_a_hung_resolver).error(20).kind == "TimeoutError"


def test_what_is_worth_dialling():
    loopback = [LocalAddress("lo", "127.0.0.1", 8), LocalAddress("lo", "::1", 128)]
    old = [*loopback, LocalAddress("eth0", "10.0.0.2", 24)]
    cabled = [*loopback, LocalAddress("en1", "fe80::2", 64), LocalAddress("en2", "fe80::3", 64)]
    claims = ["127.0.0.1", "10.9.0.1", "fd00::1", "fe80::1", "fe80::9%en2", "0.0.0.0", "ff02::1", "studio"]

    def hosts(local):
        return [host for claim in claims for host in dialable(claim, local)]

    assert hosts(loopback) == ["127.0.0.1"]
    assert hosts(old) == ["127.0.0.1", "10.9.0.1"]
    assert hosts(cabled) == ["127.0.0.1", "fd00::1", "fe80::1%en1", "fe80::1%en2", "fe80::9%en2"]


def inspect_interfaces():
    def picked(*selection):
        check_selection(selection)
        return {f"{a.host}/{a.prefix}" for a in local_addresses(selection)}

    for name in "lo", "lo0", "Loopback", "localhost", "127.0.0.1":
        assert picked(name) == {"127.0.0.1/8", "::1/128"}
    assert picked("eth0") == {"10.1.0.1/24", "fe80::1%eth0/64"}
    assert picked() == picked("lo", "eth0") | {"10.255.0.1/32"}
    assert picked("10.1.0.1", "[FE80::1%eth0]") == picked("eth0")
    assert picked("spare") == set()
    with pytest.raises(ValueError, match=r"'wlan0'.*eth0 \(10.1.0.1, fe80::1\)"):
        picked("wlan0")
    assert asyncio.run(resolve("studio")) == ["10.1.0.9"]
    with pytest.raises(OSError):
        asyncio.run(resolve("nowhere.invalid"))


def test_interfaces_are_picked_by_name_or_address(lab):
    (host,) = lab.hosts(1)
    host.resolve("studio", "10.1.0.9")
    host.ip("link add spare type bridge", "address add 10.2.0.1/24 dev spare")
    host.ip("address add 10.255.0.1/32 dev lo")  # as WSL has
    host.start(inspect_interfaces).result()
