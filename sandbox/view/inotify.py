"""A wrapper of inotify, and the watcher that notices when a masked file is opened."""

import contextlib
import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Iterator, Mapping

ATTRIB, OPEN, MOVED, CREATE, DELETE, GONE = 0x4, 0x20, 0xC0, 0x100, 0x200, 0xC00
OVERFLOW, ONLY_FOLDER, NO_FOLLOW, ONCE = 0x4000, 1 << 24, 1 << 25, 1 << 31
_EVENT = struct.Struct("iIII")


class Inotify:
    """One inotify descriptor."""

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
        """Each queued event: its watch, its kind, and the name in a folder that it is about."""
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


class OpenWatcher:
    """Notices when a mask is opened, to explain a blocked read. Hiding does not depend on it.

    One serves many calls, since closing an inotify descriptor takes milliseconds.
    """

    def __init__(self) -> None:
        self._inotify: Inotify | None = None
        self._opened: dict[int, bool] = {}
        self._lock = threading.Lock()

    def watch(self, masks: Mapping[str, str]) -> dict[int, str]:
        watches = {}
        with self._lock:
            with contextlib.suppress(OSError):
                for path, mask in masks.items():
                    self._inotify = self._inotify or Inotify()
                    watches[self._inotify.add(mask, OPEN | ONCE)] = path
            self._opened |= dict.fromkeys(watches, False)
        return watches

    def opened(self, watches: Mapping[int, str]) -> list[str]:
        with self._lock:
            for watch, kind, _ in self._inotify.events() if self._inotify and watches else ():
                if kind & OPEN and watch in self._opened:
                    self._opened[watch] = True
            return [path for watch, path in watches.items() if self._opened.pop(watch)]

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify = None
