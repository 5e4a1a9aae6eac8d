"""How the machines of a job give each other its parts. Each offers what it has, and asks for what it lacks.

There is no collective here, so a founder, a newcomer and a machine that returns all do the same.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from ringlet._errors import RingletError
from ringlet._finetune.job import MAX_BYTES, Description, Job
from ringlet._group.engine import Engine
from ringlet._models.store import Store
from ringlet._models.tensors import Tensor
from ringlet._network.security.records import decode
from ringlet._text import printable
from ringlet._transfer import Download, Entry, Spool, entry_digest
from ringlet._wire import Packed

KEY = "finetune"


class Notice(Packed, frozen=True):
    """What a machine says of itself, beside the list of what it holds."""

    # It was given the job, and offers it once it has read its data and model.
    starter: bool = False
    # It can get tensors from the hub, so it needs no spare copies.
    reaches_hub: bool = False
    # Why it no longer has weights that it had.
    trouble: str = ""


class Offer(NamedTuple):
    notice: Notice
    # Of the job. Empty while the machine has none.
    parts: list[Entry]
    tensors: set[bytes]


class Exchange:
    """Serves this machine's job and tensors for as long as its node runs. Any thread may call it."""

    def __init__(self, engine: Engine, notice: Notice) -> None:
        self.node, self.notice = engine.node, notice
        self._parts: dict[Entry, bytes] = {}
        self._tensors: dict[bytes, Tensor] = {}
        self._store: Store | None = None
        engine.transfers.offer(KEY, self)

    def share(self, job: Job, store: Store) -> None:
        self._store, self._tensors = store, {tensor.digest: tensor for tensor in job.description.tensors}
        parts = job.to_parts().items()
        self._parts = {
            Entry(name, entry_digest("", data), len(data), frozen=False): data for name, data in parts
        }

    # As a source for transfers.

    @property
    def manifest(self) -> bytes:
        trouble = printable(self._store.trouble, 1000) if self._store else ""
        return msgspec.msgpack.encode(msgspec.structs.replace(self.notice, trouble=trouble))

    @property
    def entries(self) -> Sequence[Entry]:
        parts, store = self._parts, self._store
        return [*parts, *(tensor.entry for tensor in self._tensors.values() if store and store.lists(tensor))]

    def read(self, entry: Entry) -> Any:
        if entry in self._parts:
            return self._parts[entry]
        assert self._store is not None
        return self._store.read(self._tensors[entry.digest], mapped=True)

    # Asking the others.

    def download(self, peer: str) -> Download:
        def check() -> None:
            if not self.node.health(peer).up:  # Another machine may have the same.
                raise ConnectionError("the link to it is down")

        return Download(self.node, peer, KEY, check)

    def offers(self, peers: Iterable[str] | None = None) -> dict[str, Offer]:
        """Those of `peers`, or of all that are connected. One that does not answer is left out."""
        found = {}
        for peer in self.node.connected() if peers is None else peers:
            with contextlib.suppress(OSError):
                manifest, entries = self.download(peer).describe()
                parts = [entry for entry in entries if not entry.frozen]
                tensors = {entry.digest for entry in entries if entry.frozen}
                found[peer] = Offer(decode(manifest, Notice), parts, tensors)
        return found

    def job_of(self, peer: str, offer: Offer) -> Job:
        """Raises `OSError` if it does not arrive, and `RingletError` if it is not a job."""
        try:
            return Job.from_parts(self._fetch(peer, offer.parts))
        except ValueError as error:
            raise RingletError(f"The job of {self.node.name(peer)} cannot be used: {error}.") from None

    def description_of(self, peer: str, offer: Offer) -> Description:
        """Raises `OSError`."""
        parts = self._fetch(peer, [entry for entry in offer.parts if entry.name == "description"])
        description: Description = decode(parts.get("description", b""), Description)
        return description

    def _fetch(self, peer: str, entries: list[Entry]) -> dict[str, bytes]:
        if sum(entry.nbytes for entry in entries) > MAX_BYTES:
            raise RingletError(
                f"The job of {self.node.name(peer)} is over the limit of {MAX_BYTES >> 30} GiB."
            )
        with Spool() as spool:
            self.download(peer).fetch(entries, spool)
            return {entry.name: spool.read(entry) for entry in entries}
