"""The donor's side of a transfer."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec.msgpack import encode

from ringlet._log import log
from ringlet._network.transport.stream import Stream
from ringlet._network.transport.transport import Connection
from ringlet._node.node import Node
from ringlet._transfer.entry import MAX_DOCUMENT_BYTES, DownloadRequest, Listing, Source
from ringlet._wire import ConnectionKind

T = TypeVar("T")


class TransferServer:
    """Gives sources to the job's other nodes, whether or not either is a member. Any thread may call it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._sources: dict[str, Source] = {}
        node.connector.serve(ConnectionKind.STATE, self._serve)

    def offer(self, key: str, source: Source) -> None:
        """Serve `source` to whoever asks for `key`, in place of what was served so."""
        self._sources[key] = source

    def withdraw(self, key: str, source: Source | None) -> None:
        """End the transfers of `source`, unless another has replaced it."""
        if self._sources.get(key) is source:
            self._sources.pop(key, None)

    @contextlib.contextmanager
    def serving(self, key: str, source: Source) -> Iterator[None]:
        self.offer(key, source)
        try:
            yield
        finally:
            self.withdraw(key, source)

    async def _serve(self, connection: Connection) -> None:
        settings, key = self._node.settings, connection.key
        worker = ThreadPoolExecutor(1, "ringlet-transfer")

        async def prepare(work: Callable[[], T]) -> T:
            future = asyncio.wrap_future(worker.submit(work))
            try:
                while not (await asyncio.wait([future], timeout=settings.silence_timeout / 4))[0]:
                    await stream.send_value(None)
                return future.result()
            finally:
                future.cancel()

        # A receiver gives up on silence itself, and may be slow to read while its disk is busy.
        with Stream(connection.session, settings.stall_timeout) as stream, contextlib.suppress(OSError):
            try:
                wanted = (await stream.receive_sized(DownloadRequest, MAX_DOCUMENT_BYTES)).wanted
                async with asyncio.timeout(settings.silence_timeout):  # It may ask a moment too soon.
                    while (source := self._sources.get(key)) is None:
                        await asyncio.sleep(0.005)
                entries = await prepare(lambda: list(source.entries))
                if wanted is None:
                    return await stream.send_sized(encode(Listing(source.manifest, entries)))
                by_digest = {entry.digest: entry for entry in entries}
                if not all(digest in by_digest for digest, _ in wanted):
                    return
                mebibytes = sum(by_digest[digest].nbytes - offset for digest, offset in wanted) / 2**20
                log.info("sending %.1f MiB to %s", mebibytes, self._node.name(connection.info.id))
                for digest, offset in wanted:
                    if self._sources.get(key) is not source:
                        return
                    data = await prepare(partial(source.read, by_digest[digest]))
                    await stream.send_sized(np.frombuffer(data, np.uint8)[offset:].data)
            finally:
                worker.shutdown(wait=False)
