"""Putting entries in a new place: by one rename where that is possible, and otherwise by copying.

Guarantees: only what is listed arrives, also when a whole folder is renamed; and no file is moved
that has a name which is not listed.
"""

import contextlib
import errno
import os
import stat
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fumehood.progress import counted

from ..change import Entry, Kind, parent_of, path_of
from ..errors import RollbackError
from ..files import Flush, copy_data, write_xattrs
from ..store.objects import ObjectStore
from ..tree import Tree

Listed = Sequence[tuple[str, Entry]]
"""A path and, if it is a folder, all paths below it, in order."""

NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_BLOCK = 4096
_INHERITED = ("system.posix_acl_default", "security.selinux")


class Copier:
    """Takes each file from `source`, where it has the same path, or else from the store's blobs."""

    def __init__(
        self,
        source: Tree | None,
        target: Tree,
        store: ObjectStore,
        flush: Flush,
        *,
        movable: Iterable[Entry] | None = None,
    ) -> None:
        """If the source may be taken apart, `movable` has all the entries that will be put."""
        self._source, self._target, self._store, self._flush = source, target, store, flush
        self._may_move = source is not None and movable is not None
        self._names = Counter(entry.hard_link for entry in movable or () if entry.hard_link)
        self._moved: dict[str, str] = {}  # For each hard link, one of its names in the target.
        self._copied: dict[str, str] = {}

    def link_to(self, existing: Mapping[str, str]) -> None:
        """Names of these hard links become links to these paths of the target."""
        self._copied |= existing

    def put(self, listed: Listed, at: str, *, durable: bool, exact: bool = False) -> None:
        """Make `at` in the target. If the source is `exact`, its files need no new attributes."""
        top = listed[0][0]
        if listed[0][1].kind is Kind.FOLDER and self._move_folder(listed, at, durable, exact):
            return
        with counted("copying", listed) as entries:
            for path, entry in entries:
                self._put_one(path, entry, at + path[len(top) :], durable)

    def _move_folder(self, listed: Listed, at: str, durable: bool, exact: bool) -> bool:
        source, top = self._source, listed[0][0]
        if not source or not self._may_move or not self._inherits_alike(source, top, at):
            return False
        linked = [(path, entry) for path, entry in listed if entry.hard_link]
        if not _trim(source, listed) or not all(self._is_movable(source, *row) for row in linked):
            return False
        if not self._rename(source, top, at):
            return False
        self._moved |= {entry.hard_link: at + path[len(top) :] for path, entry in linked}
        if durable or not exact:
            for path, entry in listed:
                if entry.kind is not Kind.FOLDER:
                    self._finish(entry, at + path[len(top) :], durable)
        return True

    def _put_one(self, path: str, entry: Entry, at: str, durable: bool) -> None:
        fd, name = self._target.place(at)
        if entry.kind is Kind.FOLDER:
            os.mkdir(name, 0o700, dir_fd=fd)
            write_xattrs(path_of(name, fd), entry.xattrs or ())
            set_owner(entry, name, fd)
            return
        if entry.kind is Kind.LINK:
            os.symlink(entry.content, name, dir_fd=fd)
        elif entry.kind is not Kind.FILE:
            raise RollbackError("a socket, FIFO or device is never made in a workspace")
        elif self._move_file(path, entry, at):
            self._moved[entry.hard_link] = at
        elif self._link(entry, at):
            return
        else:
            self._copy(path, entry, at)
            self._copied[entry.hard_link] = at
        self._finish(entry, at, durable)

    def _move_file(self, path: str, entry: Entry, at: str) -> bool:
        source = self._source
        if not source or not self._may_move or self._store.has(entry.content):
            return False
        is_fit = self._is_movable(source, path, entry) and self._inherits_alike(source, path, at)
        return is_fit and self._rename(source, path, at)

    def _is_movable(self, source: Tree, path: str, entry: Entry) -> bool:
        status, link = source.status(path), entry.hard_link
        if status is None or not stat.S_ISREG(status.st_mode) or status.st_size != entry.size:
            return False
        return status.st_nlink == (self._names[link] or 1) and not (link and link in self._copied)

    def _inherits_alike(self, source: Tree, path: str, at: str) -> bool:
        """A renamed file keeps the group, access list and label that its first folder gave it."""
        old, new = source.folder(parent_of(path)), self._target.folder(parent_of(at))
        return old is not None and new is not None and _inheritance(old) == _inheritance(new)

    def _rename(self, source: Tree, path: str, at: str) -> bool:
        try:
            source.move(path, self._target, at)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        return True

    def _link(self, entry: Entry, at: str) -> bool:
        link = entry.hard_link
        if not link or not (first := self._copied.get(link) or self._moved.get(link)):
            return False
        first_fd, first_name = self._target.place(first)
        first_fd = os.dup(first_fd)
        try:
            fd, name = self._target.place(at)
            os.link(first_name, name, src_dir_fd=first_fd, dst_dir_fd=fd, follow_symlinks=False)
        finally:
            os.close(first_fd)
        return True

    def _copy(self, path: str, entry: Entry, at: str) -> None:
        fd, name = self._target.place(at)
        with open(os.open(name, NEW_FILE, 0o600, dir_fd=fd), "wb") as file:
            if self._store.has(entry.content):
                for chunk in self._store.chunks(entry.content):
                    _write(file.fileno(), chunk, sparse=entry.holes > 0)
                file.truncate(entry.size)
            elif self._source and self._source.status(path):
                with self._source.open(path) as source:
                    copy_data(source.fileno(), file.fileno())
            else:
                raise RollbackError(f"the content of {path} is no longer in the store")

    def _finish(self, entry: Entry, at: str, durable: bool) -> None:
        fd, name = self._target.place(at)
        if entry.kind is Kind.FILE and os.lstat(name, dir_fd=fd).st_size != entry.size:
            raise RollbackError(f"the content for {at} is not what the call left")
        set_owner(entry, name, fd)
        set_attributes(entry, name, fd)
        if durable and entry.kind is Kind.FILE:
            with self._target.open(at) as file:
                self._flush.add(file.fileno())


