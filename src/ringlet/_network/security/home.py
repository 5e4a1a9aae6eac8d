"""ringlet's directory, and the private files in it."""

import fcntl
import os
import stat
import tempfile
from pathlib import Path

from ringlet._errors import RingletError
from ringlet._network import platform
from ringlet._text import shown

MAX_FILE_SIZE = 4096


class UnusableHome(RingletError):
    """ringlet's directory cannot be found, read or written. A damaged file in it is another matter."""


def home() -> Path:
    """`RINGLET_HOME`, or `~/.ringlet`. It may not exist yet."""
    try:
        return Path(os.environ.get("RINGLET_HOME") or "~/.ringlet").expanduser()
    except RuntimeError:
        raise UnusableHome("this user has no home directory: set RINGLET_HOME to a private one") from None


def read_private(path: Path) -> bytes | None:
    """The file's bytes, cut just past `MAX_FILE_SIZE`, or None if there is no such file."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a named pipe would wait for ever.
            raise RingletError(f"{shown(path)} is not a regular file. Move it away and try again.")
        with path.open("rb") as file:
            return file.read(MAX_FILE_SIZE + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unusable("read", path, error) from error


def read_or_create(path: Path, fresh: bytes) -> bytes:
    """The file's bytes. Processes that race to create it all get those of the one that won."""
    content = read_private(path)
    if content is None:
        write_private(path, fresh, replace=False)
        content = read_private(path)
    if content is None:
        raise RingletError(f"{shown(path)} is a link to a missing file. Restore that, or remove the link.")
    return content


def write_private(path: Path, content: bytes, *, replace: bool) -> bool:
    """Make a file of mode 0600 appear whole or not at all. False if it exists and may not be replaced."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            if not replace:
                return _publish_once(draft, path)
            os.replace(draft, path)
            return True
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise _unusable("write", path, error) from error


def _publish_once(draft: str, path: Path) -> bool:
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    except OSError:
        # FAT and the shared folders of virtual machines have no links. A lock decides the race there.
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            if os.path.lexists(path):
                return False
            os.rename(draft, path)
        finally:
            os.close(directory)
    return True


def _unusable(verb: str, path: Path, error: OSError) -> UnusableHome:
    advice = platform.descriptor_advice(str(error))
    return UnusableHome(
        f"cannot {verb} {shown(path)}: {error.strerror}. "
        + (advice or "Mend that, or set RINGLET_HOME to a directory that this user owns.")
    )
