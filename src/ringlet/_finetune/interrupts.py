"""What Ctrl-C, SIGTERM and `ringlet stop` do to the command."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from ringlet._pipeline.brake import Brake
from ringlet._pipeline.progress import Stopped, Wish


class Interrupts:
    """Until there is a `brake` to pull, a signal raises `KeyboardInterrupt`. So does the second one."""

    def __init__(self, *, starter: bool) -> None:
        self._starter, self._thrown = starter, list[KeyboardInterrupt]()
        self.brake: Brake | None = None

    @contextlib.contextmanager
    def handling(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def throw(self, reason: KeyboardInterrupt | None = None) -> None:
        """From another thread: raise `reason` on the main one, whatever that is doing."""
        self._thrown.append(reason or Stopped())
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _handle(self, number: int, frame: object) -> None:
        if self._thrown:
            raise self._thrown.pop()
        wish = Wish.STOP if self._starter and number == signal.SIGINT else Wish.LEAVE
        if not (self.brake and self.brake.press(wish)):
            raise KeyboardInterrupt
