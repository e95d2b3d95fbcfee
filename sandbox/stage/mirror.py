"""The mirror stage: a copy of the tree, for where no overlay can be had.

It has the tree's bytes, modes, modification times, hard links, holes and `user.*` attributes.
It is kept between calls of one chain, and only what differs is copied again.

Guarantees: a hidden file is never copied; a file is taken as unchanged only if its inode and
change time, which no program can set, are as recorded, on the host and in the mirror alike; and
no file of the mirror has a name outside it, even after files were moved out.
"""

import contextlib
import errno
import itertools
import json
import os
import stat
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fumehood.rollback.files import Xattrs, read_xattrs, wait_past, write_xattrs

from ..errors import SandboxError
from ..scratch import open_folder, remove, try_lock, write_atomically
from ..view.mount_table import is_in_memory
from ..view.snapshot import Listing, TreeSnapshot, join
from .base import Touched, copy_entry, digest, opened, walk

_RECORD = "record-2.json"
_NOT_FROM_HOST = [0, 0]
_ATIME_LAG_NS = 2_000_000_000
"""A folder whose two times are equal is taken to have had them set by the call."""


def mark(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_ctime_ns]


class _Folder(NamedTuple):
    mode: int
    mtime_ns: int
    xattrs: Xattrs = ()


class Mirror:
    """A `Stage` that is a copy of the tree."""

    def __init__(self, snapshot: TreeSnapshot, name: Path, hidden: Mapping[str, bool]) -> None:
        """`hidden` has the paths to leave empty, and whether each is a folder."""
        self.snapshot, self._hidden = snapshot, hidden
        for number in itertools.count():  # Calls that overlap get a mirror each.
            place = name.with_name(f"{name.name}-{number}")
            place.mkdir(parents=True, exist_ok=True)
            if (lock := try_lock(place)) is not None:
                break
        self._lock, self.folder = lock, f"{place}/tree"
        # For each path but a folder: the host's mark, and the copy's.
        self._files: dict[str, list[list[int]]] = {}
        self._earlier: dict[str, list[list[int]]] = {}
        self._folders: dict[str, _Folder] = {}
        # For each inode of the host that has several names: those in the tree, with its mark.
        self._linked: dict[tuple[int, int], dict[str, list[int]]] = {}
        # In memory, a write through mmap leaves a file's times alone, so nothing is reused there,
        # and copies are told apart by their content.
        self._timeless = is_in_memory(place) or is_in_memory(snapshot.root)
        self._digests: dict[str, bytes] = {}
        try:
            self._refresh(place / _RECORD)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.errno in (errno.ENOTSUP, errno.E2BIG):
                cause = f"the file system of {name.parent} cannot hold the workspace's attributes"
                raise SandboxError(cause, "put FUMEHOOD_HOME on the workspace's own") from None
            raise

    def _refresh(self, record: Path) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._earlier = {} if self._timeless else json.loads(record.read_bytes())
        self._folder_at("", self.snapshot.folders[""].mode)
        for path, listing in self.snapshot.folders.items():
            if path in self._folders and path not in self._hidden:
                self._refresh_folder(path, listing)
        for names in self._linked.values():  # Now that no other name is left in the mirror.
            self._refresh_links(names)
        for path, wanted in reversed(self._folders.items()):
            self._finish_folder(path, wanted)
        if self._files != self._earlier:
            write_atomically(record, json.dumps(self._files).encode())
        self._earlier, self._linked = {}, {}
        wait_past(max((copy[1] for _, copy in self._files.values()), default=0))
        wait_past(time.time_ns())

    def _folder_at(self, path: str, mode: int) -> None:
        place = f"{self.folder}/{path}".rstrip("/")
        try:
            os.close(open_folder(place))
        except (FileNotFoundError, NotADirectoryError):
            remove(place)
            os.mkdir(place, 0o700)
        self._folders[path] = _Folder(mode, 0)

    def _refresh_folder(self, folder: str, listing: Listing) -> None:
        with os.scandir(f"{self.folder}/{folder}") as entries:
            copies = {entry.name: entry.stat(follow_symlinks=False) for entry in entries}
        with opened(f"{self.snapshot.root}/{folder}", listing.inode) as host:
            if host is not None:
                xattrs = read_xattrs(f"/proc/self/fd/{host}/.")
                self._folders[folder] = _Folder(listing.mode, os.fstat(host).st_mtime_ns, xattrs)
                for name, kind in listing.kinds.items():
                    if self._refresh_entry(join(folder, name), kind, host, copies.get(name)):
                        copies.pop(name, None)
        for name in copies:
            remove(f"{self.folder}/{join(folder, name)}")

    def _finish_folder(self, path: str, wanted: _Folder) -> None:
        place = f"{self.folder}/{path}"
        write_xattrs(place, wanted.xattrs)
        status = os.lstat(place)
        if status.st_mtime_ns != wanted.mtime_ns or status.st_atime_ns == wanted.mtime_ns:
            os.utime(place, ns=(wanted.mtime_ns - _ATIME_LAG_NS, wanted.mtime_ns))
            # This file system may keep less of a time than the workspace's does.
            self._folders[path] = wanted._replace(mtime_ns=os.lstat(place).st_mtime_ns)
        if stat.S_IMODE(status.st_mode) != wanted.mode:
            os.chmod(place, wanted.mode)

    def _refresh_entry(self, path: str, kind: str, host: int, copy: os.stat_result | None) -> bool:
        """Returns whether the mirror is to have the entry."""
        if path in self._hidden:
            remove(f"{self.folder}/{path}")
            if self._hidden[path]:
                self._folder_at(path, 0o755)
            else:
                self._empty_file(path, 0o444, _NOT_FROM_HOST)
            return True
        if path in self.snapshot.folders:
            self._folder_at(path, self.snapshot.folders[path].mode)
            return True
        if kind not in "flL":
            return False
        try:
            status = os.lstat(path.rpartition("/")[2], dir_fd=host)
        except FileNotFoundError:
            return False
        if status.st_nlink > 1:
            self._linked.setdefault((status.st_dev, status.st_ino), {})[path] = mark(status)
        elif copy and copy.st_nlink == 1 and self._earlier.get(path) == [mark(status), mark(copy)]:
            self._files[path] = self._earlier[path]
        else:
            self._copy(path, host)
        return True

    def _refresh_links(self, names: dict[str, list[int]]) -> None:
        """The names of one inode are kept together, or made anew together."""
        if all(self._is_current(path, origin, len(names)) for path, origin in names.items()):
            kept = {path: self._earlier[path] for path in names}
            if len({tuple(copy) for _, copy in kept.values()}) == 1:
                self._files |= kept
                return
        linked: list[str] = []
        for path, origin in names.items():
            remove(f"{self.folder}/{path}")
            if linked:
                first, place = f"{self.folder}/{linked[0]}", f"{self.folder}/{path}"
                os.link(first, place, follow_symlinks=False)
                linked.append(path)
                continue
            folder = path.rpartition("/")[0]
            with opened(
                f"{self.snapshot.root}/{folder}", self.snapshot.folders[folder].inode
            ) as host:
                if host is not None:
                    self._copy(path, host)
            if path in self._files and self._files[path][0][0] == origin[0]:  # Still that inode.
                linked.append(path)
        if linked:
            marks = [self._files[linked[0]][0], mark(os.lstat(f"{self.folder}/{linked[0]}"))]
            self._files |= dict.fromkeys(linked, marks)

    def _is_current(self, path: str, origin: list[int], names: int) -> bool:
        try:
            copy = os.lstat(f"{self.folder}/{path}")
        except FileNotFoundError:
            return False
        return copy.st_nlink == names and self._earlier.get(path) == [origin, mark(copy)]

    def _copy(self, path: str, host: int) -> None:
        place, name = f"{self.folder}/{path}", path.rpartition("/")[2]
        remove(place)
        try:
            status = copy_entry(name, host, place)
        except FileNotFoundError:
            return
        except PermissionError:
            self._empty_file(path, 0, mark(os.lstat(name, dir_fd=host)))
            return
        if self._timeless and stat.S_ISREG(status.st_mode):
            self._digests[path] = digest(place)
        self._files[path] = [mark(status), mark(os.lstat(place))]

    def _empty_file(self, path: str, mode: int, origin: list[int]) -> None:
        place = f"{self.folder}/{path}"
        os.close(os.open(place, os.O_CREAT | os.O_EXCL, mode))
        self._files[path] = [origin, mark(os.lstat(place))]

    def origins(self) -> dict[str, list[int]]:
        """For each file that was copied, the mark that it had on the host."""
        return {path: marks[0] for path, marks in self._files.items() if path not in self._hidden}

    def source_of(self, path: str) -> str:
        return self.folder + path.removeprefix(self.snapshot.root)

    def make_folder(self, path: str) -> None:
        """A mirror has them all."""

    def touched(self) -> Touched:
        """A file comes with all its names. The root is left to the caller, as in an overlay."""
        found: Touched = {}
        present: set[str] = set()
        folders = {"": os.lstat(self.folder)}
        linked: dict[int, Touched] = {}
        for folder, names in walk(self.folder, self.snapshot):
            if folder and self._has_changed_folder(folder, folders[folder]):
                found[folder] = folders[folder]
            for name, status in names.items():
                path = join(folder, name)
                present.add(path)
                if stat.S_ISDIR(status.st_mode):
                    folders[path] = status
                    continue
                if status.st_nlink > 1:
                    linked.setdefault(status.st_ino, {})[path] = status
                if self._has_changed_file(path, status):
                    found[path] = status
        for same in linked.values():
            if any(path in found for path in same):
                found |= same
        for path in itertools.chain(self._files, self._folders):
            if path and path not in present and path.rpartition("/")[0] in folders:
                found[path] = None
        for path in list(found):
            parent = path
            while (parent := parent.rpartition("/")[0]) and parent not in found:
                found[parent] = folders[parent]
        return found

    def _has_changed_folder(self, path: str, status: os.stat_result) -> bool:
        xattrs = read_xattrs(f"{self.folder}/{path}")
        return self._folders.get(path) != (stat.S_IMODE(status.st_mode), status.st_mtime_ns, xattrs)

    def _has_changed_file(self, path: str, status: os.stat_result) -> bool:
        if path not in self._files or self._files[path][1] != mark(status):
            return True
        return path in self._digests and self._digests[path] != digest(f"{self.folder}/{path}")

    def has_moved(self, path: str, now: os.stat_result) -> bool:
        if path not in self._files:  # Sockets and FIFOs are not copied.
            return stat.S_ISREG(now.st_mode) or stat.S_ISLNK(now.st_mode)
        return self._files[path][0] != mark(now)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
