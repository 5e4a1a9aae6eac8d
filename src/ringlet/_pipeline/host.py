"""Work that goes on beside the steps."""

import threading
from collections.abc import Callable

from ringlet._node.loop_thread import start_thread


class Cancelled(Exception):
    pass


class Background:
    """Runs `work(check)` on a thread of its own. `check` raises once the work has been cancelled."""

    def __init__(self, name: str, work: Callable[[Callable[[], None]], object]) -> None:
        self._cancelled = threading.Event()
        self._error: BaseException | None = None

        def run() -> None:
            try:
                work(self._check)
            except Cancelled:
                pass
            except BaseException as error:
                self._error = error

        self._thread = start_thread(name, run)

    def done(self, patience: float | None = 0.0) -> bool:
        """Raises what the work raised."""
        self._thread.join(patience)
        if self._error:
            raise self._error
        return not self._thread.is_alive()

    def cancel(self, patience: float | None = None) -> None:
        self._cancelled.set()
        self._thread.join(patience)

    def _check(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled
