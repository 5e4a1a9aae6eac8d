"""The receiver's side of a transfer."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from msgspec.msgpack import encode

from ringlet._log import log
from ringlet._network.security.records import BadRecord
from ringlet._network.transport.paths import choose_now
from ringlet._network.transport.stream import RECORD_SIZE, Stream
from ringlet._node.node import Node
from ringlet._transfer.entry import MAX_DOCUMENT_BYTES, DownloadRequest, Entry, Listing, Sink
from ringlet._wire import ConnectionKind

# Connections in a row that may bring nothing, from a donor whose control link holds meanwhile.
FRUITLESS_ATTEMPTS = 3
RETRY_AFTER = 0.1
REPORT_AFTER = 10.0
REPORT_EVERY = 30.0

T = TypeVar("T")


class Download:
    """What `donor` serves as `key`. Its calls block, so the node's own thread cannot make them.

    They go on through broken connections for as long as bytes keep coming, and else raise `OSError`.
    `check` is called now and then, and may raise to end a call.
    """

    def __init__(self, node: Node, donor: str, key: str, check: Callable[[], None] = lambda: None) -> None:
        self._node, self._donor, self._key, self._check = node, donor, key, check
        self._fruitless, self._progressed_at = 0, 0.0

    def describe(self) -> tuple[bytes, list[Entry]]:
        """The source's manifest and entries."""

        async def ask(stream: Stream) -> Listing:
            await stream.send_sized(encode(DownloadRequest(None)))
            return await stream.receive_sized(Listing, MAX_DOCUMENT_BYTES)

        listing = self._run(ask)
        return listing.manifest, listing.entries

    def fetch(self, entries: Iterable[Entry], sink: Sink) -> None:
        """Add whatever `sink` lacks of `entries`."""
        node, wanted = self._node, {entry.digest: entry for entry in entries}.values()
        total, next_report = sum(entry.nbytes for entry in wanted), node.now() + REPORT_AFTER

        def lacking() -> list[Entry]:
            return [entry for entry in wanted if sink.received(entry) < entry.nbytes]

        def note_progress() -> None:
            nonlocal next_report
            self._fruitless, self._progressed_at = 0, node.now()
            if node.now() >= next_report:
                next_report, done = node.now() + REPORT_EVERY, sum(map(sink.received, wanted))
                donor = node.name(self._donor)
                log.warning("received %.0f of %.0f MiB from %s", done / 2**20, total / 2**20, donor)

        async def ask(stream: Stream) -> None:
            entries, buffer = lacking(), memoryview(bytearray(RECORD_SIZE))
            request = DownloadRequest([(entry.digest, sink.received(entry)) for entry in entries])
            await stream.send_sized(encode(request))
            for entry in entries:
                if (length := await stream.receive_length()) != entry.nbytes - sink.received(entry):
                    raise BadRecord(f"{entry.name!r} does not have the size that it is listed with")
                for start in range(0, length, RECORD_SIZE):
                    await stream.receive_into(piece := buffer[: length - start])
                    sink.append(entry, piece)
                    note_progress()

        if lacking():
            self._run(ask)

    def _run(self, ask: Callable[[Stream], Awaitable[T]]) -> T:
        node = self._node
        next_report = node.now() + REPORT_AFTER

        def check() -> None:
            nonlocal next_report
            self._check()
            if (now := node.now()) >= max(next_report, self._progressed_at + REPORT_AFTER):
                next_report = now + REPORT_EVERY
                log.warning("still waiting for %s, which has sent nothing lately", node.name(self._donor))
            node.note_loading()  # A download that gets nowhere ends by itself.
            health, settings = node.health(self._donor), node.settings
            # A fellow member is waited for as long as its group waits.
            fellow = any(self._donor in membership.others for membership in node.memberships())
            limit = settings.stall_timeout if fellow else settings.silence_timeout
            if not health.up and health.quiet_for >= limit:
                raise ConnectionError(f"it {health.trouble}")

        async def persist() -> T:
            peer, settings = node.mesh.peer(self._donor), node.settings
            if peer and not node.membership():
                await choose_now(node.transport, node.connector, peer)
            self._fruitless, self._progressed_at = 0, node.now()
            while True:
                link = peer and peer.link
                try:
                    with await node.connector.open_resumable(
                        self._donor, ConnectionKind.STATE, self._key, settings.silence_timeout
                    ) as stream:
                        return await ask(stream)
                except BadRecord:
                    raise
                except OSError as error:
                    self._fruitless += bool(peer and link and peer.link is link)
                    stalled = node.now() - self._progressed_at >= settings.stall_timeout
                    if stalled or self._fruitless >= FRUITLESS_ATTEMPTS:
                        raise ConnectionError(str(error) or "it does not answer") from None
                await asyncio.sleep(RETRY_AFTER)

        return node.thread.run(persist, check)
