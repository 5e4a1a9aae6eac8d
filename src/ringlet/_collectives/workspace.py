"""The buffers that outlive epochs: the last result, staging, and what only this member receives."""

import contextlib
import mmap
import threading

from ringlet._errors import RingletError

_PIECE = 8 << 20
# Large arrays start a few bytes into a page. Copying to one from the start of a page takes a slow path of
# AMD's `rep movsb`, up to 15 times slower, so RESULT starts in the middle of a page.
SKEW = 2048


def _anonymous_memory(nbytes: int) -> mmap.mmap:
    """Page-aligned memory that costs nothing until it is touched."""
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


class Workspace:
    """`read` may be called from any thread, the rest from the one that runs operations."""

    # RESULT and STAGING. Until `close` it is always this list, and neither shrinks.
    buffers: list[memoryview]
    _personal: memoryview

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = False
        self._empty()

    def result(self, nbytes: int) -> memoryview:
        """The start of RESULT. Growing it keeps its contents, but spoils the views handed out before."""
        if nbytes > self._used:
            self._grow(nbytes)
        return self.buffers[0][:nbytes]

    def reserve(self, result_bytes: int, staging_bytes: int) -> list[memoryview]:
        """`buffers`, of at least these sizes. STAGING has no particular contents."""
        if result_bytes > self._used:
            self._grow(result_bytes)
        if staging_bytes > len(self.buffers[1]):
            self.buffers[1] = memoryview(_anonymous_memory(staging_bytes))
        return self.buffers

    def personal(self, nbytes: int) -> memoryview:
        """For an outcome that is copied to the caller: new memory would cost a page fault for every page."""
        if nbytes > len(self._personal):
            self._personal = memoryview(_anonymous_memory(SKEW + nbytes))[SKEW:]
        return self._personal[:nbytes]

    def read(self, offset: int, nbytes: int) -> bytes:
        """A copy of part of RESULT. Raises ValueError for a part that it does not have."""
        with self._lock:
            if not 0 <= offset <= offset + nbytes <= self._used:
                raise ValueError(f"the result has {self._used} bytes, not {nbytes} from {offset} on")
            return bytes(self.buffers[0][offset : offset + nbytes])

    def close(self) -> None:
        """Give the memory back, as soon as no view of it is left."""
        with self._lock:
            self._closed = True
            self._empty()

    def _empty(self) -> None:
        self._memory = _anonymous_memory(SKEW)
        self._personal = memoryview(bytearray())
        self.buffers = [memoryview(self._memory)[SKEW:], self._personal]
        self._used = 0

    def _grow(self, nbytes: int) -> None:
        with self._lock:
            if self._closed:  # By a signal handler. New memory would pass for a result of zeros.
                raise RingletError("the group was closed during this operation")
            if nbytes > len(self.buffers[0]):
                memory = _anonymous_memory(SKEW + max(nbytes, 2 * len(self.buffers[0])))
                if nbytes >= _PIECE and hasattr(mmap, "MADV_HUGEPAGE"):
                    with contextlib.suppress(OSError):  # a kernel without huge pages
                        memory.madvise(mmap.MADV_HUGEPAGE)
                # Ctrl-C must not leave half of the result in each buffer, so an interrupted move is finished.
                pieces = list(range(0, SKEW + self._used, _PIECE))
                try:
                    self._move(pieces, memory)
                finally:
                    self._move(pieces, memory)
                    self._memory, self.buffers[0] = memory, memoryview(memory)[SKEW:]
            self._used = nbytes

    def _move(self, pieces: list[int], memory: mmap.mmap) -> None:
        """Release each piece as soon as it is copied, so that the result is never resident twice."""
        while pieces:
            start = pieces[-1]
            stop = min(start + _PIECE, SKEW + self._used)
            memory[start:stop] = memoryview(self._memory)[start:stop]
            pieces.pop()
            self._memory.madvise(mmap.MADV_DONTNEED, start, stop - start)
