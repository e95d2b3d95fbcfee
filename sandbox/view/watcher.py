"""Watching a tree with inotify, so that its folders need not all be scanned again.

Guarantees: `changed_names` has every change that was complete before it was called, or else
returns None. The kernel queues an event before the system call that made the change returns.
"""

import errno
import os
from pathlib import Path

from ..spec import within
from .inotify import ATTRIB, CREATE, DELETE, GONE, MOVED, NO_FOLLOW, ONLY_FOLDER, OVERFLOW, Inotify
from .mount_table import HostMount, mounts

# Every change to these passes through this kernel. One to a network or FUSE file system need not.
_LOCAL = "bcachefs btrfs devtmpfs ext2 ext3 ext4 f2fs overlay rootfs tmpfs xfs zfs"
_NAMES = CREATE | DELETE | MOVED | ATTRIB | GONE


class TreeWatcher:
    """Reports the names that changed in one tree. Raises OSError where it cannot be relied on."""

    def __init__(self, root: str, folders: int) -> None:
        self._root, self._identity = root, _identity(root)
        # The user's editor needs watches too.
        self._room = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 4
        is_local = all(mount.kind in _LOCAL.split() for mount in self._identity[0])
        if folders > self._room or not is_local:
            raise OSError(errno.ENOTSUP, "this tree cannot be watched")
        self._inotify = Inotify()
        self._paths: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        self.is_whole = True

    def close(self) -> None:
        self._inotify.close()

    def watch(self, path: str) -> None:
        """Before the folder is looked at, so that no change falls between."""
        try:
            only = ONLY_FOLDER | NO_FOLLOW
            watch = self._inotify.add(f"{self._root}/{path}", _NAMES | only)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return  # It cannot be listed either, and its parent will tell when that changes.
        except OSError:
            self.is_whole = False
            return
        # One folder under two names has one watch, which could speak for only one of them.
        is_only_name = self._paths.setdefault(watch, path) == path
        self.is_whole &= is_only_name and len(self._paths) <= self._room
        self._watches[path] = watch

    def unwatch(self, path: str) -> None:
        if (watch := self._watches.pop(path, None)) is not None:
            self._paths.pop(watch, None)
            self._inotify.remove(watch)

    def changed_names(self) -> dict[str, set[str]] | None:
        """The changed names, by folder. None if anything may have changed."""
        if not self.is_whole or _identity(self._root) != self._identity:
            return None
        found: dict[str, set[str]] = {}
        for watch, kind, name in self._inotify.events():
            folder = self._paths.get(watch)
            if kind & OVERFLOW or (folder == "" and not name):
                return None
            if folder is not None:  # An event on the folder itself counts for its parent.
                above, _, last = folder.rpartition("/")
                found.setdefault(folder if name else above, set()).add(name or last)
        return found


def _identity(root: str) -> tuple[tuple[HostMount, ...], int, int, int]:
    """What must stay the same for the watches to be about this tree, and ours alone to read."""
    near = tuple(m for m in mounts() if within(root, m.point) or within(m.point, root))
    status = os.lstat(root)
    return near, status.st_dev, status.st_ino, os.getpid()
