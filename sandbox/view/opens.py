"""Learning which files a sandbox opens, from inotify watches on its own mounts.

A watched path is a file, or a folder if it ends with a slash. For a folder, the files directly in
it are reported; moving one counts as opening it. The host's own opens are not seen.
"""

import threading
from collections.abc import Iterable

from .inotify import IS_FOLDER, MOVED_FROM, NO_FOLLOW, OPEN, OVERFLOW, Inotify

_MAX_PATHS = 200_000


class Opens:
    """What one sandbox has opened so far."""

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.untracked: set[str] = set()
        """The watched paths whose events may have been lost."""

    def add(self, watched: str, name: str) -> None:
        if len(self.paths) < _MAX_PATHS:
            self.paths.add(watched + name)
        else:
            self.untracked.add(watched)

    def may_have(self, path: str) -> bool:
        """For a file in a watched folder."""
        return path in self.paths or path[: path.rfind("/") + 1] in self.untracked


class OpenWatcher:
    """Fills the `Opens` of many sandboxes, with one inotify descriptor."""

    def __init__(self) -> None:
        self._inotify: Inotify | None = None
        self._watches: dict[int, list[tuple[Opens, str]]] = {}
        self._lock = threading.Lock()

    def watch(self, root: str, paths: Iterable[str], opens: Opens) -> None:
        """`root` is where the sandbox's file system is reached, before its command starts."""
        with self._lock:
            for path in paths:
                try:
                    self._inotify = self._inotify or Inotify()
                    watch = self._inotify.add(root + path, OPEN | MOVED_FROM | NO_FOLLOW)
                except OSError:
                    opens.untracked.add(path)
                else:
                    self._watches.setdefault(watch, []).append((opens, path))

    def drain(self) -> None:
        with self._lock:
            for event in self._inotify.events() if self._inotify else ():
                if event.kind & OVERFLOW:
                    for watchers in self._watches.values():
                        for opens, path in watchers:
                            opens.untracked.add(path)
                elif event.kind & (OPEN | MOVED_FROM) and not event.kind & IS_FOLDER:
                    for opens, path in self._watches.get(event.watch, ()):
                        opens.add(path, event.name)

    def unwatch(self, opens: Opens) -> None:
        with self._lock:
            for watch, watchers in list(self._watches.items()):
                watchers[:] = [watcher for watcher in watchers if watcher[0] is not opens]
                if not watchers and self._inotify:
                    del self._watches[watch]
                    self._inotify.remove(watch)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify = None