def give_back(tree: Tree, at: str, listed: Listed, source: Tree) -> None:
    """Return what was moved from `source` to `at`, so that the source is whole again."""
    top = listed[0][0]
    is_folder = listed[0][1].kind is Kind.FOLDER
    whole = [(top, listed[0][1])] if is_folder and not source.status(top) else []
    for path, _ in whole or [row for row in listed if row[1].kind is Kind.FILE]:
        if tree.status(place := at + path[len(top) :]) and not source.status(path):
            try:
                source.make_folders(parent_of(path))
                tree.move(place, source, path)
            except OSError as error:
                if error.errno != errno.EXDEV:  # Then it was a copy, made from a blob.
                    raise


def _trim(source: Tree, listed: Listed) -> bool:
    """Remove from a folder all that is not listed. False if something listed is missing."""
    paths, count, folder_kind = dict(listed).keys(), 1, Kind.FOLDER
    for folder in [path for path, entry in listed if entry.kind is folder_kind]:
        if source.folder(folder) is None:
            return False
        inside = source.children(folder)
        unlisted = [path for path in inside if path not in paths]
        for path in unlisted:
            source.remove(path)
        count += len(inside) - len(unlisted)
    return count == len(paths)


def _inheritance(folder: int) -> tuple[object, ...]:
    status, path = os.fstat(folder), f"/proc/self/fd/{folder}"
    group = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
    try:
        names = sorted(name for name in os.listxattr(path) if name in _INHERITED)
    except OSError:
        names = []
    return group, *(os.getxattr(path, name) for name in names)


def _write(fd: int, chunk: bytes, *, sparse: bool) -> None:
    step = _BLOCK if sparse else len(chunk) or 1
    for start in range(0, len(chunk), step):
        block = chunk[start : start + step]
        if sparse and not block.strip(b"\0"):
            os.lseek(fd, len(block), os.SEEK_CUR)
            continue
        while block:
            block = block[os.write(fd, block) :]


def set_attributes(entry: Entry, name: str, fd: int) -> None:
    """Give a file or symlink the entry's attributes, mode and time."""
    status = os.lstat(name, dir_fd=fd)
    if stat.S_ISREG(status.st_mode):
        if entry.xattrs is not None:
            write_xattrs(path_of(name, fd), entry.xattrs)
        if stat.S_IMODE(status.st_mode) != entry.mode:
            os.chmod(name, entry.mode, dir_fd=fd)
    if entry.mtime_ns not in (None, status.st_mtime_ns):
        times = status.st_atime_ns, entry.mtime_ns or 0
        os.utime(name, ns=times, dir_fd=fd, follow_symlinks=False)


def set_owner(entry: Entry, name: str, fd: int) -> None:
    status = os.lstat(name, dir_fd=fd)
    if entry.owner and entry.owner != (status.st_uid, status.st_gid):
        user = entry.owner[0] if os.geteuid() == 0 else -1  # Only root may give a file away.
        with contextlib.suppress(PermissionError):
            os.chown(name, user, entry.owner[1], dir_fd=fd, follow_symlinks=False)
