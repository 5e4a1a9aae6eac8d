import asyncio
import contextlib
import json
import random
import re
import socket

import pytest

from lab import wait_until
from ringlet import RingletError
from ringlet._network.addresses import PeerEntry
from ringlet._network.pairing import handshake
from ringlet._network.pairing.client import PairingClient
from ringlet._network.pairing.handshake import Attempt, WrongCode, parse_code
from ringlet._network.pairing.server import PairingServer
from ringlet._network.security.cluster_key import ClusterKey

KEY = ClusterKey.generate()
HELLO = b"ringpair\x01"


def offer_on(host, *options):
    process = host.start(["ringlet", "pair", *options])
    return process, wait_until(lambda: re.search(r"ringlet pair (\d{4}-\d{4})", process.stdout))[1]


def stored(host, name="cluster_key"):
    return ClusterKey.from_token((host.home / name).read_text())


def test_a_typed_code_brings_the_key_past_a_neighbour_s_offer(lab):
    giver, neighbour, taker = lab.hosts(3, key=None)
    printed = taker.start(["ringlet", "key"])
    (offer, code), (other, _) = offer_on(giver), offer_on(neighbour)
    assert printed.result() == f"{stored(taker).token()}\n"
    old = stored(taker)

    declined = taker.start(["ringlet", "pair", code])
    declined.type("n\n")
    assert declined.wait() == 1 and "--yes" in declined.stderr
    assert stored(taker) == old

    agreed = taker.start(["ringlet", "pair", *code.split("-")])
    agreed.type("y\n")
    assert "cluster_key.backup-1" in agreed.result()
    assert stored(taker) == stored(giver) != old == stored(taker, "cluster_key.backup-1")
    assert "sent the cluster key" in offer.result()
    assert not (giver.home / "cluster_key.unshared").exists()
    other.interrupt()
    assert other.wait() == 130


def test_without_multicast_an_address_is_enough(lab):
    giver, taker = lab.hosts(2, key=None)
    for host in giver, taker:
        host.firewall("ct state established accept", "tcp dport 52415-52446 accept", policy="drop")
    offer, code = offer_on(giver)
    lost = taker.start(["ringlet", "pair", code, "--timeout", "0.5"])
    assert lost.wait() == 1 and "no multicast" in lost.stderr and "--peers" in lost.stderr

    wrong = taker.start(["ringlet", "pair", f"{(int(code[0]) + 1) % 10}{code[1:]}", "--peers", giver.address])
    assert wrong.wait() == 1 and f"not the code shown by {giver.address}" in wrong.stderr
    offer.expect_output("attempt 1 of 3")
    assert not taker.home.exists()

    right = taker.start(["ringlet", "pair", code, "--json"], env={"RINGLET_PEERS": giver.address})
    assert json.loads(right.result())["backup"] is None
    assert stored(taker) == stored(giver)


@pytest.mark.parametrize("typed", ["01234567", " 0123 4567\n", "0123-4567", "'01 23\u201345.67'"])
def test_codes_as_people_type_them(typed):
    assert parse_code(typed) == "01234567"


@pytest.mark.parametrize("typed", ["", "0123456", "012345678", "O1234567"])
def test_a_slip_is_caught_before_it_costs_an_attempt(typed):
    with pytest.raises(ValueError, match="8 digits"):
        parse_code(typed)


@contextlib.asynccontextmanager
async def offering(timeout=20):
    offer, port = PairingServer(KEY, tell=lambda _: None), asyncio.Future()
    running = asyncio.create_task(offer.run(["lo"], timeout, port.set_result))
    try:
        yield offer.code, await port, running
    finally:
        running.cancel()
        await asyncio.wait([running])


async def guess_and_linger(port, guess):
    """Returns the connection, and whether the offer replied to the guess."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(HELLO + guess)
    await reader.readexactly(len(HELLO) + handshake.OFFER_ID_SIZE)
    return writer, bool(await reader.read(1))


def test_attempts_are_counted_as_they_start():
    async def run():
        async with offering() as (_, port, running):
            guess = Attempt(None, "wrong", bytes(16), offering=False).message
            guesses = await asyncio.gather(*(guess_and_linger(port, guess) for _ in range(6)))
            assert sum(replied for _, replied in guesses) == 3
            for writer, _ in guesses:
                writer.close()
            with pytest.raises(RingletError, match="3 attempts failed"):
                await running

    asyncio.run(run())


def test_nodes_and_silent_connections_cost_no_attempt():
    async def run():
        async with offering() as (code, port, running):
            writers = []
            for noise in [b"ringlet\0" + bytes(99), b"ringpair\x02" + bytes(99), HELLO] * 4 + [b""] * 100:
                writers.append((await asyncio.open_connection("127.0.0.1", port))[1])
                writers[-1].write(noise)
            assert (await PairingClient(code, [PeerEntry("127.0.0.1", port)], ["lo"]).run(20))[0] == KEY
            assert "127.0.0.1" in await running
            for writer in writers:
                writer.close()

    asyncio.run(run())


def test_a_code_expires():
    async def run():
        async with offering(timeout=0.01) as (_, _, running):
            await running

    with pytest.raises(RingletError, match="no longer good"):
        asyncio.run(run())


async def converse(side, script):
    """Run one side against a peer that says `script` and no more. Returns its outcome and what it sent."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        theirs.sendall(script)
        theirs.shutdown(socket.SHUT_WR)
        (outcome,) = await asyncio.gather(side(ours, "peer"), return_exceptions=True)
        ours.shutdown(socket.SHUT_WR)
        return outcome, theirs.recv(4096)


def test_the_code_is_tried_on_three_offers_at_most():
    fetch, message = PairingClient("12345678", [], ["lo"]), Attempt(None, "x", b"", offering=True).message
    scripts = [HELLO + bytes([offer]) * 16 + message + bytes(40) for offer in (0, 0, 1, 2, 3)]
    outcomes = [type(asyncio.run(converse(fetch.exchange, script))[0]) for script in scripts]
    assert outcomes == [WrongCode, type(None), WrongCode, WrongCode, type(None)]


def test_another_version_is_named():
    fetch = PairingClient("12345678", [], ["lo"])
    asyncio.run(converse(fetch.exchange, b"ringpair\x02"))
    assert list(fetch._notes) == ["peer pairs by version 2, this machine by 1: upgrade this machine."]


def test_noise_neither_gets_nor_plants_a_key():
    rng = random.Random(5)
    points = [Attempt(None, "x", b"", offering=side).message for side in (True, False)]
    for _ in range(20):
        point = rng.choice([*points, b"A" + rng.randbytes(32), b"B" + rng.randbytes(32), b"B\1" + bytes(31)])
        length = rng.choice([0, 40, 1 << 31]).to_bytes(4, "little")
        rest = (point + length + rng.randbytes(100))[: rng.choice([None, None, rng.randrange(137)])]
        offer = PairingServer(KEY, tell=lambda _: None)
        outcome, said = asyncio.run(converse(offer.serve, HELLO + rest))
        assert outcome is None and len(said) <= 25 + 33 + 40  # the greeting, a point, an empty record
        outcome, _ = asyncio.run(
            converse(PairingClient(offer.code, [], ["lo"]).exchange, HELLO + bytes(16) + rest)
        )
        assert isinstance(outcome, ConnectionError)
