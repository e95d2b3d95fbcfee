"""Notices when a mask is opened, so that a blocked read can be explained.

This informs, and guards nothing: where inotify cannot be had, a hidden file is just as hidden.
"""

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Mapping

_IN_OPEN, _IN_ONESHOT = 0x20, 0x80000000
_EVENT = struct.Struct("iIII")


class Tripwire:
    """One serves many calls, since closing an inotify descriptor takes milliseconds."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._fd = -1
        self._opened: dict[int, bool] = {}
        self._lock = threading.Lock()

    def watch(self, masks: Mapping[str, str]) -> dict[int, str]:
        with self._lock:
            if masks and self._fd < 0:
                self._fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            add = self._libc.inotify_add_watch
            watches = {
                add(self._fd, os.fsencode(m), _IN_OPEN | _IN_ONESHOT): p for p, m in masks.items()
            }
            watches.pop(-1, None)
            self._opened |= dict.fromkeys(watches, False)
            return watches

    def opened(self, watches: Mapping[int, str]) -> list[str]:
        with self._lock:
            with contextlib.suppress(BlockingIOError):
                while watches:
                    for watch, mask, *_ in _EVENT.iter_unpack(
                        os.read(self._fd, 4096 * _EVENT.size)
                    ):
                        if mask & _IN_OPEN and watch in self._opened:
                            self._opened[watch] = True
            return [path for watch, path in watches.items() if self._opened.pop(watch)]

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
