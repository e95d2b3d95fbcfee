"""Watching trees with inotify, so that their folders need not all be scanned again.

Guarantees: `changed_names` has every change that was complete before it was called, or else
returns None; and `FolderEvents.drain` returns another number after any such change. The kernel
queues an event before the system call that made the change returns.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from ..spec import within
from . import inotify
from .inotify import CREATE, IS_FOLDER, MOVED_FROM, MOVED_TO, OVERFLOW, Inotify
from .mount_table import HostMount, mounts

# Every change to these passes through this kernel. One to a network or FUSE file system need not.
_LOCAL = "bcachefs btrfs devtmpfs ext2 ext3 ext4 f2fs overlay rootfs tmpfs xfs zfs"
_NAMES = CREATE | MOVED_FROM | MOVED_TO | inotify.DELETE | inotify.ATTRIB | inotify.GONE
_WATCHED = _NAMES | inotify.ONLY_FOLDER | inotify.NO_FOLLOW
_MAX_PENDING = 200_000


class NewFile(NamedTuple):
    """A file that was created, or moved here. It may be gone again."""

    path: str
    earlier_path: str | None


class FolderEvents:
    """One inotify descriptor for many trees, since a user has few of them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._version, self._pid = 0, os.getpid()
        self._inotify: Inotify | None = None
        self._trees: dict[int, dict[TreeWatcher, str]] = {}
        self._listeners: list[Callable[[NewFile], object]] = []
        self._moved_from: tuple[int, str] | None = None

    @cached_property
    def room(self) -> int:
        """The user's editor needs watches too."""
        return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 2

    def close(self) -> None:
        with self.lock:
            self._invalidate_all()
            if self._inotify:
                self._inotify.close()
            self._inotify, self._trees, self._pid = None, {}, os.getpid()

    def add(self, tree: "TreeWatcher", path: str) -> int:
        with self.lock:
            if len(self._trees) >= self.room:
                raise OSError(errno.ENOSPC, "too many folders are watched")
            self._inotify = self._inotify or Inotify()
            # In a git folder, it is a file's content that makes it hidden.
            written = inotify.MODIFY if ".git/" in f"{tree.root}/{path}/" else 0
            watch = self._inotify.add(f"{tree.root}/{path}", _WATCHED | written)
            # One folder under two names has one watch, which could speak for only one of them.
            if self._trees.setdefault(watch, {}).setdefault(tree, path) != path:
                raise OSError(errno.EEXIST, "this folder is watched under another name")
            return watch

    def remove(self, tree: "TreeWatcher", watch: int) -> None:
        with self.lock:
            trees = self._trees.get(watch, {})
            if trees.pop(tree, None) is not None and not trees and self._inotify:
                del self._trees[watch]
                self._inotify.remove(watch)

    def note_unwatched(self) -> None:
        """Some tree may change from now on with no event."""
        with self.lock:
            self._version += 1

    @contextlib.contextmanager
    def listening(self, listener: Callable[[NewFile], object]) -> Iterator[None]:
        with self.lock:
            self.drain()
            self._listeners.append(listener)
        try:
            yield
        finally:
            with self.lock:
                self._listeners.remove(listener)

    def drain(self) -> int:
        """Pass on the queued events. Returns a number that stays the same while nothing changes."""
        with self.lock:
            if self._pid != os.getpid():  # A fork must not take its parent's events.
                self.close()
            for event in self._inotify.events() if self._inotify else ():
                if event.kind & OVERFLOW:
                    self._invalidate_all()
                elif trees := self._trees.get(event.watch):
                    self._version += 1
                    for tree, folder in trees.items():
                        tree.note(folder, event.name)
                    if self._listeners and not event.kind & IS_FOLDER:
                        self._announce(event, os.path.join(tree.root, folder, event.name))
            return self._version

    def _announce(self, event: inotify.Event, path: str) -> None:
        if event.kind & MOVED_FROM:
            self._moved_from = event.cookie, path
        elif event.kind & (CREATE | MOVED_TO):
            cookie, earlier = self._moved_from or (None, None)
            for listener in self._listeners:
                listener(NewFile(path, earlier if cookie == event.cookie else None))

    def _invalidate_all(self) -> None:
        self._version += 1
        for trees in self._trees.values():
            for tree in trees:
                tree.invalidate()


class TreeWatcher:
    """Reports the names that changed in one tree. Raises OSError where it cannot be relied on."""

    def __init__(self, events: FolderEvents, root: str, folders: int) -> None:
        self._events, self.root, self._identity = events, root, _identity(root)
        is_local = all(mount.kind in _LOCAL.split() for mount in self._identity[0])
        if folders > events.room or not is_local:
            raise OSError(errno.ENOTSUP, "this tree cannot be watched")
        self._watches: dict[str, int] = {}
        self._changed: set[tuple[str, str]] | None = set()
        self.is_whole = True

    def close(self) -> None:
        for path in list(self._watches):
            self.unwatch(path)
        self._events.note_unwatched()

    def watch(self, path: str) -> None:
        """Before the folder is looked at, so that no change falls between."""
        try:
            self._watches[path] = self._events.add(self, path)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return  # It cannot be listed either, and its parent will tell when that changes.
        except OSError:
            self.is_whole = False

    def unwatch(self, path: str) -> None:
        if (watch := self._watches.pop(path, None)) is not None:
            self._events.remove(self, watch)

    def invalidate(self) -> None:
        self._changed = None

    def note(self, folder: str, name: str) -> None:
        if not name:  # An event on the folder itself counts for its parent.
            folder, _, name = folder.rpartition("/")
        if self._changed is not None and name and len(self._changed) < _MAX_PENDING:
            self._changed.add((folder, name))
        else:
            self.invalidate()

    def changed_names(self) -> dict[str, set[str]] | None:
        """The changed names, by folder. None if anything may have changed."""
        with self._events.lock:
            self._events.drain()
            changed, self._changed = self._changed, set()
        if changed is None or not self.is_whole or _identity(self.root) != self._identity:
            return None
        found: dict[str, set[str]] = {}
        for folder, name in changed:
            found.setdefault(folder, set()).add(name)
        return found


def _identity(root: str) -> tuple[tuple[HostMount, ...], int, int]:
    """What must stay the same for the watches to be about this tree."""
    relevant, status = _mounts_of(root, mounts()), os.lstat(root)
    return relevant, status.st_dev, status.st_ino


@lru_cache(maxsize=32)
def _mounts_of(root: str, table: tuple[HostMount, ...]) -> tuple[HostMount, ...]:
    """The one that holds the tree, and those inside it."""
    holder = max((m for m in reversed(table) if within(root, m.point)), key=lambda m: len(m.point))
    return (holder, *(m for m in table if m.point.startswith(root + "/")))
