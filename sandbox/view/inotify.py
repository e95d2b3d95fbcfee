"""A wrapper of inotify."""

import contextlib
import ctypes
import fcntl
import os
import struct
import sys
import termios
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

ATTRIB, OPEN, MOVED_FROM, MOVED_TO, CREATE, DELETE, GONE = 4, 0x20, 0x40, 0x80, 0x100, 0x200, 0xC00
MODIFY, OVERFLOW, ONLY_FOLDER, NO_FOLLOW, IS_FOLDER = 2, 0x4000, 1 << 24, 1 << 25, 1 << 30
_EVENT = struct.Struct("iIII")


class Event(NamedTuple):
    """`cookie` pairs the halves of a move. `name` is empty if it is about what is watched."""

    watch: int
    kind: int
    cookie: int
    name: str


class Inotify:
    """One inotify descriptor."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._fd = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._release = weakref.finalize(self, os.close, self._fd)
        self._release.atexit = False

    def close(self) -> None:
        """On a thread, since the kernel waits for some milliseconds."""
        if not sys.is_finalizing():  # No thread can start then, and `start` would wait for ever.
            threading.Thread(target=self._release, daemon=True).start()

    def add(self, path: str, events: int) -> int:
        return _checked(self._libc.inotify_add_watch(self._fd, os.fsencode(path), events))

    def remove(self, watch: int) -> None:
        self._libc.inotify_rm_watch(self._fd, watch)

    def events(self) -> Iterator[Event]:
        """Those that are queued now, so that a flood of later ones cannot keep this going."""
        size = int.from_bytes(fcntl.ioctl(self._fd, termios.FIONREAD, bytes(4)), sys.byteorder)
        data, place = os.read(self._fd, size) if size else b"", 0
        while place < len(data):
            watch, kind, cookie, length = _EVENT.unpack_from(data, place)
            place += _EVENT.size + length
            name = os.fsdecode(data[place - length : place].rstrip(b"\0"))
            yield Event(watch, kind, cookie, name)


def has_watch(proc: str, device: int) -> bool:
    """Whether a process that this /proc shows watches anything on that device."""
    wanted = b" sdev:%x " % (os.major(device) << 20 | os.minor(device))
    for pid in filter(str.isdigit, os.listdir(proc)):
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"{proc}/{pid}/fd"):
                if os.readlink(f"{proc}/{pid}/fd/{fd}") == "anon_inode:inotify":
                    with open(f"{proc}/{pid}/fdinfo/{fd}", "rb") as watches:
                        if wanted in watches.read(1 << 16):
                            return True
    return False


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
