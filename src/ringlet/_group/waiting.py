"""How long each thread has spent in operations and waiting for their futures. The rest is its own work."""

import threading


class _Waited(threading.local):
    seconds = 0.0


waited = _Waited()
