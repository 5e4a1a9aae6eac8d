"""Moves this process off the machine's own network."""

import contextlib
import ctypes
import fcntl
import getpass
import os
import socket
import struct
import sys
from pathlib import Path

_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

_obstacle: str | None = "lab.isolate() has not been called"


def obstacle() -> str | None:
    """Why this process is not in a private network namespace, or None if it is."""
    return _obstacle


def isolate() -> str | None:
    """Enter a new network namespace that has only loopback. Return None, or why that cannot be done.

    Call it first thing: threads that already run stay outside, and without privileges it needs a user
    namespace, which Linux gives only to a process with one thread.
    """
    global _obstacle
    if _obstacle is None:
        return None
    if sys.platform != "linux":
        _obstacle = "network namespaces need Linux"
        return _obstacle
    try:
        try:
            _unshare(_CLONE_NEWNET)
        except PermissionError:
            _enter_user_namespace()
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        _obstacle = f"this user cannot make a network namespace ({error.strerror})"
    else:
        _obstacle = None
        # Debian keeps tc and nft off the path of ordinary users.
        os.environ["PATH"] += ":/usr/sbin:/sbin"
    return _obstacle


def _enter_user_namespace() -> None:
    # There is no way back, and AppArmor can grant a namespace but no rights in it: try in a child first.
    if (child := os.fork()) == 0:
        code = 1
        try:
            _become_root()
            _unshare(_CLONE_NEWNET)
            code = 0
        finally:
            os._exit(code)
    if os.waitpid(child, 0)[1] != 0:
        raise OSError(0, "unprivileged user namespaces are turned off")
    # Programs name their temporary directories after the user, who is about to look like root.
    with contextlib.suppress(KeyError):
        os.environ.setdefault("LOGNAME", getpass.getuser())
    _become_root()
    _unshare(_CLONE_NEWNET)


def _become_root() -> None:
    user, group = os.geteuid(), os.getegid()
    _unshare(_CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")


def _unshare(flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flags) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
