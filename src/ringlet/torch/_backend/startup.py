"""What `init_process_group` and `new_group` come to: forming a fixed group with the ranks that torch expects.

With `ringlet://` the group forms first, and tells torch the rank. With any other init method torch already
has ranks and a store, and the members use that store to find each other.
"""

import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, unquote, urlparse

import msgspec
import numpy as np
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.constants import default_pg_timeout

import _ringlet_torch_patches as patches
from ringlet._api import Group, form_group
from ringlet._errors import RingletError
from ringlet._group.collectives import dispatcher_of
from ringlet._launch import takeover
from ringlet._log import log
from ringlet._network.routes import Route, interface_of
from ringlet._network.transport.node_info import NodeInfo
from ringlet._network.transport.peer import contact_of
from ringlet._node.node import Node, NodeOptions
from ringlet._settings import Settings
from ringlet._text import printable
from ringlet.torch._backend import solo
from ringlet.torch._backend.arguments import unsupported
from ringlet.torch._backend.process_group import ProcessGroupRinglet
from ringlet.torch._backend.store import CHANNEL, GroupStore, Table
from ringlet.torch._backend.timeouts import as_gloo_says, seconds_of
from ringlet.torch._backend.work import BackendError, JoinTimeout, for_torch


@dataclass
class _Meeting:
    group: Group
    # torch keeps only the C++ half of the store alive.
    store: GroupStore
    claimed: bool = False


_meetings: list[_Meeting] = []
# The interfaces that this module, and not the user, has named to Gloo.
_named_to_gloo: set[str] = set()


def rendezvous(url: str, timeout: timedelta | None) -> Iterator[tuple[Store, int, int]]:
    """The handler of `ringlet://[NAME]`. Raises `JoinTimeout` if no group forms."""
    if _meetings and not _meetings[-1].claimed and not dist.is_initialized():
        _meetings[-1].group.close()  # It served another backend, which has been destroyed since.
    parts = urlparse(url)
    query = dict(parse_qsl(parts.query))
    if unknown := query.keys() - {"rank", "world_size"}:
        raise unsupported(f"'{printable(min(unknown))}' in its URL. Use the RINGLET_* variables")
    rank, size = _given(query, "rank"), _given(query, "world_size")
    if rank is not None and (size is None or rank >= size):
        raise ValueError(f"rank {rank} needs a world_size of at least {rank + 1}, not {size}")
    settings = _settings(unquote(parts.netloc) or None, size, timeout)
    request, table = takeover.current(), Table()
    # Either tells a launcher's jobs apart.
    job = request.launch if request else os.environ.get("MASTER_PORT") if rank is not None else None
    group = _join(
        settings, job, rank, lambda node: node.call(lambda: node.connector.serve(CHANNEL, table.serve))
    )
    if rank is not None and group.rank != rank:
        group.close()
        raise ValueError(f"rank {rank} cannot be honoured: give a rank to every process, or to none")
    if request and group.size > 1:
        _check_spans_job(group, request)
    _meetings.append(_Meeting(group, GroupStore(group, table, timeout or default_pg_timeout)))
    yield _meetings[-1].store, group.rank, group.size
    raise unsupported("a second rendezvous from one handler")


def create_group(options: Any, backend_options: object) -> ProcessGroupRinglet:
    if backend_options is not None:
        raise unsupported("pg_options. Use the RINGLET_* variables")
    store, timeout, world = options.store, options.timeout, dist.group.WORLD
    patches.apply(patches.BACKEND)
    patches.check()
    solo.watch()
    if isinstance(world, ProcessGroupRinglet):
        return world.subgroup(options.group_id, options.global_ranks_in_group, store, timeout)
    if world is None and is_fresh(store):
        _meetings[-1].claimed = True
        return ProcessGroupRinglet(_meetings[-1].group, store, timeout)
    return ProcessGroupRinglet(
        _join_by_store(store, options.group_rank, options.group_size, timeout), store, timeout
    )


