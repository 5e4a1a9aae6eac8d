"""`ringlet key` and `ringlet pair`: the two ways to get the cluster key onto another machine."""

import asyncio
import contextlib
import json
from typing import Any

import click

from ringlet._cli.options import Keywords, join_options, json_option
from ringlet._errors import RingletError
from ringlet._network.interfaces import local_addresses
from ringlet._network.pairing import handshake
from ringlet._network.pairing.client import PairingClient
from ringlet._network.pairing.server import PairingServer
from ringlet._network.security import cluster_key
from ringlet._network.security.cluster_key import ClusterKey
from ringlet._settings import Settings
from ringlet._text import shown

OFFER_SECONDS = 300.0
FETCH_SECONDS = 20.0


@click.command()
@json_option
def key(as_json: bool) -> None:
    """Print this machine's cluster key, a secret.

    A machine with this token in RINGLET_KEY may join this one's jobs.
    """
    token = ClusterKey.load().token()
    cluster_key.note_key_shared()
    click.echo(json.dumps({"token": token}) if as_json else token)


@click.command()
@click.argument("code", nargs=-1)
@click.option("-y", "--yes", is_flag=True, help="Replace a key that other machines share, without asking.")
@join_options("peers", "interface", "timeout")
@json_option
def pair(code: tuple[str, ...], yes: bool, settings: Keywords, as_json: bool) -> None:
    """Let another machine into this one's cluster.

    Run `ringlet pair` on a machine that has the key. It shows a code, good for five minutes. Then run
    `ringlet pair CODE` on the new machine. With --json, each event is one line.
    """
    given = Settings.resolve(**{"timeout": FETCH_SECONDS if code else OFFER_SECONDS} | settings)
    if code:
        _fetch(handshake.parse_code("".join(code)), given, yes, as_json)
    elif "peers" in settings:
        raise click.UsageError("--peers belongs on the machine where the code is typed.")
    else:
        _offer(given.timeout, given.interface, as_json)


def _report(as_json: bool, text: str, **event: Any) -> None:
    click.echo(json.dumps(event) if as_json else text)


def _offer(timeout: float, interface: tuple[str, ...], as_json: bool) -> None:
    offer = PairingServer(ClusterKey.load(), tell=lambda line: click.echo(line, err=True))

    def show_code(port: int) -> None:
        ips = [address.ip for address in local_addresses(interface) if not address.loopback]
        lines = [f"On the other machine, run:\n\n    ringlet pair {offer.code[:4]}-{offer.code[4:]}\n"]
        if ips:
            lines.append(f"If it cannot find this one, add --peers and one of: {', '.join(ips[:6])}")
        lines.append(f"Waiting for up to {timeout:g} s...")
        _report(as_json, "\n".join(lines), event="offering", code=offer.code, port=port, addresses=ips)

    taker = asyncio.run(offer.run(interface, timeout, show_code))
    _report(as_json, f"Paired: sent the cluster key to {taker}.", event="sent", peer=taker)


def _fetch(code: str, settings: Settings, yes: bool, as_json: bool) -> None:
    if cluster_key.stored_key_may_be_shared() and not yes:
        _confirm_replacement()
    received, giver = asyncio.run(
        PairingClient(code, settings.peers, settings.interface).run(settings.timeout)
    )
    backup = received.store()
    text = f"Paired: this machine has the cluster key of {giver}."
    if backup:
        text += f"\nIts old key is kept in {shown(backup)}."
    _report(as_json, text, event="received", peer=giver, backup=backup and str(backup))
    if cluster_key.key_in_environment():
        click.echo("RINGLET_KEY is set, and is used instead of the new key until you unset it.", err=True)


def _confirm_replacement() -> None:
    question = (
        "Other machines may share this one's key. With a new one it leaves their cluster; to add a machine "
        "to that cluster, run `ringlet pair` here with no code.\nReplace the key, and keep a backup?"
    )
    with contextlib.suppress(click.Abort):
        if click.confirm(question, err=True):
            return
    raise RingletError("the key was left as it is. --yes replaces it without asking.")
