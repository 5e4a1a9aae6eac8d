"""Making the members' states equal, by collectives: when the loop starts, and when one has drifted."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ringlet import _collectives
from ringlet._dtypes import Array
from ringlet._errors import MismatchError, PeerLost
from ringlet._group.collectives import Collectives
from ringlet._training.checkpoints import Checkpoints
from ringlet._training.manifest import MAX_MANIFEST_BYTES
from ringlet._training.snapshot import Snapshot
from ringlet._training.state import State

log = logging.getLogger("ringlet")

# The most that one broadcast carries, so that a large state does not grow the result buffer.
BATCH_BYTES = 16 << 20
BATCH_LEAVES = 1024


class _SourceLost(Exception):
    pass


def start(group: Collectives, state: State, checkpoints: Checkpoints | None) -> int:
    """Give everyone the newest checkpoint that any member holds, or else rank 0's state. Returns its step."""
    saved = checkpoints.newest() if checkpoints else None
    if saved:
        try:
            state.check(saved[1].manifest)
        except MismatchError as error:
            raise MismatchError(
                f"steps: cannot resume from this machine's checkpoint of step {saved[0]}. {error} "
                "To start afresh, give checkpoint= another directory."
            ) from None
    while True:
        steps = _gather(group, "the start of steps", np.array([saved[0] if saved else -1], np.int64))
        newest = max(int(step[0]) for step in steps.values())
        if saved and saved[0] == newest:
            state.load(saved[1])
        source = next(member for member, step in steps.items() if step[0] == newest)
        digests = _digests(group, "the first state", state.snapshot().digest())
        try:
            if source not in digests:
                raise _SourceLost
            if len(set(digests.values())) > 1:
                _copy(group, state, source, wanted=digests[group._engine.node.id] != digests[source])
        except _SourceLost:
            continue
        if newest >= 0:
            log.info("resuming at step %d from the checkpoint of %s", newest, group._engine.node.name(source))
        return max(newest, 0)


def mend_drift(group: Collectives, state: State, step: int) -> None:
    """The members whose state differs from the commonest take that of the lowest rank that has it."""
    node = group._engine.node
    while True:
        digests = _digests(group, f"the comparison of states before step {step}", state.drift_digest())
        ((common, _),) = Counter(digests.values()).most_common(1)
        drifted = [member for member, digest in digests.items() if digest != common]
        if not drifted:
            return
        source = next(member for member, digest in digests.items() if digest == common)
        try:
            _copy(group, state, source, wanted=node.id in drifted)
        except _SourceLost:
            continue
        names = node.core.context.names(drifted)
        log.warning("by step %d the state of %s had drifted; it now has %s's", step, names, node.name(source))
        return


def _gather(group: Collectives, purpose: str, row: Array) -> dict[str, Array]:
    """`purpose` goes into the call, so that a member that is elsewhere in its program gets a clear error."""
    (rows,) = group._now(_collectives.all_gather([row], (purpose,)), None)
    return dict(zip(group._admitted("steps").members, rows, strict=True))


def _digests(group: Collectives, purpose: str, digest: bytes) -> dict[str, bytes]:
    rows = _gather(group, purpose, np.frombuffer(digest, np.uint8))
    return {member: row.tobytes() for member, row in rows.items()}


def _copy(group: Collectives, state: State, source: str, *, wanted: bool) -> None:
    """Broadcast the state of `source`, and load it if `wanted`. All survivors succeed, or none does."""
    runner, node = group._admitted("steps"), group._engine.node

    def broadcast(arrays: Sequence[Array]) -> None:
        if source not in runner.members:
            raise _SourceLost
        try:
            group.broadcast(list(arrays), runner.members.index(source))
        except PeerLost:
            if runner.membership.terms.elastic:
                raise _SourceLost from None
            raise

    own = state.snapshot() if source == node.id else None
    size = np.array([len(own.manifest) if own else 0], np.int64)
    broadcast([size])
    manifest = np.zeros(min(int(size[0]), MAX_MANIFEST_BYTES), np.uint8)
    if own:
        manifest[:] = np.frombuffer(own.manifest, np.uint8)
    broadcast([manifest])
    _require_fit(group, state, manifest.tobytes(), source)
    snapshot = own or Snapshot.allocate(manifest.tobytes())
    for batch in _batches(snapshot.buffers):
        # A broadcast writes the root's arrays too, and these may be read-only.
        broadcast([piece.copy() for piece in batch] if own else batch)
    if wanted:
        state.load(snapshot)


def _require_fit(group: Collectives, state: State, manifest: bytes, source: str) -> None:
    """An elastic group goes on without a member whose state has another shape. A fixed one cannot."""
    runner, node = group._admitted("steps"), group._engine.node
    refusal = None
    try:
        state.check(manifest)
    except MismatchError as error:
        refusal = MismatchError(f"steps: this process cannot take the state of {node.name(source)}. {error}")
    if runner.membership.terms.elastic:
        if refusal:
            runner.abandon(refusal)
            raise refusal
        return
    refused = _gather(group, "whether the state fits", np.array([refusal is not None]))
    if refusal:
        raise refusal
    if misfits := [member for member, flag in refused.items() if flag[0]]:
        raise MismatchError(
            f"steps: the state of {node.core.context.names(misfits)} has another shape than that of "
            f"{node.name(source)}. Run the same program on every machine."
        )


def _batches(buffers: Sequence[Array]) -> Iterator[list[Array]]:
    batch: list[Array] = []
    room = BATCH_BYTES
    for buffer in buffers:
        while buffer.size:
            batch.append(buffer[:room])
            buffer, room = buffer[room:], room - batch[-1].size
            if not room or len(batch) == BATCH_LEAVES:
                yield batch
                batch, room = [], BATCH_BYTES
    if batch:
        yield batch
