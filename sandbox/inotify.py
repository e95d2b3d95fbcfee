"""The kernel's notices of what happens to files."""

import contextlib
import ctypes
import os
import struct
import weakref
from collections.abc import Iterator

ATTRIB, OPEN, MOVED, CREATE, DELETE, GONE = 0x4, 0x20, 0xC0, 0x100, 0x200, 0xC00
OVERFLOW, ONLY_FOLDER, NO_FOLLOW, ONCE = 0x4000, 1 << 24, 1 << 25, 1 << 31
_EVENT = struct.Struct("iIII")


class Inotify:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._fd = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self.close = weakref.finalize(self, os.close, self._fd)
        self.close.atexit = False

    def add(self, path: str, events: int) -> int:
        return _checked(self._libc.inotify_add_watch(self._fd, os.fsencode(path), events))

    def remove(self, watch: int) -> None:
        self._libc.inotify_rm_watch(self._fd, watch)

    def events(self) -> Iterator[tuple[int, int, str]]:
        """Each that waits: its watch, its kind, and the name in a folder that it is about."""
        with contextlib.suppress(BlockingIOError):
            while True:
                data, place = os.read(self._fd, 1 << 16), 0
                while place < len(data):
                    watch, kind, _, length = _EVENT.unpack_from(data, place)
                    place += _EVENT.size + length
                    yield watch, kind, os.fsdecode(data[place - length : place].rstrip(b"\0"))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
