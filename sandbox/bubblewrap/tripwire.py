"""Notices when a mask is opened, so that a blocked read can be explained.

This informs, and guards nothing: where inotify cannot be had, a hidden file is just as hidden.
"""

import contextlib
import threading
from collections.abc import Mapping

from ..inotify import ONCE, OPEN, Inotify


class Tripwire:
    """One serves many calls, since closing an inotify descriptor takes milliseconds."""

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
