"""Keeps the machine from going to sleep when idle, for as long as a command runs."""

import contextlib
import threading
from collections.abc import Iterator

from ringlet._log import log

RELEASE_PATIENCE = 0.5


@contextlib.contextmanager
def awake() -> Iterator[None]:
    """Asks on another thread, so that a desktop that is slow to answer holds nothing up."""
    over = threading.Event()

    def hold() -> None:
        from wakepy import keep

        # Letting go raises if the desktop's session has ended, and the request with it.
        with contextlib.suppress(RuntimeError), keep.running(on_fail="pass") as mode:
            log.info("this machine %s", "is kept awake" if mode.active else "has no way to be kept awake")
            over.wait()

    thread = threading.Thread(target=hold, name="ringlet-awake", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(RELEASE_PATIENCE)
