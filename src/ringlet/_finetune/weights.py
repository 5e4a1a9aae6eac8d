"""A job's weights as the pipeline reads them: from this disk, or else from a peer or the hub."""

import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ringlet._errors import RingletError
from ringlet._finetune.exchange import Exchange, Offer
from ringlet._finetune.job import Job
from ringlet._finetune.reporter import Reporter
from ringlet._log import log
from ringlet._models import files
from ringlet._models.digests import Digests
from ringlet._models.store import Store, folder_of
from ringlet._models.tensors import Tensor, model_digest
from ringlet._pipeline.planning.plan import size_in_words
from ringlet._text import printable
from ringlet.torch._stage.weights import StoredWeights

RETRY_AFTER = 1.0
REPORT_EVERY = 30.0


def open_store(job: Job, folder: Path | None) -> Store:
    """`folder` is where the starter has just hashed the model. Others look in the hub's cache."""
    hub, tensors = job.description.hub, job.description.tensors
    paths = {
        name: folder / name if folder else hub and hub.cached(name) for name in {t.shard for t in tensors}
    }
    shards = {name: path for name, path in paths.items() if path and path.is_file()}
    received = folder_of(job.description.recipe.model)
    return Store(tensors, shards, Digests(folder or received), received)


class JobWeights(StoredWeights):
    """Any thread may call it. One at a time receives, and the others wait their turn."""

    def __init__(self, job: Job, store: Store, exchange: Exchange, reporter: Reporter) -> None:
        config, description = files.settings(files.CONFIG, job.files[files.CONFIG]), job.description
        digest = model_digest(description.tensors, job.files[files.CONFIG])
        super().__init__(config, description.tensors, store, digest)
        self._exchange, self._reporter = exchange, reporter
        self._hub = None if description.original else description.hub
        self._receiving = threading.Lock()
        self.closed, self.adapter = threading.Event(), job.adapter

    def fetch(self, names: Sequence[str]) -> None:
        """If nobody has a tensor, wait up to `stall_timeout` for a machine that does."""
        lacking = [t for t in map(self.tensors.__getitem__, names) if t.nbytes and not self.store.holds(t)]
        if lacking:
            self._reporter.say(f"Fetching {size_in_words(_size(lacking))} of weights...")
        patience = self._exchange.node.settings.stall_timeout
        deadline, next_report = time.monotonic() + patience, 0.0
        while lacking:
            troubles = [*self.from_peers(lacking, self._exchange.offers()), *self.from_hub(lacking)]
            before, now = len(lacking), time.monotonic()
            if not (lacking := [tensor for tensor in lacking if not self.store.lists(tensor)]):
                return
            if len(lacking) < before:
                deadline = now + patience
            problem = (
                f"No machine gave the {size_in_words(_size(lacking))} of weights that this one lacks, such "
                f"as {printable(lacking[0].name)}. {''.join(self._changed_files() + troubles)}"
                "Run `ringlet finetune MODEL DATA` again on the machine that has the model."
            )
            if now >= deadline or self.closed.wait(RETRY_AFTER):
                raise RingletError(problem)
            if now >= next_report:
                next_report = now + REPORT_EVERY
                log.warning("waiting for up to %.0f s. %s", deadline - now, problem)

    def from_peers(self, tensors: Sequence[Tensor], offers: Mapping[str, Offer]) -> list[str]:
        """Take what each peer offers. Returns a sentence on each that failed."""
        troubles = []
        for peer, offer in offers.items():
            try:
                with self._receiving:
                    wanted = [tensor.entry for tensor in tensors if tensor.digest in offer.tensors]
                    self._exchange.download(peer).fetch(wanted, self.store)
            except OSError as error:
                troubles.append(f"From {self._exchange.node.name(peer)}: {printable(str(error))}. ")
        return troubles

    def from_hub(self, tensors: Sequence[Tensor]) -> list[str]:
        """Take what is still lacking. Returns a sentence if that failed."""
        if self._hub is None:
            return []
        try:
            for tensor in tensors:
                with self._receiving:
                    if (start := self.store.received(tensor.entry)) == tensor.nbytes:
                        continue
                    for piece in self._hub.stream(tensor.shard, tensor.nbytes - start, tensor.offset + start):
                        if self.closed.is_set():
                            return []
                        self.store.append(tensor.entry, memoryview(piece))
        except OSError as error:
            return [f"From the hub: {printable(str(error), 400).rstrip('.')}. "]
        return []

    def _changed_files(self) -> list[str]:
        places = {self._exchange.node.name(p): o.notice.trouble for p, o in self._exchange.offers().items()}
        places["this machine"] = self.store.trouble
        return [f"On {place}, {printable(trouble, 1000)}. " for place, trouble in places.items() if trouble]

    def reaches_hub(self) -> bool:
        smallest = min((t for t in self.tensors.values() if t.nbytes), key=lambda tensor: tensor.nbytes)
        try:
            pieces = self._hub.stream(smallest.shard, smallest.nbytes, smallest.offset) if self._hub else ()
            return sum(map(len, pieces)) == smallest.nbytes
        except OSError:
            return False


def _size(tensors: Sequence[Tensor]) -> int:
    return sum({tensor.digest: tensor.nbytes for tensor in tensors}.values())
