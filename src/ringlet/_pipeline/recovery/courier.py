"""Snapshots between machines, as entries of a transfer. A unit's file is cut into blocks."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path

from ringlet._group.engine import Engine
from ringlet._pipeline.progress import Version
from ringlet._pipeline.recovery.snapshots import Snapshots
from ringlet._transfer import Download, Entry, Spool, entry_digest

BLOCK_BYTES = 4 << 20

# The units of one version that each member has on its disk.
Holders = Mapping[str, Collection[int]]


class _Offer:
    """A `Source`. An entry's name is its unit and its place in the file."""

    manifest = b""

    def __init__(self, files: Mapping[int, Path], written: Callable[[], None]) -> None:
        self._files, self._written = files, written

    @cached_property
    def entries(self) -> list[Entry]:
        self._written()
        entries = []
        for unit, path in self._files.items():
            with path.open("rb") as file:
                for number, block in enumerate(iter(lambda: file.read(BLOCK_BYTES), b"")):
                    entries.append(Entry(f"{unit}/{number}", entry_digest("", block), len(block), False))
        return entries

    def read(self, entry: Entry) -> bytes:
        unit, number = map(int, entry.name.split("/"))
        with self._files[unit].open("rb") as file:
            file.seek(number * BLOCK_BYTES)
            return file.read(BLOCK_BYTES)


class Courier:
    """Serves one version at a time."""

    def __init__(self, engine: Engine, snapshots: Snapshots) -> None:
        self._engine, self._snapshots = engine, snapshots
        self._serving = contextlib.ExitStack()

    def offer(self, version: Version, units: Collection[int], written: Callable[[], None]) -> None:
        """Serve these units, which are on this disk once `written` has returned."""
        self.withdraw()
        files = {unit: self._snapshots.path(version, unit) for unit in units}
        self._serving.enter_context(self._engine.transfers.serving(_key_of(version), _Offer(files, written)))

    def withdraw(self) -> None:
        self._serving.close()

    def fetch(
        self, version: Version, units: Collection[int], holders: Holders, check: Callable[[], None]
    ) -> dict[int, str]:
        """Bring `units` to this disk, and say who gave each. Raises `OSError`. Any thread but the node's."""
        node, sources = self._engine.node, {}
        lacking = {unit for unit in units if not self._snapshots.path(version, unit).exists()}
        for member, held in holders.items():
            if member == node.id or not (taken := lacking & set(held)):
                continue
            download = Download(node, member, _key_of(version), check)
            _, entries = download.describe()
            for batch in _batches(entries, sorted(taken)):
                with Spool() as spool:
                    download.fetch([entry for blocks in batch.values() for entry in blocks], spool)
                    for unit, blocks in batch.items():
                        path = self._snapshots.path(version, unit)
                        with self._snapshots.creating(path) as temporary, temporary.open("wb") as file:
                            file.writelines(map(spool.read, blocks))
                        lacking.remove(unit)
                        sources[unit] = member
        if lacking:
            raise ConnectionError(f"no member has unit {min(lacking)} of step {version.step}")
        return sources


def _key_of(version: Version) -> str:
    return f"pipeline {version.step} {version.tag}"


def _batches(entries: list[Entry], units: list[int]) -> list[dict[int, list[Entry]]]:
    """Small units share a request. Large ones do not, so that the spool stays small."""
    batches: list[dict[int, list[Entry]]] = [{}]
    for unit in units:
        if sum(map(len, batches[-1].values())) >= 16:
            batches.append({})
        blocks = [
            entry for entry in entries if entry.name.startswith(f"{unit}/") and entry.nbytes <= BLOCK_BYTES
        ]
        if blocks:
            batches[-1][unit] = blocks
    return batches
