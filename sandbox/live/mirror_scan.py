"""What the mirror of a running command holds.

Guarantees: the mirror is reached only through folder descriptors that were opened without following
a link, since the command can replace any part of a path at any moment.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import SandboxError
from ..stage.base import check_depth
from ..view.snapshot import TreeSnapshot, join
from .folder_watch import FolderWatch

FOLDER_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class Version(NamedTuple):
    """Differs after any change to a path of the mirror. A folder's has only its mode."""

    mode: int
    inode: int = 0
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        if stat.S_ISDIR(mode := status.st_mode):
            return cls(mode)
        # Reading a file that its owner may not read moves its change time.
        ctime_ns = status.st_ctime_ns if mode & stat.S_IRUSR else 0
        return cls(mode, status.st_ino, status.st_size, status.st_mtime_ns, ctime_ns)


def status_in(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None


def version_in(folder: int, name: str) -> Version | None:
    status = status_in(folder, name)
    return Version.of(status) if status else None


@contextlib.contextmanager
def folder_below(root: str, path: str) -> Iterator[int]:
    fd = os.open(root, FOLDER_FLAGS)
    try:
        for name in filter(None, path.split("/")):
            fd, above = os.open(name, FOLDER_FLAGS, dir_fd=fd), fd
            os.close(above)
        yield fd
    finally:
        os.close(fd)


class MirrorScan:
    """The version of each path, as of the last `refresh`."""

    def __init__(self, root: str, first: TreeSnapshot) -> None:
        self._root, self._first, self.watch = root, first, FolderWatch()
        self.versions: dict[str, Version] = {}
        self.names: dict[str, set[str]] = {"": set()}
        """Of each folder."""
        self.unlisted: set[str] = set()
        """The folders that cannot be read, or lie too deep. They count as unchanged."""
        self.opened_up: dict[str, os.stat_result] = {}
        """The state that each folder had before `open_up`."""
        self._listed: dict[str, tuple[int, int]] = {}
        self.refresh(whole=True)

    def refresh(self, *, whole: bool) -> set[str]:
        """Returns the paths whose version has changed."""
        dirty, changed = self.watch.changed(), set[str]()
        whole = whole or dirty is None
        pending = [""] if whole else sorted(dirty or (), reverse=True)
        while pending:
            if (folder := pending.pop()) in self.names:
                pending += self._compare(folder, changed, whole)
        return changed

    def open_up(self) -> bool:
        """Once the command is dead. Returns whether a further folder can be read now."""
        known = len(self.opened_up)
        for folder in self.unlisted - self.opened_up.keys():
            with folder_below(self._root, folder) as fd:
                if (status := os.fstat(fd)).st_mode & stat.S_IRWXU != stat.S_IRWXU:
                    os.chmod(f"/proc/self/fd/{fd}", stat.S_IRWXU)
                    self.opened_up[folder] = status
        return len(self.opened_up) > known

    def _compare(self, folder: str, changed: set[str], whole: bool) -> list[str]:
        """Returns the folders in it that have to be listed too."""
        if (found := self._list(folder)) is None:
            return []
        for name in self.names[folder] - found.keys():
            self._drop(join(folder, name), changed)
        self.names[folder], inner = set(found), []
        for name, status in found.items():
            path = join(folder, name)
            version = Version.of(self.opened_up.get(path, status))
            if stat.S_ISDIR(status.st_mode):
                self.names.setdefault(path, set())
                was, self._listed[path] = (
                    self._listed.get(path),
                    (status.st_ino, status.st_ctime_ns),
                )
                inner += [path] if whole or was != self._listed[path] else []
            elif path in self.names:
                self._drop(path, changed)
            if self.versions.get(path) != version:
                self.versions[path] = version
                changed.add(path)
        return inner

    def _list(self, folder: str) -> dict[str, os.stat_result] | None:
        try:
            check_depth(folder, self._first)
            with folder_below(self._root, folder) as fd:
                names = os.listdir(f"/proc/self/fd/{fd}")
                if self.watch.add(folder, fd):  # A name may have come before the watch.
                    names = os.listdir(f"/proc/self/fd/{fd}")
                found = {name: status for name in names if (status := status_in(fd, name))}
        except (FileNotFoundError, NotADirectoryError):
            self._listed.pop(folder, None)  # Its parent tells what has become of it.
            return None
        except (PermissionError, SandboxError):
            self.unlisted.add(folder)
            return None
        self.unlisted.discard(folder)
        return found

    def _drop(self, top: str, changed: set[str]) -> None:
        dropped = [top]
        for path in dropped:
            self.versions.pop(path, None)
            self._listed.pop(path, None)
            dropped += [join(path, name) for name in self.names.pop(path, ())]
        self.unlisted.difference_update(dropped)
        changed.update(dropped)
