"""Hearing which names of a tree have changed, so that its folders need not all be looked at.

Guarantees: a change that was complete before `news` is asked is in the news, or else there is no
news at all. The kernel queues its notice before the system call that made the change returns.
"""

import errno
import os
from pathlib import Path

from . import inotify
from .mount_table import Mounted, mounts
from .spec import within

# Every change to these passes through this kernel. One to a network or FUSE file system need not.
_LOCAL = frozenset(
    {
        "bcachefs",
        "btrfs",
        "devtmpfs",
        "ext2",
        "ext3",
        "ext4",
        "f2fs",
        "overlay",
        "rootfs",
        "tmpfs",
        "xfs",
        "zfs",
    }
)
_NAMES = inotify.CREATE | inotify.DELETE | inotify.MOVED | inotify.ATTRIB | inotify.GONE


class Lookout:
    """Raises OSError where it cannot be relied on."""

    def __init__(self, root: str, folders: int) -> None:
        self._root, self._ground = root, _ground(root)
        # The user's editor needs watches too.
        self._room = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 4
        if folders > self._room or any(mount.kind not in _LOCAL for mount in self._ground[0]):
            raise OSError(errno.ENOTSUP, "this tree cannot be watched")
        self._inotify = inotify.Inotify()
        self._paths: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        self.is_whole = True

    def close(self) -> None:
        self._inotify.close()

    def watch(self, path: str) -> None:
        """Before the folder is looked at, so that no change falls between."""
        try:
            only = inotify.ONLY_FOLDER | inotify.NO_FOLLOW
            watch = self._inotify.add(f"{self._root}/{path}", _NAMES | only)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return  # It cannot be listed either, and its parent will tell when that changes.
        except OSError:
            self.is_whole = False
            return
        # One folder under two names has one watch, which could speak for only one of them.
        self.is_whole &= (
            self._paths.setdefault(watch, path) == path and len(self._paths) <= self._room
        )
        self._watches[path] = watch

    def unwatch(self, path: str) -> None:
        if (watch := self._watches.pop(path, None)) is not None:
            self._paths.pop(watch, None)
            self._inotify.remove(watch)

    def news(self) -> dict[str, set[str]] | None:
        """The changed names, by folder. None if anything may have changed."""
        if not self.is_whole or _ground(self._root) != self._ground:
            return None
        found: dict[str, set[str]] = {}
        for watch, kind, name in self._inotify.events():
            folder = self._paths.get(watch)
            if kind & inotify.OVERFLOW or (folder == "" and not name):
                return None
            if folder is not None:  # What is about the folder itself counts as its parent's news.
                above, _, last = folder.rpartition("/")
                found.setdefault(folder if name else above, set()).add(name or last)
        return found


def _ground(root: str) -> tuple[tuple[Mounted, ...], int, int, int]:
    """What must stay the same for the watches to be about this tree, and ours alone to read."""
    near = tuple(m for m in mounts() if within(root, m.point) or within(m.point, root))
    status = os.lstat(root)
    return near, status.st_dev, status.st_ino, os.getpid()
