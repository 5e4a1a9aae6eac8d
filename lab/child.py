"""The inside of a process that runs a function. It talks to its parent in lines of JSON on a socket."""

import importlib
import importlib.util
import json
import socket
import sys
import threading
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

_parent: socket.socket | None = None
_unread = bytearray()
_sending = threading.Lock()


def encode(message) -> bytes:
    """One line of JSON. Arrays become lists and paths become strings."""

    def plain(value):
        if isinstance(value, Path):
            return str(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"{type(value).__name__} cannot pass between lab processes: use JSON values")

    return json.dumps(message, default=plain).encode() + b"\n"


def report(event: str, value=None) -> None:
    """Send an event that the parent picks up with `Process.expect(event)`. Never waits for it."""
    _send(["event", event, value])


def listen(timeout: float = 170):
    """Wait for the parent's next `Process.tell(value)` and return the value."""
    _parent.settimeout(timeout)
    while b"\n" not in _unread:
        data = _parent.recv(1 << 16)
        if not data:
            raise EOFError("the parent has gone")
        _unread.extend(data)
    end = _unread.index(b"\n") + 1
    line = _unread[:end]
    del _unread[:end]
    return json.loads(line)


def _send(message) -> None:
    line = encode(message)
    with _sending:
        _parent.sendall(line)


def _load(path: Path):
    if path.is_relative_to(ROOT):
        return importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main() -> None:
    global _parent
    _parent = socket.socket(fileno=int(sys.argv.pop()))
    _parent.set_inheritable(False)
    path, name, args, kwargs = listen()
    try:
        _send(["return", None, getattr(_load(Path(path)), name)(*args, **kwargs)])
    except (Exception, KeyboardInterrupt) as error:
        traceback.print_exc()
        _send(["raise", type(error).__name__, str(error)])
        sys.exit(1)