def is_fresh(store: Store) -> bool:
    """Whether the store is that of a `ringlet://` rendezvous whose group no process group has taken."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return any(store is meeting.store and not meeting.claimed for meeting in _meetings[-1:])


def _check_spans_job(group: Group, request: takeover.Takeover) -> None:
    """A script may start processes and number them itself, as long as it counts those of every command."""
    if (commands := len(set(group.all_gather(np.array(request.rank)).tolist()))) < request.size:
        group.close()
        raise BackendError(
            f"This group of {group.size} has processes from only {commands} of the job's {request.size} "
            "commands. Take the rank and the world size from RANK and WORLD_SIZE, and use --nproc-per-node "
            "in place of mp.spawn or a second launcher."
        )


def _join_by_store(store: Store, rank: int, size: int, timeout: timedelta) -> Group:
    def introduce(node: Node) -> None:
        # A store can outlive a group, and hold an earlier entry. Since each member writes before it reads,
        # at least one of any two has the other's present one.
        store.set(f"ringlet/node/{rank}", msgspec.json.encode(node.transport.info).decode())
        for other in (other for other in range(size) if other != rank):
            info = msgspec.json.decode(store.get(f"ringlet/node/{other}"), type=NodeInfo)
            node.thread.post(node.mesh.suggest, contact_of(info))

    settings = _settings(None, size, timeout)
    job = store.compare_set("ringlet/job", "", secrets.token_hex(4)).decode()
    return _join(settings, job, rank, introduce)


def _given(query: dict[str, str], name: str) -> int | None:
    """From `init_process_group`'s argument, or else from the variable that a launcher sets."""
    text = query.get(name) or os.environ.get(name.upper()) or "-1"
    try:
        return None if int(text) < 0 else int(text)
    except ValueError:
        raise ValueError(f"{name.upper()} must be a whole number, not '{printable(text)}'") from None


def _settings(name: str | None, size: int | None, timeout: timedelta | None) -> Settings:
    # torch's default, half an hour, is too long to wait for a machine that was never started. Under a
    # launcher all have been, and one may still be fetching its model.
    chosen = timeout not in (None, default_pg_timeout) or "TORCHELASTIC_RUN_ID" in os.environ
    limit = (seconds_of(timeout or default_pg_timeout) or None) if chosen else None
    settings = Settings.resolve(
        name=name, size=size, timeout=None if os.environ.get("RINGLET_TIMEOUT") else limit
    )
    if settings.elastic:
        log.warning("RINGLET_ELASTIC does not apply to torch.distributed, whose groups are fixed")
    return replace(settings, elastic=False, min_size=1, on_quorum_loss="wait")


def _join(settings: Settings, job: str | None, rank: int | None, prepare: Callable[[Node], object]) -> Group:
    absence = (
        "The others have been started, and have yet to reach init_process_group" if takeover.current() else ""
    )
    options = NodeOptions(family=settings.name, absence=absence)
    if job:
        settings = replace(settings, name=f"{settings.name}:torch-{printable(job, 16)}")
    try:
        group = form_group(settings, msgspec.structs.replace(settings.terms(), rank=rank), prepare, options)
    except RingletError as error:
        if isinstance(twin := for_torch(error), JoinTimeout):
            twin = JoinTimeout(f"{error} ({as_gloo_says(settings.timeout)}.)")
        raise twin from None
    _name_interface_to_gloo(group)
    return group


def _name_interface_to_gloo(group: Group) -> None:
    """For `new_group(backend="gloo")`. Gloo would listen wherever the host name leads, often 127.0.1.1."""
    local, variable = dispatcher_of(group).node.transport.local, "GLOO_SOCKET_IFNAME"
    # Members on this machine come last.
    hosts = sorted(
        filter(None, (member.address for member in group.members)), key=lambda h: h.startswith("127.")
    )
    if (
        hosts
        and os.environ.get(variable, "") in {"", *_named_to_gloo}
        and (name := interface_of(Route(hosts[0]), local))
    ):
        os.environ[variable] = name
        _named_to_gloo.add(name)
